"""How far apart rounding may have taken each tensor of two runs, by a given step."""

import math
from collections import Counter

import numpy as np

from gradlab._comparison.align import SUMS
from gradlab._comparison.result import Difference, Gaps, Row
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
    overall,
    sizes,
)
from gradlab._trace.sketches import GRAD, PRODUCT, PRODUCT_AFTER, Precision

_NOISE = 100  # units of a layer's weight gradient, below which its bias's has cancelled out
_FAR = 0.5  # with this much drift, only the whole gradient is judged
_FLOAT32 = ROUNDING["float32"]


class History:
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


class Allowance:
    """Gives the `Gaps` of one step after another, and remembers the rounding so far.

    If these are further runs in a finer precision, `coarse` are the runs before. A difference that
    is smaller than their true rounding error is then allowed too. With `last_word`, no finer
    precision will follow, and so the allowance is the most that rounding could do.
    """

    def __init__(
        self, pair: Pair, coarse: Pair | None, precision: Precision, last_word: bool
    ) -> None:
        self._pair, self._coarse, self._last_word = pair, coarse, last_word
        self.rounding = ROUNDING[precision]
        self.relative = self.rounding.most if last_word else self.rounding.usual
        self.has_kinks = has_kinks(pair.a.record) or has_kinks(pair.b.record)
        self.drift = 0.0  # the share that earlier steps' rounding adds
        self._worst = self._weights_gap = 0.0  # of the whole gradient so far, and as a step ends
        self._both_precisions: tuple[Frame, ...] = ()

    def begin_step(self, number: int, a: Frame, b: Frame, history: History, exact: bool) -> None:
        """Once the weights have parted, the gradients are those of slightly different models."""
        self.drift, self._both_precisions, coarse = 0.0, (), self._coarse
        if not exact:
            self.drift = GROWTH * self._worst + AMPLIFICATION * self._weights_gap
            self.drift += KINK * (self._last_word and self.has_kinks and self.drift > 1e-6)
        if coarse and number in coarse.a.record.sketches and number in coarse.b.record.sketches:
            self._both_precisions = a, b, *coarse.frames(number, history.rows)

    @property
    def is_blind(self) -> bool:
        """The runs are by now two different models."""
        return self.drift >= 1

    @property
    def at_a_tap(self) -> float:
        """A value does not jump at a kink, as a gradient does."""
        leftover = _FLOAT32.unit / 4 if self._coarse else 0.0  # of what stayed in float32
        return self.rounding.usual + min(self.drift, 0.01) + leftover

    def weights(
        self, a: Frame, b: Frame, history: History, rows: np.ndarray, already: np.ndarray | float
    ) -> Gaps:
        """`already` is how far apart the last update left each."""
        allowed = _storage(a, b) * sizes(a.weights) + self._true_error("weights") + 2 * already
        return gaps(history.rows, a.weights, b.weights, allowed, rows)

    def gradients(self, a: Frame, b: Frame, history: History) -> tuple[Gaps, Difference]:
        """Each by its own size, and all together."""
        own, compared, drift = sizes(a.grads), a.has(GRAD) | b.has(GRAD), self.drift
        noise = _NOISE * min(self.rounding.unit, _FLOAT32.unit) * own[history.weight_of]
        is_noise = np.maximum(own, sizes(b.grads)) < noise
        history.is_noise &= is_noise | ~compared
        shares = self.relative + (drift + GROWTH * history.worst if drift else 0.0)
        allowed = np.where(is_noise, math.inf, own * shares + self._true_error("grads"))
        found = gaps(history.rows, a.grads, b.grads, allowed, compared)
        limit = math.inf if self.is_blind else self.relative + drift
        whole = Difference(overall(a.grads, b.grads), limit)
        if drift > _FAR and not whole.differs:  # one layer can drift far ahead
            found.allowed[found.beyond] = math.inf
        self._worst = max(self._worst, whole.seen)
        history.worst = np.maximum(history.worst, np.where(is_noise, 0.0, found.seen))
        return found, whole

    def state(
        self, a: Frame, b: Frame, history: History, rows: np.ndarray, steps: int, has_rounded: bool
    ) -> Gaps:
        """An average is judged by how far it has moved, which may be a tiny share of its size."""
        assert history.first_values is not None
        moved = sizes(a.weights - history.first_values if steps else a.weights)
        allowed = moved * (self.relative + self.drift) * (a.units > 0) * has_rounded
        allowed += _storage(a, b) * sizes(a.weights) * math.sqrt(1 + steps)
        allowed += math.inf if self.is_blind else self._true_error("weights")
        return gaps(history.rows, a.weights, b.weights, allowed, rows)

    def updates(
        self, number: int, a: Frame, b: Frame, history: History, rows: np.ndarray, exact: bool
    ) -> Gaps:
        """After `exact` gradients, only the optimizer's own arithmetic can have rounded."""
        shares = np.full(len(rows), min(self.relative, _FLOAT32.usual))
        if not exact:
            rows = rows & ~history.is_noise
            shares = self.relative + self.drift + GROWTH * history.worst
        allowed = shares * sizes(a.moves) + _storage(a, b) * sizes(a.weights)
        found = gaps(history.rows, a.moves, b.moves, allowed + self._true_error("moves"), rows)
        # In float64, noise is far below Adam's epsilon.
        is_finest = self._coarse is not None and self.rounding.finer is None
        if found.beyond.any() and not (exact or is_finest or self._pair.settings_apart(number)):
            found.allowed[found.beyond & self._is_amplified(a, b, history, shares, found)] = 2.0
        if (moved := rows & ~history.is_noise).any():
            self._weights_gap = overall(a.after[moved], b.after[moved])
        return found

    def _is_amplified(
        self, a: Frame, b: Frame, history: History, shares: np.ndarray, found: Gaps
    ) -> np.ndarray:
        """Adam makes a full update of what rounding did to an element whose gradient is near 0.

        Weighted by the gradient, such updates agree.
        """
        allowed = shares * sizes(a.pushes) + _storage(a, b) * sizes(a.sums[:, PRODUCT])
        agree = distances(a.pushes, b.pushes) <= allowed + self._true_error("pushes")
        may_be = (self._last_word or history.rows is SUMS) & (found.seen < 4 * np.sqrt(shares))
        return np.where(a.has(PRODUCT_AFTER) & b.has(PRODUCT_AFTER), agree, may_be)

    def _true_error(self, part: str) -> np.ndarray | float:
        """What the coarser precision did to each row, up to what float32 usually does."""
        if self._coarse is None or not self._both_precisions:
            return 0.0
        fine_a, fine_b, a, b = (getattr(frame, part) for frame in self._both_precisions)
        main, other = distances(a, fine_a), distances(b, fine_b)
        if self._coarse.a.precision != self._coarse.precision:
            main, other = other, main
        least = np.maximum(other / 10, _FLOAT32.unit / 2 * sizes(fine_a))
        return np.minimum(np.maximum(main, least), _FLOAT32.usual * np.maximum(sizes(a), sizes(b)))


def _storage(a: Frame, b: Frame) -> np.ndarray:
    return STORAGE * np.maximum(a.units, b.units)
