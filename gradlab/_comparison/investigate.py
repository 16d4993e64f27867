"""Runs A and B again where only that can settle a difference.

Each further pair of runs takes away one thing that hides a fault or looks like one: dropout, a
step that was not looked at closely, or rounding, which shrinks in a finer precision.
"""

import math
from collections.abc import Callable

from gradlab._comparison import blind_spots, resumes
from gradlab._comparison.compare import compare
from gradlab._comparison.result import DiffResult, Incomparable, Parting, share
from gradlab._comparison.runs import Pair, Run
from gradlab._comparison.tolerance import (
    LOOSE,
    ROUNDING,
    is_half,
)
from gradlab._trace.sketches import RerunFailed, Variant

Rerun = Callable[[Variant], Run]  # raises RerunFailed
_MOST_ROUNDS = 6
_ANOTHER_MASK = 1e-3  # the least that it does to a module's output
_MOST_FOR_FLOAT64 = 200_000_000  # parameter values. Beyond, the memory may not be there


def investigate(
    a: Run, b: Run, rerun_a: Rerun | None, rerun_b: Rerun | None, always_repeat: bool = False
) -> DiffResult:
    """The verdict. A run that cannot be made again, such as a saved trace, has no `Rerun`."""
    case = _Case(resumes.aligned(a, b), rerun_a, rerun_b)
    for _ in range(_MOST_ROUNDS):
        if not case.go_on():
            break
    return case.conclude(always_repeat)


class _Case:
    """The latest pair of runs, how it differs from the user's own, and what it showed."""

    def __init__(self, pair: Pair, rerun_a: Rerun | None, rerun_b: Rerun | None) -> None:
        self._own = self._pair = pair
        self._rerun_a, self._rerun_b = rerun_a, rerun_b
        self._variant = Variant()
        self._coarse: Pair | None = None
        self._own_result = self._result = compare(pair)
        self._coarse_result = self._result
        self._wanted_finer = False
        self._obstacle = ""  # why there can be no further runs
        if rerun_a is None or rerun_b is None:
            self._obstacle = "a saved trace cannot run again"
        elif self._result.by_norms:
            self._obstacle = "some parameters cannot be read"
        self._notes: list[str] = []

    def go_on(self) -> bool:
        """Make the next pair of runs, if one would help."""
        result, parting, variant = self._result, self._result.parting, self._variant
        if self._obstacle:
            return False
        if parting and resumes.what_was_lost(parting, self._pair):
            if parting.stage != "state":
                return False
            parting.beyond_doubt = True  # and a closer look will name the tensors
        if parting and parting.wants_a_look:
            variant = variant._replace(close=parting.step)
        if parting and variant.dropout_off is None and self._masks_may_differ(parting):
            return self._run(Variant(close=variant.close, dropout_off=self._pair.first_step))
        if parting and parting.beyond_doubt:
            is_new = variant != self._variant
            return is_new and self._run(variant._replace(steps=parting.step + 2))
        finer, steps = ROUNDING[result.precision].finer, None
        if not (parting or (is_half(result.precision) and not result.exact)):
            if self._coarse or result.exact:
                return False
            if not any(gap.allowed > LOOSE for gap in result.overall.values()):
                if result.unexplained is None:
                    return False
                steps = max(blind_spots.FIRST, result.unexplained + 2)
        self._wanted_finer = finer is not None
        if finer is None or self._is_barred(finer):
            return False
        runs = self._own[:2]
        stored = runs[0].stored != runs[1].stored and max(
            (run.stored for run in runs), key=lambda name: ROUNDING[name].unit
        )
        variant = variant._replace(precision=finer, stored=stored or None, steps=steps)
        return self._run(variant)

    def _masks_may_differ(self, parting: Parting) -> bool:
        pair, step = self._pair, parting.step
        if parting.stage not in ("forward", None) or "the model's outputs" in parting.agrees:
            return False
        if parting.first_gap < _ANOTHER_MASK:
            return False
        if not (pair.a.on_ranks(step)[0].draws or pair.b.on_ranks(step - pair.first_step)[0].draws):
            return False
        alike = pair.same(step, "generators", "batches", "operations")
        return not alike or pair.a.precision != pair.b.precision

    def _is_barred(self, finer: str) -> bool:
        values = sum(math.prod(info.shape) for info in self._pair.b.params.values())
        if self._pair.first_step:
            self._obstacle = "a checkpoint holds what was computed in the script's own precision"
        elif finer == "float64" and values > _MOST_FOR_FLOAT64:
            self._obstacle = f"a model of over {_MOST_FOR_FLOAT64:,} values is not run in float64"
        return bool(self._obstacle)

    def _run(self, variant: Variant) -> bool:
        assert self._rerun_a is not None and self._rerun_b is not None
        first, close, steps = self._pair.first_step, variant.close, variant.steps
        of_b = variant._replace(
            steps=steps and steps - first,
            close=None if close is None else close - first,
            dropout_off=None if variant.dropout_off is None else 0,
        )
        is_finer = variant.precision not in (None, self._variant.precision)
        coarse = self._pair if is_finer else self._coarse if variant.precision else None
        try:
            only_finer = variant == Variant(precision="float32")
            is_fine = [only_finer and not is_half(run.precision) for run in self._pair[:2]]
            a = self._pair.a if is_fine[0] else self._rerun_a(variant)
            pair = Pair(a, self._pair.b if is_fine[1] else self._rerun_b(of_b), first)
            _require_precision(pair, variant)
            result = compare(pair, coarse, last_word=variant.precision == "float64")
        except (RerunFailed, Incomparable) as failure:
            self._obstacle = str(failure)
            return False
        if variant.dropout_off is not None and not result.parting:
            result.parting = blind_spots.other_dropout(pair)
        if is_finer:
            self._coarse_result = self._result
        elif variant.steps and not result.parting:  # the closer look did not see it again
            return False
        self._pair, self._coarse, self._variant, self._result = pair, coarse, variant, result
        return True

    def conclude(self, always_repeat: bool) -> DiffResult:
        result, variant = self._result, self._variant
        if result.parting and (lost := resumes.what_was_lost(result.parting, self._pair)):
            resumes.put_down_to(lost, result.parting)
        self._require_repeatable(always_repeat)
        if not result.exact or result.parting:
            result = self._without_finer_runs(result)
        result.settled_in = variant.precision
        if self._coarse and not result.parting:
            result = self._settled(result, self._coarse)
        elif self._coarse:
            result.seen.append(f"these figures are from further runs in {variant.precision}")
        rates = (step.dropouts for run in self._pair[:2] for step in run.record.sketches.values())
        if variant.dropout_off is not None and any(rates):
            self._say_that_dropout_was_off(result)
        elif result.parting and variant.dropout_off is not None:
            result.parting.seen.append(
                "the forward pass draws random numbers, and not for dropout. They differ with the"
                " seed, and when a batch is split"
            )
        result.parting = result.parting or (
            None if result.by_norms else resumes.other_length(self._own)
        )
        result.exact &= self._own_result.exact and not self._own_result.parting
        result.precision = self._own_result.precision
        result.notes += self._notes
        return result

    def _without_finer_runs(self, result: DiffResult) -> DiffResult:
        """Where no finer precision could settle it, allow the most that rounding could do."""
        parting, (_, usual, most, finer) = result.parting, ROUNDING[result.precision]
        if parting and parting.beyond_doubt:
            parting.undecided = False
            return result
        worst = max((gap.seen for gap in result.overall.values()), default=0.0)
        if not parting and not is_half(result.precision) and not (self._obstacle and worst > LOOSE):
            if self._obstacle and self._wanted_finer:
                self._notes.append(
                    f"a fault below {share(usual)}: {finer} would tell, but {self._obstacle}"
                )
            return result
        if finer or not self._coarse:
            result = compare(self._pair, self._coarse, last_word=True)
        parting, why = result.parting, self._obstacle
        if parting and self._variant.dropout_off is None and not result.by_norms:
            parting.undecided |= self._masks_may_differ(parting)
        worst = max((gap.seen for gap in result.overall.values()), default=0.0)
        if not is_half(result.precision) and (parting or worst <= LOOSE or not finer):
            if finer:
                what = "whether it is rounding" if parting else f"a fault below {share(most)}"
                result.notes.append(f"{what}: {finer} would tell, but {why}")
            if parting and parting.undecided:
                parting.message = f"{parting.message}, perhaps only by rounding or chance"
            return result
        if parting is None or not (parting.beyond_doubt or result.overall.get(0, (0,))[0] > 0.5):
            step = next((step for step, gap in result.overall.items() if gap.seen), 0)
            message = f"a fault could hide in {result.precision}'s rounding"
            result.parting = Parting(step, None, message, undecided=True)
            result.parting.seen = [
                f"the gradient is off by up to {share(worst)}",
                f"{finer} would tell, but {why}",
            ]
            result.parting.help = f"compare the two commands in {finer}, or fewer steps of them"
            result.notes = [note for note in result.notes if not note.startswith("from step")]
        return result

    def _settled(self, fine: DiffResult, coarse: Pair) -> DiffResult:
        """The finer runs agree. A fault may still lie in what only the coarser ones ran."""
        before = self._coarse_result
        first = next((gap.seen for gap in before.overall.values() if gap.seen), 0.0)
        worst = max((gap.seen for gap in fine.overall.values()), default=0.0)
        result = before if self._variant.steps else fine
        result.seen.append(
            f"in {coarse.precision} the gradient is off by {share(first)} at first, and in"
            f" {self._variant.precision} by {share(worst)} at most"
        )
        result.parting = blind_spots.own_errors_differ(coarse, self._pair, before)
        if is_half(coarse.precision) and result.steps > blind_spots.FIRST:
            result.notes.append(
                f"from step {blind_spots.FIRST} on, a fault that only {coarse.precision} has"
            )
        if any(run.is_compiled for run in self._own[:2]) and self._variant.dropout_off is None:
            result.notes.append(
                f"a small fault in compiled code: in {fine.precision} it is not compiled"
            )
        return result

    def _say_that_dropout_was_off(self, result: DiffResult) -> None:
        result.dropout_off = True
        result.seen.insert(
            0, "dropout's masks could differ between the runs, so both ran again without"
        )
        result.notes.append(
            "the masks themselves, and whether a checkpoint draws the same ones again"
        )
        compiled = [run.is_compiled for run in self._own[:2]]
        if any(compiled):
            result.notes.append("the compiled code: with dropout off, it runs uncompiled")
        if compiled[0] != compiled[1] and not result.parting:
            message = "only one run is compiled, and compiled code draws other dropout masks"
            result.parting = Parting(self._pair.first_step, None, message, undecided=True)
            result.parting.help = "set the dropout to 0 in both scripts"

    def _require_repeatable(self, always: bool) -> None:
        """B is blamed for what may be chance only once A has been seen to repeat itself."""
        parting, pair = self._result.parting, self._pair
        if parting is None or pair.first_step:
            return
        if self._rerun_a is None:
            self._notes.append("whether A repeats itself: it is a saved trace")
            return
        may_be_chance = self._result.by_norms or parting.stage in ("weights", "data")
        if not (always or may_be_chance or not pair.same(parting.step, "generators")):
            return
        step = parting.step if parting.last_step is None else parting.last_step
        try:
            again = self._rerun_a(self._variant._replace(steps=step + 1))
        except RerunFailed as failure:
            self._notes.append(f"whether A repeats itself: {failure}")
            return
        result = compare(Pair(pair.a, again), last_word=True)
        if (found := result.parting) is None:
            return
        stage = {
            "weights": "initial weights",
            "forward": "forward pass",
            "backward": "backward pass",
        }
        what = stage.get(found.stage or "", found.stage or "gradients")
        where = f" at `{found.module}`" if found.module and found.stage != "weights" else ""
        raise Incomparable(
            f"A is not repeatable: two runs of it differ in the {what}{where}, in step"
            f" {found.step}. Seed every generator that it uses (`torch.manual_seed`, NumPy,"
            " `random`), and let no run read what an earlier one wrote"
        )


def _require_precision(pair: Pair, variant: Variant) -> None:
    for label, run in (("A", pair.a), ("B", pair.b)):
        trained = {info.dtype for info in run.params.values() if info.trainable}
        stays = "float32" in trained if variant.precision == "float64" else is_half(run.precision)
        if variant.precision and stays:
            raise RerunFailed(f"{label} could not be made to compute in {variant.precision}")
