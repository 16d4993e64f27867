"""Compares two runs step by step, until they part by more than rounding explains."""

import math

import numpy as np

from gradlab._comparison import explain
from gradlab._comparison.align import SUMS, Alignment
from gradlab._comparison.allowance import Allowance, History
from gradlab._comparison.locate import Locator
from gradlab._comparison.result import Difference, DiffResult, Gaps, Parting
from gradlab._comparison.runs import Frame, Pair
from gradlab._comparison.tolerance import (
    KINK,
    ROUNDING,
    common_factor,
    distances,
    is_half,
    overall,
    sizes,
)
from gradlab._trace.sketches import AFTER, GRAD, WEIGHTS

_GROSS = 0.02  # of the whole gradient, which float32 cannot do without chaos or a kink
_JUMP = 10  # times a tap's limit. Rounding that a model amplifies passes that by degrees
_STEADY_DATA = 10  # steps, after which inputs that always agreed are no products of the model


class StepComparer:
    """One comparison in progress, which fills in `result`. Its arguments are the `Allowance`'s.

    Weights, gradients, updates and state decide the verdict. Activations only say where: two runs
    may pad or order a batch differently, and still train the same model.
    """

    def __init__(self, pair: Pair, coarse: Pair | None, last_word: bool, by_norms: bool) -> None:
        self._pair, self.alignment = pair, Alignment(pair.a, pair.b)
        self.rows, self.unlike_sums = self.alignment.rows(), self.alignment.unlike_sums()
        precision = (ROUNDING[coarse.precision].finer if coarse else None) or pair.precision
        if by_norms and precision == "float64":
            precision = "float32"  # what a norm that was taken in a steady step may have
        self._allowance = Allowance(pair, coarse, precision, last_word)
        self._by_tensor, self._sums = History(self.rows, pair.b), History(SUMS, pair.b)
        self._steps_of_same_data: int | None = 0  # since rounding began; None if it has differed
        self._changes: set[object] = set()
        self._previous: tuple[History, Frame, Frame] | None = None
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
        like_copies = like_copies and ours.copied_size == theirs.copied_size
        same = pair.same(number, "weights", "grads", "after", "state")
        same &= not like_copies or ours.copies == theirs.copies
        result.steps += not is_end
        if same and result.exact and history.first_values is not None:
            self._previous = None
            if not ours.digests.after:  # an update by hand shows in the next step's weights
                self._previous = history, *pair.frames(number, history.rows)
            if not is_end:
                result.overall[number] = Difference(0.0, self._allowance.relative)
            return None
        a, b = pair.frames(number, history.rows)
        a.bits[-1] *= bool(like_copies)
        if history is self._sums:
            a.bits[0, WEIGHTS] *= "weights" not in self.unlike_sums
            a.bits[1, WEIGHTS] *= "state" not in self.unlike_sums
            if "gradients" in self.unlike_sums:
                a.sums[0], b.sums[0] = 0, 0
        was_exact = result.exact
        parting = self.step(number, a, b, history, is_end)
        if parting is None and history is self._by_tensor and not pair.is_by_tensor(number + 1):
            self._try_the_sums(number)
        if parting is None and not result.exact:
            self._note_change(number, was_exact)
        if parting is not None and history is self._sums:
            parting.parameters, parting.wants_a_look = [], True
        return parting

    def _try_the_sums(self, number: int) -> None:
        """Where each tensor agrees and the sums do not, the ranks hold the model in another way."""
        ours, theirs = (frame.weights for frame in self._pair.frames(number, SUMS))
        if overall(ours[0], theirs[0]) > 0.1 and "weights" not in self.unlike_sums:
            self.unlike_sums |= {"gradients", "weights", "state"}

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
        self, number: int, a: Frame, b: Frame, history: History | None = None, is_end: bool = False
    ) -> Parting | None:
        history, result, allowance = history or self._by_tensor, self.result, self._allowance
        present = a.has(WEIGHTS) & b.has(WEIGHTS)
        history.is_trained |= a.has(GRAD) | b.has(GRAD) | a.has(AFTER) | b.has(AFTER)
        trained, untrained = present & history.is_trained, present & ~history.is_trained
        if history.first_values is None:
            history.first_values = a.weights
        if parting := self._update_by_hand(number - 1, a, b, history, trained):
            return parting
        steps, same_weights = number - self._pair.first_step, _same(a, b, WEIGHTS, trained)
        allowance.begin_step(number, a, b, history, not steps or (result.exact and same_weights))
        if parting := self._entering(number, a, b, history, trained):
            return parting
        result.exact &= same_weights
        is_nonzero = (np.abs(a.grads) + np.abs(b.grads)).sum(1) != 0  # None is like zeros
        same_grads = _same(a, b, GRAD, is_nonzero) and not (result.by_norms and _other_loss(a, b))
        state = allowance.state(a, b, history, untrained, steps, not (result.exact and same_grads))
        if not is_end and (parting := self._gradients(number, a, b, history, state)):
            return parting
        result.exact &= same_grads
        if state.beyond.any():
            parting = explain.state(number, state, self._pair, is_end)
            parting.beyond_doubt = result.exact and _is_gross(state)
            parting.undecided = not result.exact and bool(self.noise)
            return parting
        self._previous = None if allowance.is_blind else (history, a, b)
        stepped = a.has(AFTER) & b.has(AFTER) & present
        if not allowance.is_blind:
            parting = self._update(number, a, b, history, stepped)
        elif self._pair.settings_apart(number):
            parting = explain.update(number, None, None, b, self._pair)
            parting.beyond_doubt = True
        result.exact &= _same(a, b, AFTER, stepped) and _same(a, b, WEIGHTS, present)
        return parting

    def _update_by_hand(
        self, number: int, next_a: Frame, next_b: Frame, history: History, trained: np.ndarray
    ) -> Parting | None:
        """What no optimizer stepped in one of the runs is known only from the next weights."""
        if self._previous is None or self._previous[0] is not history:
            self._previous = None
            return None
        _, a, b = self._previous
        rows = trained & ~(a.has(AFTER) & b.has(AFTER)) & a.has(WEIGHTS) & b.has(WEIGHTS)
        if not rows.any():
            return None
        return self._update(number, a.leading_to(next_a), b.leading_to(next_b), history, rows)

    def _entering(
        self, number: int, a: Frame, b: Frame, history: History, trained: np.ndarray
    ) -> Parting | None:
        """The first weights, and later what changed them after an optimizer."""
        already: np.ndarray | float = 0.0
        if self._previous is not None:
            _, ours, theirs = self._previous
            already = distances(ours.after, theirs.after)
            trained = trained & ours.has(AFTER) & theirs.has(AFTER)
        elif not self.result.exact:  # so it is not known how far apart the last step left them
            return None
        found = self._allowance.weights(a, b, history, trained, already)
        if not found.beyond.any():
            return None
        if number == self._pair.first_step:
            return explain.first_weights(number, found, self._pair.b)
        parting = explain.written_weights(number, found, self._pair)
        parting.beyond_doubt = self.result.exact and _is_gross(found)
        return parting

    def _gradients(
        self, number: int, a: Frame, b: Frame, history: History, state: Gaps
    ) -> Parting | None:
        result, allowance = self.result, self._allowance
        found, result.overall[number] = allowance.gradients(a, b, history)
        if history is self._by_tensor:
            result.gaps[number] = found
        other_data = self._has_other_data(number)
        other_data &= result.overall[number].seen > allowance.relative
        if not (found.beyond.any() or other_data):
            return None
        frozen = state.only(np.array([row.kind == "param" for row in state.rows]))
        if number == self._pair.first_step and frozen.beyond.any():
            return explain.first_weights(number, frozen, self._pair.b)
        turn = None
        if b.turns is not None and found.beyond.any():  # later turns inherit the first's fault
            turn = int(b.turns[found.beyond].min())
            earlier = (b.turns < turn) & a.has(AFTER) & b.has(AFTER)
            result.exact &= _same(a, b, GRAD, earlier)
            if parting := self._update(number, a, b, history, earlier):
                return parting
            found = found.only(b.turns <= turn)
        parting = self._located(number, a, b, found, other_data, turn)
        largest = np.maximum(sizes(a.grads), sizes(b.grads))
        may_be_noise = largest[found.beyond] < 10 * allowance.rounding.unit * largest.max()
        parting.undecided = bool(may_be_noise.all()) and not parting.beyond_doubt
        parting.seen += [explain.spread("value", state)] if state.beyond.any() else []
        return parting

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
        self, number: int, a: Frame, b: Frame, found: Gaps, other_data: bool, turn: int | None
    ) -> Parting:
        result, allowance, rows = self.result, self._allowance, found.furthest_first()
        parting = Parting(number, None, parameters=[*dict.fromkeys(row.name for row in rows)])
        parting.rank = min((row.rank for row in rows), default=0) or None
        # A loose allowance would let any two similar gradients pass for scaled.
        drift, judged, limit = allowance.drift, found.allowed < math.inf, allowance.at_a_tap
        close = allowance.rounding.most + min(drift, 0.01)
        parting.factor = common_factor(a.grads[judged], b.grads[judged], close)
        Locator(self._pair, self.alignment, parting, a, b, limit, turn).locate(other_data)
        explain.gradients(parting, found, self._pair, result.by_norms)
        beyond_drift = result.overall[number].seen - 20 * drift
        gross = _GROSS + allowance.has_kinks * (KINK if drift else _GROSS)
        is_gross = beyond_drift > gross and not is_half(result.precision)
        is_gross |= parting.stage == "data" and beyond_drift > 0.1
        is_sudden = parting.first_gap > _JUMP * limit
        parting.beyond_doubt |= parting.factor is not None or (is_gross and is_sudden)
        return parting

    def _update(
        self, number: int, a: Frame, b: Frame, history: History, rows: np.ndarray
    ) -> Parting | None:
        exact, allowance = self.result.exact, self._allowance
        if not (found := allowance.updates(number, a, b, history, rows, exact)).beyond.any():
            return None
        rows = found.allowed < math.inf
        factor = common_factor(a.moves[rows], b.moves[rows], max(0.01, allowance.rounding.most))
        parting = explain.update(number, found, factor, b, self._pair)
        is_plain = exact or factor is not None or bool(self._pair.settings_apart(number))
        parting.beyond_doubt = is_plain and _is_gross(found)
        return parting


def _is_gross(found: Gaps) -> bool:
    return bool((found.seen > np.minimum(100 * found.allowed, 10 * found.allowed + 1e-3)).any())


def _same(a: Frame, b: Frame, part: int, rows: np.ndarray) -> bool:
    return bool((a.bits[rows, part] == b.bits[rows, part]).all())


def _other_loss(a: Frame, b: Frame) -> bool:
    if a.loss is None or b.loss is None:
        return False
    return a.loss != b.loss and not (math.isnan(a.loss) and math.isnan(b.loss))
