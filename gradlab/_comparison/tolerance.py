"""How far apart two runs are, and how far rounding alone can take them."""

import math
from typing import NamedTuple

import numpy as np

from gradlab._comparison.result import Gaps, Row
from gradlab._trace.record import Record
from gradlab._trace.sketches import Flow, Precision, Tap


class Rounding(NamedTuple):
    """What one precision does to a well-conditioned model, as shares of a tensor's own size."""

    unit: float  # the spacing of its numbers
    usual: float  # a difference beyond this is looked at in a finer precision
    # Where that cannot be done. A gradient is a long sum, which some kernels add up term by term.
    most: float
    finer: Precision | None


ROUNDING: dict[Precision, Rounding] = {
    "float64": Rounding(2.2e-16, 1e-11, 1e-10, None),
    "float32": Rounding(1.2e-7, 1e-4, 1e-3, "float64"),
    "tf32": Rounding(1e-3, 4e-3, 4e-3, "float32"),
    "float16": Rounding(1e-3, 4e-3, 4e-3, "float32"),
    "bfloat16": Rounding(8e-3, 3e-2, 3e-2, "float32"),
}
STORAGE = 4.0  # units, that writing a result back may cost
GROWTH = 10.0  # of the gap, from one step to the next
AMPLIFICATION = 30.0  # from a gap in the weights to one in the gradients
KINK = 0.3  # what a unit that changes sides at a kink can do to a small model's gradient
LOOSE = 0.01  # an allowance that leaves room for a real fault
_KINKED = (
    *("Relu", "LeakyRelu", "Prelu", "Rrelu", "Threshold", "Hard", "Clamp", "Abs", "Where"),
    *("Max", "Min", "Amax", "Amin", "AdaptiveMax", "Topk", "Sort", "Median", "Compiled"),
)


def is_half(precision: Precision) -> bool:
    return ROUNDING[precision].finer == "float32"


def has_kinks(record: Record) -> bool:
    """Whether the gradient can jump when the weights change only slightly."""
    nodes = record.nodes.values()
    return any(n.op.startswith(_KINKED) or n.op in ("checkpoint", "integer") for n in nodes)


def sizes(vectors: np.ndarray) -> np.ndarray:
    """The length of each, without its NaN and Inf."""
    return np.hypot.reduce(np.where(np.isfinite(vectors), vectors, 0.0), axis=-1, initial=0.0)


def distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NaN or Inf in both runs is no difference, and in one alone an infinite one."""
    return np.where((np.isfinite(a) != np.isfinite(b)).any(-1), math.inf, sizes(a - b))


def ratio(part: float, whole: float) -> float:
    if whole:
        return part / whole
    return math.inf if part else 0.0


def overall(a: np.ndarray, b: np.ndarray) -> float:
    """The gap between all the vectors together, as a share of A's."""
    return ratio(float(distances(a.ravel(), b.ravel())), float(sizes(a.ravel())))


def gaps(
    rows: list[Row], a: np.ndarray, b: np.ndarray, allowed: np.ndarray, compared: np.ndarray
) -> Gaps:
    """`allowed` is in the vectors' own units."""
    whole = np.where(own := sizes(a), own, sizes(b))
    whole[whole == 0] = 1.0
    return Gaps(rows, distances(a, b) / whole, np.where(compared, allowed / whole, math.nan))


def flow_gap(a: Flow | None, b: Flow | None, per_element: bool = False) -> float:
    """How far apart the runs are at one tap, as a share.

    With `per_element`, a batch that every rank repeats counts once.
    """
    if a is None or b is None or not (a.count and b.count):
        return float(any(flow is not None and flow.squares != 0 for flow in (a, b)))
    repeats = b.count / a.count if per_element else 1.0
    ours, theirs = a.sketch, [x / repeats for x in b.sketch]
    norms = math.sqrt(a.squares), math.sqrt(b.squares / repeats)
    if not math.isfinite(sum(norms)):
        return 0.0 if math.isfinite(norms[0]) == math.isfinite(norms[1]) else math.inf
    # Sums can cancel, and so are measured against the norm too.
    sums = ratio(math.dist(ours, theirs), max(math.hypot(*ours), *norms))
    same_rows = per_element or a.count == b.count  # squares do not add up over two losses
    return max(sums, ratio(abs(norms[0] - norms[1]), norms[0]) if same_rows else 0.0)


def common_factor(a: np.ndarray, b: np.ndarray, close: float) -> float | None:
    """The one number that takes each of A's vectors `close` to B's, if there is one."""
    if not (np.isfinite(a).all() and np.isfinite(b).all() and a.any() and b.any()):
        return None
    whole = float(sizes(a.ravel()))
    factor = float((a.ravel() / whole) @ b.ravel() / whole)
    fits = (distances(factor * a, b) <= close * sizes(b)).all()
    return factor if fits and abs(factor - 1) > 2 * close else None


def value_gap(a: Tap, b: Tap) -> float | None:
    """None if they cannot be compared, as one run calls the module more often or on other pieces.

    The rows that get gradient decide. If those are not as many, it is enough that all rows agree,
    or those that the loss is taken of.
    """

    def gap(ours: Flow | None, theirs: Flow | None) -> list[float]:
        if ours and theirs and ours.count and _same_rows(a, b, ours.count, theirs.count):
            return [flow_gap(ours, theirs, per_element=True)]
        return []

    whole = gap(a.value, b.value) if a.width and a.width == b.width else []
    return min(gap(a.live, b.live) or whole + gap(a.scored, b.scored), default=None)


def _same_rows(a: Tap, b: Tap, ours: int, theirs: int) -> bool:
    """As many in all, or in each call, as when every rank repeats the batch."""
    return ours == theirs or ours * b.calls == theirs * a.calls
