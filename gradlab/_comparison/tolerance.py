"""How far rounding alone can take two runs apart."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradlab._comparison.result import Difference
from gradlab._comparison.runs import Frame, Vector, Vectors
from gradlab._trace.record import Record
from gradlab._trace.sketches import Flow, Precision


class Rounding(NamedTuple):
    """What one precision does to a well-conditioned model, as shares."""

    unit: float  # a few units in the last place; a probe perturbs the weights by this
    value: float  # of an activation or an update
    # Of a gradient's own size. It is a long sum, which some kernels add up one term at a time.
    relative: float
    # Of the largest gradient. It is for those that are pure noise, like a bias's before BatchNorm.
    absolute: float


ROUNDING: dict[Precision, Rounding] = {
    "float64": Rounding(2e-15, 1e-11, 1e-10, 1e-14),
    "float32": Rounding(1e-6, 1e-4, 1e-3, 1e-6),
    "tf32": Rounding(5e-4, 4e-3, 4e-3, 1e-4),
    "float16": Rounding(5e-4, 4e-3, 4e-3, 1e-4),
    "bfloat16": Rounding(4e-3, 3e-2, 3e-2, 1e-3),
}
MARGIN = 4.0  # over what a probe showed
# A gradient that a probe moves this far is mostly noise, and another kernel may make far more.
NOISE, NOISE_MARGIN = 0.25, 1000.0
GROWTH = 10.0  # of the gap, from one step to the next
AMPLIFICATION = 30.0  # from a gap in the weights to one in the gradients
KINK = 0.3  # what a unit that changes sides at a kink can do to a small model's gradient
_KINKED = (
    *("Relu", "LeakyRelu", "Prelu", "Rrelu", "Threshold", "Hard", "Clamp", "Abs", "Where"),
    *("Max", "Min", "Amax", "Amin", "AdaptiveMax", "Topk", "Sort", "Median", "Compiled"),
)


def has_kinks(record: Record) -> bool:
    """Whether the gradient can jump when the weights change only slightly."""
    nodes = record.nodes.values()
    return any(n.op.startswith(_KINKED) or n.op in ("checkpoint", "integer") for n in nodes)


def size(vector: Vector) -> float:
    return math.hypot(*filter(math.isfinite, vector.tolist()))


def distance(a: Vector, b: Vector) -> float:
    """NaN or Inf in both runs is no difference, and in one alone an infinite one."""
    if a.tobytes() == b.tobytes():
        return 0.0
    a, b = a[: len(b)], b[: len(a)]
    finite = np.isfinite(a)
    if (finite != np.isfinite(b)).any():
        return math.inf
    return math.hypot(*(a[finite] - b[finite]).tolist())


def ratio(part: float, whole: float) -> float:
    if whole:
        return part / whole
    return math.inf if part else 0.0


def overall(a: Vectors, b: Vectors) -> float:
    """The gap between all the vectors together, as a share of A's."""
    names = [name for name in a if name in b]
    apart = math.hypot(*(distance(a[name], b[name]) for name in names))
    return ratio(apart, math.hypot(*(size(a[name]) for name in names)))


def flow_gap(a: Flow | None, b: Flow | None, per_element: bool = False) -> float:
    """How far apart the runs are at one tap, as a share.

    With `per_element`, a batch that every rank repeats counts once.
    """
    if a is None or b is None:
        return float(any(flow is not None and flow.squares != 0 for flow in (a, b)))
    repeats = b.count / a.count if per_element else 1.0
    ours, theirs = np.array(a.sketch), np.array(b.sketch) / repeats
    norms = np.sqrt([a.squares]), np.sqrt([b.squares / repeats])
    # Sums can cancel, and so are measured against the norm too. Squares add up only over rows.
    sums = ratio(distance(ours, theirs), max(size(ours), *map(size, norms)))
    same_rows = per_element or a.count == b.count
    return max(sums, ratio(distance(*norms), size(norms[0])) if same_rows else 0.0)


@dataclass
class Probe:
    """One step of A, and the same step with its weights perturbed by about their rounding."""

    plain: Frame
    perturbed: Frame

    def shares(self, field: str) -> dict[str, float]:
        a, b = getattr(self.plain, field), getattr(self.perturbed, field)
        least = overall(a, b)  # by chance, one parameter may have hardly moved
        found = {name: ratio(distance(a[name], b[name]), size(a[name])) for name in a if name in b}
        return {name: max(least, share) for name, share in found.items() if share < math.inf}


@dataclass
class Tolerance:
    """The allowance in one step."""

    rounding: Rounding
    probes: list[Probe]
    sizes: dict[str, int]  # of the parameters, in elements
    drift: float = 0.0  # the share that earlier steps' rounding adds

    @property
    def relative(self) -> float:
        return self.rounding.relative + self.drift

    def gaps(
        self, a: Vectors, b: Vectors, field: str, extra: dict[str, float]
    ) -> dict[str, Difference]:
        """By parameter. `extra` is an allowance in the vectors' own units."""
        probed = [probe.shares(field) for probe in self.probes]
        sizes = {name: size(vector) for name, vector in a.items() if name in b}
        largest = max(sizes.values(), default=0.0)
        noise = largest * self.rounding.absolute * self.relative / self.rounding.relative
        found = {}
        for name, own in sizes.items():
            moved = max((shares.get(name, 0.0) for shares in probed), default=0.0)
            # The probe of a few elements is a few random draws, which may all be small.
            margin = MARGIN * (1 + 4 / max(1, self.sizes.get(name, 1)))
            sensitivity = moved * (margin if moved < NOISE else NOISE_MARGIN)
            allowed = own * (self.relative + sensitivity) + noise + extra.get(name, 0.0)
            whole = own or size(b[name]) or 1.0
            found[name] = Difference(distance(a[name], b[name]) / whole, allowed / whole)
        return found

    def whole(self) -> float:
        """The allowance for all the parameters' gradients together."""
        probed = (overall(probe.plain.grads, probe.perturbed.grads) for probe in self.probes)
        return self.relative + MARGIN * max(probed, default=0.0)


def furthest_first(gaps: Iterable[tuple[str, Difference]]) -> list[str]:
    """The names whose difference is beyond its allowance, the largest first."""
    differing = [(name, gap) for name, gap in gaps if gap.differs]
    return [name for name, gap in sorted(differing, key=lambda pair: -pair[1].seen)]
