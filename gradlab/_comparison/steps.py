"""Compares two runs step by step, until they part by more than rounding explains."""

import math
from dataclasses import replace

import numpy as np

from gradlab._comparison import explain, tolerance
from gradlab._comparison.align import Alignment
from gradlab._comparison.locate import Locator
from gradlab._comparison.result import Difference, DiffResult, Parting
from gradlab._comparison.runs import Frame, Run, Vectors
from gradlab._comparison.tolerance import ROUNDING, Probe, Tolerance, distance, overall, size
from gradlab._trace.sketches import coarsest

_WEIGHTS, _GRAD, _AFTER = range(3)  # in a frame's `bits`
_LOOSE = 0.5  # with this much drift, only the whole gradient is judged
_GROSS = 20  # times what rounding does at kinks, which grows with its square root


class StepComparer:
    """One comparison in progress. It fills in `result`, and remembers the rounding so far.

    Weights, gradients and updates decide the verdict. Activations only say where: two runs may
    pad or order a batch differently, and still train the same model.
    """

    def __init__(self, a: Run, b: Run, probes: dict[int, Frame]) -> None:
        self._a, self._b, self._alignment = a, b, Alignment(a, b)
        self._shared = set(self._alignment.params.values())
        stored = coarsest(*(info.dtype for run in (a, b) for info in run.params.values()))
        precision = coarsest(stored, a.record.precision, b.record.precision) or "float32"
        self._stored = ROUNDING[stored or "float32"]
        self._storage = self._stored.unit
        by_norms = not (a.has_sketches and b.has_sketches)
        if by_norms and precision == "float64":
            precision = "float32"  # what a norm that was taken in a steady step may have
        renamed = self._alignment.renamed
        self._probes = {n: Probe(renamed(a.sketched[n]), renamed(f)) for n, f in probes.items()}
        sizes = {name: math.prod(info.shape) for name, info in b.params.items()}
        self._base = Tolerance(ROUNDING[precision], [], sizes)
        self._kinks = tolerance.has_kinks(a.record) or tolerance.has_kinks(b.record)
        self._worst = 0.0  # of the whole gradient so far
        self._worst_by_name: dict[str, float] = {}
        self._data_agreed = False
        self._previous: tuple[Frame, Frame] | None = None
        self.result = DiffResult(precision=precision, probed=bool(probes), by_norms=by_norms)
        self.result.only_in_a = self._alignment.only_in_a
        self.result.only_in_b = self._alignment.only_in_b

    def aligned(self, ours: Frame, theirs: Frame) -> tuple[Frame, Frame]:
        """One step of A and of B, with the same parameters under B's names."""
        ours = self._alignment.renamed(ours)
        grads = {name: grad for name, grad in theirs.grads.items() if name in self._shared}
        for one, other in ((ours.grads, grads), (grads, ours.grads)):  # trained in one run only
            one.update({name: np.zeros_like(other[name]) for name in other if name not in one})
        return ours, replace(theirs, grads=grads)

    def resumes_at(self, a: Frame, b: Frame) -> bool:
        """Whether the comparison can go on here, after steps that it did not see."""
        self._previous = None
        return self.result.exact and bool(a.weights) and _equal(a, b, "weights", _WEIGHTS)

    def step(self, number: int, a: Frame, b: Frame) -> Parting | None:
        result = self.result
        if parting := self._entering(number, a, b):
            return parting
        result.steps = number + 1
        result.exact &= _equal(a, b, "weights", _WEIGHTS)
        result.drift = overall(a.weights, b.weights)
        probes = [probe for step, probe in self._probes.items() if step <= number]
        allowed = replace(self._base, probes=probes, drift=self._drift(number))
        gaps = allowed.gaps(a.grads, b.grads, "grads", {})
        blind = allowed.drift >= 1  # the runs are by now two different models
        whole = Difference(overall(a.grads, b.grads), math.inf if blind else allowed.whole())
        if allowed.drift > _LOOSE and not whole.differs:  # one layer can drift far ahead
            gaps = {
                n: Difference(gap.seen, math.inf) if gap.differs else gap for n, gap in gaps.items()
            }
        result.gaps[number], result.overall[number] = gaps, whole
        locator = Locator(self._a, self._b, a, b, allowed)
        differing = tolerance.furthest_first(gaps.items())
        # Other data is plain to see even where rounding has grown too large to judge gradients.
        other_data = self._data_agreed and whole.seen > self._base.relative and locator.data()
        if differing or other_data:
            parting = locator.parting(number, differing, _factor(a.grads, b.grads, allowed))
            # Where the outputs differ, the model may be chaotic.
            plain = parting.stage == "data" or not locator.outputs_differ()
            doubt = _GROSS * (math.sqrt(allowed.rounding.unit) + allowed.drift)
            gross = plain and whole.seen > doubt
            parting.beyond_doubt = parting.factor is not None or gross or bool(other_data)
            explain.gradients(parting, self._a, self._b, result)
            return parting
        self._data_agreed |= not number and not locator.data()
        result.exact &= _equal(a, b, "grads", _GRAD)
        self._worst = max(self._worst, whole.seen)
        for name, gap in gaps.items():
            self._worst_by_name[name] = max(self._worst_by_name.get(name, 0.0), gap.seen)
        self._previous = None if blind else (a, b)
        parting = None if blind else self._update(number, a, b, a.after, b.after, allowed)
        result.exact &= _equal(a, b, "after", _AFTER)
        return parting

    def _drift(self, number: int) -> float:
        """Once the weights have parted, the gradients are those of slightly different models."""
        if self.result.exact or not number:
            return 0.0
        grown = tolerance.GROWTH * self._worst + tolerance.AMPLIFICATION * self.result.drift
        return grown + tolerance.KINK if self._kinks else grown

    def _entering(self, number: int, a: Frame, b: Frame) -> Parting | None:
        """The first weights, and later what changed them outside an optimizer."""
        if not number:
            return self._weights(0, a.weights, b.weights, {})
        if self._previous is None:
            return None
        ours, theirs = self._previous
        by_hand = [{n: w for n, w in f.weights.items() if n not in ours.after} for f in (a, b)]
        if parting := self._update(number - 1, ours, theirs, by_hand[0], by_hand[1], self._base):
            return parting
        left = {
            n: 2 * distance(w, theirs.after[n]) for n, w in ours.after.items() if n in theirs.after
        }
        stepped = {name: a.weights[name] for name in left if name in a.weights}
        return self._weights(number, stepped, b.weights, left)

    def _weights(
        self, number: int, a: Vectors, b: Vectors, already: dict[str, float]
    ) -> Parting | None:
        """`already` is how far apart the last update may have left each parameter."""
        gaps = {}
        for name in (name for name in a if name in b):
            whole = max(size(a[name]), size(b[name])) or 1.0
            allowed = already.get(name, 0.0) / whole + tolerance.MARGIN * self._storage
            gaps[name] = Difference(distance(a[name], b[name]) / whole, allowed)
        if any(gap.differs for gap in gaps.values()):
            return explain.weights(number, gaps, self._b)
        return None

    def _update(
        self, number: int, a: Frame, b: Frame, ours: Vectors, theirs: Vectors, allowed: Tolerance
    ) -> Parting | None:
        """`ours` and `theirs` are the weights that the step led to."""
        if exact := self.result.exact:  # so only the optimizer's own arithmetic can have rounded
            own = self._stored._replace(relative=self._stored.value)
            allowed = Tolerance(own, [], allowed.sizes)
        names = [n for n in ours if n in theirs and n in a.weights and n in b.weights]
        moves = [{n: new[n] - f.weights[n] for n in names} for f, new in ((a, ours), (b, theirs))]
        stored = {name: self._storage / 2 * size(a.weights[name]) for name in names}
        pushed = [] if exact else [name for name in names if name in a.pushes and name in b.pushes]
        if not exact:  # an optimizer such as Adam amplifies what rounding did to small gradients
            for name in names:
                amplified = 4 * math.sqrt(self._worst_by_name.get(name, 0.0))
                if self._worst > 0:
                    amplified += 1.5
                stored[name] += amplified * size(moves[0][name])
        gaps = allowed.gaps(moves[0], moves[1], "after", stored) if names else {}
        slack = {
            name: self._storage * size(a.products[name])
            + tolerance.GROWTH * self._worst_by_name[name] * size(a.pushes[name])
            for name in pushed
        }
        finer = allowed.gaps({name: a.pushes[name] for name in pushed}, b.pushes, "pushes", slack)
        gaps |= {name: gap for name, gap in finer.items() if gap.differs}
        if exact and not names and ours is a.after:
            moves = [{n: np.array([ratio]) for n, ratio in f.ratios.items()} for f in (a, b)]
            slack = dict.fromkeys(a.ratios, self._storage)
            gaps = allowed.gaps(moves[0], moves[1], "after", slack)
        if not any(gap.differs for gap in gaps.values()):
            return None
        parting = explain.update(number, gaps, _factor(moves[0], moves[1], self._base), b, self._b)
        parting.beyond_doubt = exact
        return parting


def _equal(a: Frame, b: Frame, field: str, index: int) -> bool:
    ours, theirs = getattr(a, field), getattr(b, field)
    if field == "grads" and not a.bits and None not in (a.loss, b.loss) and a.loss != b.loss:
        return math.isnan(a.loss or 0) and math.isnan(b.loss or 0)
    for name in ours.keys() & theirs.keys():
        if name in a.bits and name in b.bits and a.bits[name][index] != b.bits[name][index]:
            return False
        # A traced step's norm and a steady one's are not measured alike.
        if len(ours[name]) == len(theirs[name]) and distance(ours[name], theirs[name]):
            return False
    return True


def _factor(a: Vectors, b: Vectors, allowed: Tolerance) -> float | None:
    """The one number that takes all of A's vectors to B's, if there is one."""
    pairs = [(a[name][: len(b[name])], b[name][: len(a[name])]) for name in a if name in b]
    ours, theirs = (np.array([x for pair in pairs for x in pair[side]]) for side in (0, 1))
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all() and ours.any() and theirs.any()):
        return None
    factor = float((ours / size(ours)) @ theirs / size(ours))
    # A loose allowance would let any two similar gradients pass for scaled.
    strict = replace(allowed, drift=min(allowed.drift, 0.01))
    gaps = strict.gaps({name: factor * vector for name, vector in a.items()}, b, "grads", {})
    explains = abs(factor - 1) > strict.whole() and not any(g.differs for g in gaps.values())
    return factor if explains else None
