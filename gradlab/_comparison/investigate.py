"""Comes to the verdict on two runs, and says what it rests on."""

from gradlab._comparison import blind_spots, resumes
from gradlab._comparison.compare import compare
from gradlab._comparison.further_runs import FurtherRuns, Rerun
from gradlab._comparison.result import DiffResult, Incomparable, Parting, share
from gradlab._comparison.runs import Pair, Run
from gradlab._comparison.tolerance import (
    LOOSE,
    ROUNDING,
    is_half,
)
from gradlab._trace.sketches import RerunFailed

_MOST_ROUNDS = 8


def investigate(
    a: Run, b: Run, rerun_a: Rerun | None, rerun_b: Rerun | None, always_repeat: bool = False
) -> DiffResult:
    """A run that cannot be made again, such as a saved trace, has no `Rerun`."""
    runs = FurtherRuns(resumes.aligned(a, b), rerun_a, rerun_b)
    for _ in range(_MOST_ROUNDS):
        if not runs.go_on():
            break
    result = runs.result
    if result.parting and (lost := resumes.what_was_lost(result.parting, runs.pair)):
        resumes.put_down_to(lost, result.parting)
        notes = []
    else:
        notes = _require_repeatable(runs, rerun_a, always_repeat)
        result = _as_it_stands(runs)
    result.settled_in = runs.variant.precision
    if runs.coarse and not result.parting:
        result = _settled(runs, result, runs.coarse)
    elif runs.coarse:
        result.seen.append(f"these figures are from further runs in {runs.variant.precision}")
    if runs.variant.dropout_off is not None:
        _account_for_dropout(runs, result)
    if not (result.parting or result.by_norms):
        result.parting = resumes.other_length(runs.own)
    result.exact &= runs.own_result.exact and not runs.own_result.parting
    result.precision = runs.own_result.precision
    result.notes += notes
    return result


def _as_it_stands(runs: FurtherRuns) -> DiffResult:
    """Where a further run was wanted and could not be made, allow the most that rounding can do."""
    result, why = runs.result, runs.obstacle
    parting, (_, usual, most, finer) = result.parting, ROUNDING[result.precision]
    has_dropout = runs.variant.dropout_off is None and not result.by_norms
    if parting and has_dropout and runs.masks_may_differ(parting):
        seen = [*parting.seen, f"a run without dropout would tell, but {why}"]
        result.parting = Parting(parting.step, None, "the runs may differ only in their masks")
        result.parting.seen, result.parting.undecided = seen, True
        result.parting.help = "set the dropout to 0 in both scripts"
        return result
    if (parting and parting.beyond_doubt) or (result.exact and not parting):
        return result
    if not (parting or is_half(result.precision) or (why and _worst(result) > LOOSE)):
        if why and runs.wanted_finer:
            result.notes.append(f"a fault below {share(usual)}: {finer} would tell, but {why}")
        return result
    if finer or not runs.coarse:
        result = compare(runs.pair, runs.coarse, last_word=True)
    parting = result.parting
    if is_half(result.precision):
        is_open = not (parting and (parting.beyond_doubt or _first(result) > 0.5))
    else:
        is_open = not parting and finer is not None and _worst(result) > LOOSE
    if is_open:
        step = next((step for step, gap in result.overall.items() if gap.seen), 0)
        result.parting = Parting(step, None, f"a fault could hide in {result.precision}'s rounding")
        result.parting.seen = [
            f"the gradient is off by up to {share(_worst(result))}",
            f"{finer} would tell, but {why}",
        ]
        result.parting.help = f"compare the two commands in {finer}"
        result.parting.undecided = True
        result.notes = [note for note in result.notes if not note.startswith("from step")]
    elif finer:
        what = "whether it is rounding" if parting else f"a fault below {share(most)}"
        result.notes.append(f"{what}: {finer} would tell, but {why}")
    if parting and parting.undecided:
        parting.message += ", perhaps only by rounding noise"
    return result


def _first(result: DiffResult) -> float:
    """The whole gradient's gap, in the first step that has one."""
    return next((gap.seen for gap in result.overall.values() if gap.seen), 0.0)


def _worst(result: DiffResult) -> float:
    return max((gap.seen for gap in result.overall.values()), default=0.0)


def _settled(runs: FurtherRuns, fine: DiffResult, coarse: Pair) -> DiffResult:
    """The finer runs agree. A fault may still lie in what only the coarser ones ran."""
    before = runs.coarse_result
    result = before if runs.variant.steps else fine  # whichever has all the steps
    gaps = f"in {fine.precision}, the gradients are equal"
    if _worst(fine):
        gaps = f"in {fine.precision}, the gradient is off by {share(_worst(fine))} at most"
    if _first(before):
        gaps += f"; in {coarse.precision}, it is off by {share(_first(before))} at first"
    result.seen.append(gaps)
    result.parting = blind_spots.own_errors_differ(coarse, runs.pair, before)
    if is_half(coarse.precision) and result.steps > blind_spots.FIRST:
        result.notes.append(
            f"from step {blind_spots.FIRST} on, a fault that only {coarse.precision} has"
        )
    if (runs.own.a.is_compiled or runs.own.b.is_compiled) and runs.variant.dropout_off is None:
        result.notes.append(f"a small fault in compiled code: {fine.precision} ran uncompiled")
    return result


def _account_for_dropout(runs: FurtherRuns, result: DiffResult) -> None:
    steps = (*runs.pair.a.record.sketches.values(), *runs.pair.b.record.sketches.values())
    if not any(step.dropouts for step in steps):
        result.seen.append(
            "the forward pass draws random numbers, and not for dropout. They differ with the"
            " seed, and when a batch is split"
        )
        return
    result.dropout_off = True
    result.seen.insert(0, "the dropout masks could differ, so both ran again with dropout off")
    if result.parting:
        return
    result.notes.append("the masks themselves, and whether a checkpoint draws the same ones again")
    if runs.own.a.is_compiled != runs.own.b.is_compiled:
        message = "only one run is compiled, and with dropout off it runs uncompiled"
        result.parting = Parting(runs.pair.first_step, None, message, undecided=True)
        result.parting.help = "set the dropout to 0 in both scripts"
    elif runs.own.a.is_compiled:
        result.notes.append("the compiled code: with dropout off, it runs uncompiled")


def _require_repeatable(runs: FurtherRuns, rerun_a: Rerun | None, always: bool) -> list[str]:
    """B is blamed for what may be chance only once A has been seen to repeat itself.

    Returns what was not checked.
    """
    parting, pair = runs.result.parting, runs.pair
    if parting is None or pair.first_step:
        return []
    if rerun_a is None:
        return ["whether A repeats itself: it is a saved trace"]
    may_be_chance = runs.result.by_norms or parting.stage in ("weights", "data")
    if not (always or may_be_chance or not pair.same(parting.step, "generators")):
        return []
    step = parting.step if parting.last_step is None else parting.last_step
    try:
        again = rerun_a(runs.variant._replace(steps=step + 1))
    except RerunFailed as failure:
        return [f"whether A repeats itself: {failure}"]
    if (found := compare(Pair(pair.a, again), last_word=True).parting) is None:
        return []
    stage = {"weights": "initial weights", "forward": "forward pass", "backward": "backward pass"}
    what = stage.get(found.stage or "", found.stage or "gradients")
    where = f" at `{found.module}`" if found.module and found.stage != "weights" else ""
    raise Incomparable(
        f"A is not repeatable: two runs of it differ in the {what}{where}, in step {found.step}."
        " Seed every generator that it uses (`torch.manual_seed`, NumPy, `random`), and let no"
        " run read what an earlier one wrote"
    )
