"""Compares two runs step by step, until they part by more than rounding explains."""

import math
from collections import Counter

import numpy as np

from gradlab._comparison import explain
from gradlab._comparison.align import SUMS, Alignment
from gradlab._comparison.locate import Locator
from gradlab._comparison.result import Difference, DiffResult, Gaps, Parting, Row
from gradlab._comparison.runs import Frame, Pair, Run
from gradlab._comparison.tolerance import (
    AMPLIFICATION,
    GROWTH,
    KINK,
    ROUNDING,
    STORAGE,
    distances,
    gaps,
    has_kinks,
    is_half,
    overall,
    sizes,
)
from gradlab._trace.sketches import AFTER, GRAD, PRODUCT, PRODUCT_AFTER, WEIGHTS

_NOISE = 100  # units of a layer's weight gradient, below which its bias's has cancelled out
_GROSS = 0.02  # of the whole gradient, which float32 cannot do without chaos or a kink
_JUMP = 10  # times a tap's limit. Rounding that a model amplifies passes that by degrees
_LOOSE = 0.5  # with this much drift, only the whole gradient is judged
_STEADY_DATA = 10  # steps, after which inputs that always agreed are no products of the model


class _History:
    """What is known of each row from the steps so far."""

    def __init__(self, rows: list[Row], b: Run) -> None:
        self.rows = rows
        self.is_trained = np.array([row.kind == "trained" for row in rows])
        self.is_noise = np.ones(len(rows), bool)  # whenever it had a gradient
        self.worst = np.zeros(len(rows))  # of its gradient's gaps
        self.first_values: np.ndarray | None = None
        layers = [row.name.rpartition(".")[0] if row.kind == "param" else "" for row in rows]
        counts = Counter(layer for layer, row in zip(layers, rows, strict=True) if not row.rank)
        axes = [len(b.params[row.name].shape) if row.kind == "param" else 0 for row in rows]
        weights = {layer: i for i, layer in reversed([*enumerate(layers)]) if axes[i] > 1}
        # For the vector in a layer of one matrix and one vector, the matrix. Else, the row itself.
        self.weight_of = [
            weights.get(layer, i) if layer and counts[layer] == 2 and axes[i] == 1 else i
            for i, layer in enumerate(layers)
        ]


class StepComparer:
    """One comparison in progress. It fills in `result`, and remembers the rounding so far.

    Weights, gradients and updates decide the verdict. Activations only say where: two runs may
    pad or order a batch differently, and still train the same model.

    If these are further runs in a finer precision, `coarse` are the runs before. A difference that
    is smaller than their true rounding error is then allowed too. With `last_word`, no finer
    precision will follow, and so the allowance is the most that rounding could do.
    """

    def __init__(self, pair: Pair, coarse: Pair | None, last_word: bool, by_norms: bool) -> None:
        self._pair, self._coarse, self._last_word = pair, coarse, last_word
        self.alignment = Alignment(pair.a, pair.b)
        self.rows, self.unlike_sums = self.alignment.rows(), self.alignment.unlike_sums()
        precision = (ROUNDING[coarse.precision].finer if coarse else None) or pair.precision
        if by_norms and precision == "float64":
            precision = "float32"  # what a norm that was taken in a steady step may have
        self._rounding = ROUNDING[precision]
        self._relative = self._rounding.most if last_word else self._rounding.usual
        self._kinks = has_kinks(pair.a.record) or has_kinks(pair.b.record)
        self._by_tensor, self._sums = _History(self.rows, pair.b), _History(SUMS, pair.b)
        self._worst = self._weights_gap = 0.0  # of the whole gradient so far, and as a step ends
        self._steps_of_same_data: int | None = 0  # since rounding began; None if it has differed
        self._changes: set[object] = set()
        self._previous: tuple[_History, Frame, Frame] | None = None
        self._coarse_frames: tuple[Frame, Frame, Frame, Frame] | None = None
        self.result = DiffResult(pair.a.record, pair.b.record, 0, pair.first_step, precision)
        self.result.by_norms = by_norms
        self.result.only_in_a = self.alignment.only_in_a
        self.result.only_in_b = self.alignment.only_in_b

    @property
    def noise(self) -> list[str]:
        """The parameters whose gradient was never more than rounding noise."""
        history = self._by_tensor
        return [self.rows[i].name for i in np.flatnonzero(history.is_noise & history.is_trained)]

    def forget_last_step(self) -> None:
        self._previous = None

    def sketched_step(self, number: int) -> Parting | None:
        """One of the pair's `steps`."""
        pair, result = self._pair, self.result
        ours, theirs = pair.first_ranks(number)
        history = self._by_tensor if pair.is_by_tensor(number) else self._sums
        is_end = 0 < pair.a.record.steps <= number
        like_copies = ours.copies and theirs.copies and ours.copies.start == theirs.copies.start
        same = pair.same(number, "weights", "grads", "after", "state")
        same &= not like_copies or ours.copies == theirs.copies
        result.steps += not is_end
        if same and result.exact and history.first_values is not None:
            self._previous = (
                None if ours.digests.after else (history, *self._frames(number, history))
            )
            if not is_end:
                result.overall[number] = Difference(0.0, self._relative)
            return None
        a, b = self._frames(number, history)
        a.bits[-1] *= bool(like_copies)
        if history is self._sums:
            a.bits[0, WEIGHTS] *= "weights" not in self.unlike_sums
            a.bits[1, WEIGHTS] *= "state" not in self.unlike_sums
            if "gradients" in self.unlike_sums:
                a.sums[0], b.sums[0] = 0, 0
        was_exact = result.exact
        parting = self.step(number, a, b, history, is_end)
        if parting is None and not result.exact:
            self._note_change(number, was_exact)
        if parting is not None and history is self._sums:
            parting.parameters, parting.wants_a_look = [], True
        return parting

    def _frames(self, number: int, history: _History) -> tuple[Frame, Frame]:
        frames, coarse = self._pair.frames(number, history.rows), self._coarse
        self._coarse_frames = None
        if coarse and number in coarse.a.record.sketches and number in coarse.b.record.sketches:
            self._coarse_frames = *frames, *coarse.frames(number, history.rows)
        return frames

    def _note_change(self, number: int, is_first: bool) -> None:
        """Another split of the batch changes the order of sums. Any other change may be a fault."""
        pair, theirs = self._pair, number - self._pair.first_step
        change = [*pair.settings_apart(number)]
        if not pair.same(number, "operations") and pair.is_by_tensor(number):
            runs = (pair.a, number), (pair.b, theirs)
            change += [str(run.on_ranks(step)[0].digests.operations) for run, step in runs]
        is_split = pair.a.parts_in(number) != pair.b.parts_in(theirs)
        if not pair.same(number, "state"):
            change.append("state")
        if is_first and (not is_split or pair.same(number, "grads")):
            self.result.unexplained = number
        if change and tuple(change) not in self._changes:
            self._changes.add(tuple(change))
            self.result.unexplained = number

    def step(
        self, number: int, a: Frame, b: Frame, history: _History | None = None, is_end: bool = False
    ) -> Parting | None:
        history, result = history or self._by_tensor, self.result
        present = a.has(WEIGHTS) & b.has(WEIGHTS)
        history.is_trained |= a.has(GRAD) | b.has(GRAD) | a.has(AFTER) | b.has(AFTER)
        if history.first_values is None:
            history.first_values = a.weights
        if parting := self._entering(number, a, b, history, present & history.is_trained):
            return parting
        result.exact &= _same(a, b, WEIGHTS, present & history.is_trained)
        drift = self._drift(number)
        state = self._state(number, a, b, history, present & ~history.is_trained, drift)
        if not is_end and (parting := self._gradients(number, a, b, history, drift, state)):
            return parting
        if state.beyond.any():
            parting = explain.state(number, state, self._pair, is_end)
            parting.beyond_doubt = result.exact and self._is_gross(state)
            parting.undecided = not result.exact and bool(self.noise)
            return parting
        self._previous = None if drift >= 1 else (history, a, b)
        stepped = a.has(AFTER) & b.has(AFTER) & present
        if drift < 1:
            parting = self._update(number, a, b, a.moves, b.moves, history, stepped, drift)
        elif self._pair.settings_apart(number):
            parting = explain.update(number, None, None, b, self._pair)
            parting.beyond_doubt = True
        result.exact &= _same(a, b, AFTER, stepped) and _same(a, b, WEIGHTS, present)
        if (moved := stepped & ~history.is_noise).any():
            self._weights_gap = overall(a.after[moved], b.after[moved])
        return parting

    def _drift(self, number: int) -> float:
        """Once the weights have parted, the gradients are those of slightly different models."""
        if self.result.exact or number == self._pair.first_step:
            return 0.0
        grown = GROWTH * self._worst + AMPLIFICATION * self._weights_gap
        may_flip = self._last_word and self._kinks and grown > 1e-6
        return grown + KINK if may_flip else grown

    def _true_error(self, part: str) -> np.ndarray | float:
        """What the coarser precision did to each row, up to the most that it usually does."""
        if self._coarse is None or self._coarse_frames is None:
            return 0.0
        fine_a, fine_b, a, b = (getattr(frame, part) for frame in self._coarse_frames)
        main, other = distances(a, fine_a), distances(b, fine_b)
        if self._coarse.a.precision != self._coarse.precision:
            main, other = other, main
        rounding, whole = ROUNDING[self._coarse.precision], np.maximum(sizes(a), sizes(b))
        least = np.maximum(other / 10, ROUNDING["float32"].unit / 2 * sizes(fine_a))
        return np.minimum(np.maximum(main, least), min(rounding.usual, 1e-3) * whole)

    def _gradients(
        self, number: int, a: Frame, b: Frame, history: _History, drift: float, state: Gaps
    ) -> Parting | None:
        result, own = self.result, sizes(a.grads)
        compared = a.has(GRAD) | b.has(GRAD)
        largest = np.maximum(own, sizes(b.grads))
        is_noise = largest < _NOISE * min(self._rounding.unit, 2e-7) * own[history.weight_of]
        history.is_noise &= is_noise | ~compared
        drifts = drift + GROWTH * history.worst if drift else 0.0
        allowed = own * (self._relative + drifts) + self._true_error("grads")
        blind = drift >= 1  # the runs are by now two different models
        whole = Difference(overall(a.grads, b.grads), math.inf if blind else self._relative + drift)
        found = gaps(history.rows, a.grads, b.grads, allowed, compared)
        found.allowed[is_noise] = math.inf
        if drift > _LOOSE and not whole.differs:  # one layer can drift far ahead
            found.allowed[found.beyond] = math.inf
        result.overall[number] = whole
        if history is self._by_tensor:
            result.gaps[number] = found
        other_data = self._has_other_data(number) and whole.seen > self._relative
        if found.beyond.any() or (other_data and not result.exact):
            if number == self._pair.first_step and (frozen := _of_params(state)).beyond.any():
                return explain.first_weights(number, frozen, self._pair.b)
            turn = None
            if b.turns is not None and found.beyond.any():  # all later turns inherit the first's
                turn = int(b.turns[found.beyond].min())
                earlier = (b.turns < turn) & a.has(AFTER) & b.has(AFTER)
                result.exact &= _same(a, b, GRAD, earlier)
                if parting := self._update(number, a, b, a.moves, b.moves, history, earlier, drift):
                    return parting
                found = Gaps(
                    found.rows, found.seen, np.where(b.turns > turn, math.nan, found.allowed)
                )
            parting = self._located(number, a, b, found, drift, other_data, turn)
            tiny = largest[found.beyond] < 10 * self._rounding.unit * own.max()
            parting.undecided = bool(tiny.all()) and not parting.beyond_doubt
            parting.seen += [explain.spread("value", state)] if state.beyond.any() else []
            return parting
        result.exact &= _same(
            a, b, GRAD, (np.abs(a.grads) + np.abs(b.grads)).sum(1) != 0
        )  # None is like zeros
        if result.by_norms and a.loss is not None and b.loss is not None:
            result.exact &= a.loss == b.loss or (math.isnan(a.loss) and math.isnan(b.loss))
        self._worst = max(self._worst, whole.seen)
        history.worst = np.maximum(history.worst, np.where(is_noise, 0.0, found.seen))
        return None

    def _has_other_data(self, number: int) -> bool:
        """It is plain to see even where rounding has grown too large to judge gradients."""
        if self.result.by_norms or (agreed := self._steps_of_same_data) is None:
            return False
        if self._pair.same_data(number):
            self._steps_of_same_data = agreed + (not self.result.exact)
            return False
        self._steps_of_same_data = None
        return agreed >= _STEADY_DATA

    def _located(
        self,
        number: int,
        a: Frame,
        b: Frame,
        found: Gaps,
        drift: float,
        other_data: bool,
        turn: int | None,
    ) -> Parting:
        result, parting = self.result, Parting(number, None)
        parting.rank = min((row.rank for row in found.furthest_first()), default=0) or None
        parting.parameters = [*dict.fromkeys(row.name for row in found.furthest_first())]
        # A loose allowance would let any two similar gradients pass for scaled.
        close = self._rounding.most + min(drift, 0.01)
        judged = found.allowed < math.inf
        parting.factor = _factor(a.grads[judged], b.grads[judged], close)
        limit = self._rounding.usual + min(drift, 0.01)
        if self._coarse and not is_half(self._coarse.precision):
            limit += ROUNDING[self._coarse.precision].unit / 4
        Locator(self._pair, self.alignment, parting, a, b, limit, turn).locate(other_data)
        explain.gradients(parting, found, self._pair, result.by_norms)
        gross = _GROSS + 20 * drift + self._kinks * (KINK if drift else _GROSS)
        is_gross = result.overall[number].seen > gross and not is_half(result.precision)
        is_gross |= parting.stage == "data" and result.overall[number].seen > 0.1 + 20 * drift
        parting.beyond_doubt |= parting.factor is not None or (
            is_gross and parting.first_gap > _JUMP * limit
        )
        return parting

    def _entering(
        self, number: int, a: Frame, b: Frame, history: _History, trained: np.ndarray
    ) -> Parting | None:
        """The first weights, and later what changed them outside an optimizer."""
        own, is_first = sizes(a.weights), number == self._pair.first_step
        allowed = STORAGE * np.maximum(a.units, b.units) * own + self._true_error("weights")
        if self._previous is not None and self._previous[0] is history:
            _, ours, theirs = self._previous
            stepped = ours.has(AFTER) & theirs.has(AFTER)
            by_hand = trained & ~stepped & ours.has(WEIGHTS) & theirs.has(WEIGHTS)
            moves = a.weights - ours.weights, b.weights - theirs.weights
            drift = self._drift(number)
            if parting := self._update(number - 1, ours, theirs, *moves, history, by_hand, drift):
                return parting
            allowed, trained = allowed + 2 * distances(ours.after, theirs.after), trained & stepped
        elif not self.result.exact:  # so it is not known how far apart the last step left them
            return None
        found = gaps(history.rows, a.weights, b.weights, allowed, trained)
        if not found.beyond.any():
            return None
        if is_first:
            return explain.first_weights(number, found, self._pair.b)
        parting = explain.written_weights(number, found, self._pair)
        parting.beyond_doubt = self.result.exact and self._is_gross(found)
        return parting

    def _state(
        self, number: int, a: Frame, b: Frame, history: _History, rows: np.ndarray, drift: float
    ) -> Gaps:
        """An average is judged by how far it has moved, which may be a tiny share of its size."""
        units, steps = np.maximum(a.units, b.units), number - self._pair.first_step
        assert history.first_values is not None
        moved = sizes(a.weights - history.first_values) if steps else sizes(a.weights)
        has_rounded = not (self.result.exact and _same(a, b, GRAD, history.is_trained))
        allowed = moved * (self._relative + drift) * (units > 0) * has_rounded
        allowed += STORAGE * units * sizes(a.weights) * math.sqrt(1 + steps)
        allowed += self._true_error("weights") if drift < 1 else math.inf
        return gaps(history.rows, a.weights, b.weights, allowed, rows)

    def _update(
        self,
        number: int,
        a: Frame,
        b: Frame,
        ours: np.ndarray,
        theirs: np.ndarray,
        history: _History,
        rows: np.ndarray,
        drift: float,
    ) -> Parting | None:
        """`ours` and `theirs` are how the weights moved."""
        if not rows.any():
            return None
        result, storage = self.result, STORAGE * np.maximum(a.units, b.units)
        # After equal gradients, only the optimizer's own arithmetic can have rounded.
        shares = np.full(len(rows), min(self._relative, ROUNDING["float32"].usual))
        if not result.exact:
            rows, shares = rows & ~history.is_noise, self._relative + drift + GROWTH * history.worst
        allowed = shares * sizes(ours) + storage * sizes(a.weights) + self._true_error("moves")
        found = gaps(history.rows, ours, theirs, allowed, rows)
        if found.beyond.any() and not result.exact:
            found.allowed[
                found.beyond & self._is_amplified(number, a, b, history, shares, found)
            ] = 2.0
        if not found.beyond.any():
            return None
        factor = _factor(ours[rows], theirs[rows], max(0.01, self._rounding.most))
        parting = explain.update(number, found, factor, b, self._pair)
        has_cause = bool(self._pair.settings_apart(number))
        is_plain = result.exact or has_cause or factor is not None
        parting.beyond_doubt = is_plain and self._is_gross(found)
        return parting

    def _is_amplified(
        self, number: int, a: Frame, b: Frame, history: _History, shares: np.ndarray, found: Gaps
    ) -> np.ndarray:
        """Adam makes a full update of what rounding did to an element whose gradient is near 0.

        Weighted by the gradient, such updates agree.
        """
        known = a.has(PRODUCT_AFTER) & b.has(PRODUCT_AFTER)
        if self._pair.settings_apart(number) or (self._coarse and not self._rounding.finer):
            return np.zeros_like(known)
        storage = STORAGE * np.maximum(a.units, b.units) * sizes(a.sums[:, PRODUCT])
        allowed = shares * sizes(a.pushes) + storage + self._true_error("pushes")
        unknown = (self._last_word or history is self._sums) & (found.seen < 4 * np.sqrt(shares))
        return np.where(known, distances(a.pushes, b.pushes) <= allowed, unknown)

    def _is_gross(self, found: Gaps) -> bool:
        return bool((found.seen > np.minimum(100 * found.allowed, 10 * found.allowed + 1e-3)).any())


def _same(a: Frame, b: Frame, part: int, rows: np.ndarray) -> bool:
    return bool((a.bits[rows, part] == b.bits[rows, part]).all())


def _of_params(found: Gaps) -> Gaps:
    is_param = np.array([row.kind == "param" for row in found.rows])
    return Gaps(found.rows, found.seen, np.where(is_param, found.allowed, math.nan))


def _factor(a: np.ndarray, b: np.ndarray, close: float) -> float | None:
    """The one number that takes each of A's vectors `close` to B's, if there is one."""
    if not (np.isfinite(a).all() and np.isfinite(b).all() and a.any() and b.any()):
        return None
    whole = float(sizes(a.ravel()))
    factor = float((a.ravel() / whole) @ b.ravel() / whole)
    fits = (distances(factor * a, b) <= close * sizes(b)).all()
    return factor if fits and abs(factor - 1) > 2 * close else None
