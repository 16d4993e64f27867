"""Runs A and B again where only that can settle a difference.

Each further pair of runs takes away one thing that hides a fault or looks like one: dropout, a
step that was not looked at closely, or rounding, which shrinks in a finer precision.
"""

import math
from collections.abc import Callable

from gradlab._comparison import blind_spots, resumes
from gradlab._comparison.compare import compare
from gradlab._comparison.result import Incomparable, Parting
from gradlab._comparison.runs import Pair, Run
from gradlab._comparison.tolerance import (
    LOOSE,
    ROUNDING,
    is_half,
)
from gradlab._trace.sketches import RerunFailed, Variant, coarsest

Rerun = Callable[[Variant], Run]  # raises RerunFailed
_ANOTHER_MASK = 1e-3  # the least that it does to a module's output
_MOST_FOR_FLOAT64 = 200_000_000  # parameter values. Beyond, the memory may not be there


class FurtherRuns:
    """The latest pair of runs, how it differs from the user's own, and what it showed.

    `coarse` is the pair before the last step to a finer precision.
    """

    def __init__(self, pair: Pair, rerun_a: Rerun | None, rerun_b: Rerun | None) -> None:
        self.own = self.pair = pair
        self._rerun_a, self._rerun_b = rerun_a, rerun_b
        self.variant = Variant()
        self.coarse: Pair | None = None
        self.own_result = self.result = compare(pair)
        self.coarse_result = self.result
        self.wanted_finer = False
        self.obstacle = ""  # why there can be no further runs
        if rerun_a is None or rerun_b is None:
            self.obstacle = "a saved trace cannot run again"
        elif self.result.by_norms:
            self.obstacle = "some parameters cannot be read"

    def go_on(self) -> bool:
        """Make the next pair of runs, if one would help."""
        result, parting, variant = self.result, self.result.parting, self.variant
        if self.obstacle:
            return False
        if parting and resumes.what_was_lost(parting, self.pair):
            if parting.stage != "state":
                return False
            parting.beyond_doubt = True  # and a closer look will name the tensors
        if parting and parting.wants_a_look:
            variant = variant._replace(close=parting.step)
        if parting and variant.dropout_off is None and self.masks_may_differ(parting):
            return self._run(Variant(close=variant.close, dropout_off=self.pair.first_step))
        if parting and parting.beyond_doubt:
            is_new = variant != self.variant
            return is_new and self._run(variant._replace(steps=parting.step + 2))
        finer, steps = ROUNDING[result.precision].finer, None
        if not (parting or (is_half(result.precision) and not result.exact)):
            if self.coarse or result.exact:
                return False
            if not any(gap.allowed > LOOSE for gap in result.overall.values()):
                if result.unexplained is None:
                    return False
                steps = max(blind_spots.FIRST, result.unexplained + 2)
        self.wanted_finer = finer is not None
        if finer is None or self._is_barred(finer):
            return False
        stored = self.own.a.stored, self.own.b.stored
        rounded = coarsest(*stored) if stored[0] != stored[1] else None
        variant = variant._replace(precision=finer, stored=rounded, steps=steps)
        return self._run(variant)

    def masks_may_differ(self, parting: Parting) -> bool:
        pair, step = self.pair, parting.step
        if parting.stage not in ("forward", None) or "the model's outputs" in parting.agrees:
            return False
        if parting.first_gap < _ANOTHER_MASK:
            return False
        if not (pair.a.on_ranks(step)[0].draws or pair.b.on_ranks(step - pair.first_step)[0].draws):
            return False
        alike = pair.same(step, "generators", "batches", "operations")
        return not alike or pair.a.precision != pair.b.precision

    def _is_barred(self, finer: str) -> bool:
        values = sum(math.prod(info.shape) for info in self.pair.b.params.values())
        if self.pair.first_step:
            self.obstacle = "a checkpoint holds what was computed in the script's own precision"
        elif finer == "float64" and values > _MOST_FOR_FLOAT64:
            self.obstacle = f"a model of over {_MOST_FOR_FLOAT64:,} values is not run in float64"
        return bool(self.obstacle)

    def _run(self, variant: Variant) -> bool:
        assert self._rerun_a is not None and self._rerun_b is not None
        first, close, steps = self.pair.first_step, variant.close, variant.steps
        of_b = variant._replace(
            steps=steps and steps - first,
            close=None if close is None else close - first,
            dropout_off=None if variant.dropout_off is None else 0,
        )
        is_finer = variant.precision not in (None, self.variant.precision)
        coarse = self.pair if is_finer else self.coarse if variant.precision else None
        try:
            only_finer = variant == Variant(precision="float32")
            is_fine = [only_finer and not is_half(run.precision) for run in self.pair[:2]]
            a = self.pair.a if is_fine[0] else self._rerun_a(variant)
            pair = Pair(a, self.pair.b if is_fine[1] else self._rerun_b(of_b), first)
            _require_precision(pair, variant)
            result = compare(pair, coarse, last_word=variant.precision == "float64")
        except (RerunFailed, Incomparable) as failure:
            self.obstacle = str(failure)
            return False
        if variant.dropout_off is not None and not result.parting:
            result.parting = blind_spots.other_dropout(pair)
        if is_finer:
            self.coarse_result = self.result
        elif variant.steps and not result.parting and (unseen := self.result.parting):
            unseen.seen.append("a closer look at that step did not see it again")
            unseen.undecided = unseen.beyond_doubt = True
            return False
        self.pair, self.coarse, self.variant, self.result = pair, coarse, variant, result
        return True


def _require_precision(pair: Pair, variant: Variant) -> None:
    for label, run in (("A", pair.a), ("B", pair.b)):
        trained = {info.dtype for info in run.params.values() if info.trainable}
        stays = "float32" in trained if variant.precision == "float64" else is_half(run.precision)
        if variant.precision and stays:
            raise RerunFailed(f"{label} could not be made to compute in {variant.precision}")
