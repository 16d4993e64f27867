"""Compares two runs as they are, and says what that leaves out."""

import math

import numpy as np

from gradlab._comparison import traces
from gradlab._comparison.result import DiffResult, Incomparable, share
from gradlab._comparison.runs import Pair
from gradlab._comparison.steps import StepComparer
from gradlab._comparison.tolerance import LOOSE
from gradlab._support.wording import counted, listing, quoted


def compare(pair: Pair, coarse: Pair | None = None, last_word: bool = False) -> DiffResult:
    """For `coarse` and `last_word`, see `StepComparer`."""
    for label, run in (("A", pair.a), ("B", pair.b)):
        if cause := next(filter(None, (record.stop_cause for record in run.records)), None):
            raise Incomparable(f"gradlab stopped watching {label} after {cause}")
        if not (run.record.steps or run.record.sketches):
            raise Incomparable(f"{label} made no training step")
    by_norms = not (pair.a.has_sketches and pair.b.has_sketches)
    comparer = StepComparer(pair, coarse, last_word, by_norms)
    result = comparer.result
    with np.errstate(all="ignore"):
        (_by_norms if by_norms else _by_sketches)(pair, comparer)
    if not result.steps and result.parting is None:
        raise Incomparable("the runs have no step in common that both recorded")
    if result.parting and (rank := result.parting.rank):
        result.b = pair.b.of_rank(rank)
        result.a = pair.a.of_rank(rank if len(pair.a.records) == len(pair.b.records) else 0)
    _add_notes(result, pair, comparer)
    return result


def _by_sketches(pair: Pair, comparer: StepComparer) -> None:
    result, steps = comparer.result, pair.steps
    result.parting = next(filter(None, map(comparer.sketched_step, steps)), None)
    if result.parting is not None:
        return
    summed = [step for step in steps if not pair.is_by_tensor(step)]
    if summed and comparer.unlike_sums:
        result.notes.append(
            f"from step {summed[0]} on, the {listing(sorted(comparer.unlike_sums))}: there only"
            " sums are kept, and the runs' are not of the same tensors"
        )
    elif summed and not result.exact:
        result.notes.append(
            f"from step {summed[0]} on, each parameter by itself: only their sums were compared"
        )
    most = 0
    for step in steps:
        ours, theirs = (own.copies.start if own.copies else 0 for own in pair.first_ranks(step))
        most = max(most, ours, theirs)
        # A run that resumes may not have written its copies before its first update.
        if min(ours, theirs) < most and (step > steps[0] or len(steps) == 1):
            result.notes.append(
                f"copies of the weights in plain tensors, such as an average: of {most}, step"
                f" {step} has {ours} in A and {theirs} in B"
            )
            return
        if ours == theirs and len({own.copied_size for own in pair.first_ranks(step)}) > 1:
            result.notes.append(
                "copies of the weights in plain tensors, such as an average: in step"
                f" {step}, A and B have copies of different sizes"
            )
            return


def _by_norms(pair: Pair, comparer: StepComparer) -> None:
    result, a, b = comparer.result, pair.a.record, pair.b.record
    kept, stretches = traces.KeptSteps(pair.a, pair.b, comparer.rows), traces.stretches(a, b)
    parted = next((stretch for stretch in stretches if not stretch.exact), None)
    for step in kept.steps:
        unseen = result.steps if step > result.steps and not stretches else step
        if step > result.steps and not (result.exact and not (parted and parted.first < step)):
            break
        comparer.forget_last_step()  # its weights are not known
        result.steps = step + 1
        if parting := comparer.step(step, *kept.frames(step, result.exact)):
            if unseen < step:
                parting.step, parting.last_step, parting.stage = unseen, step, None
            result.parting, parting.wants_a_look = parting, False
            break
    if result.steps and result.parting is None and result.exact:
        traces.go_on_by_fingerprint(result, stretches)
    engine = "sketches" in a.missed or "sketches" in b.missed
    why = "some parameters could not be read" if engine else "a saved trace has no more"
    result.notes.insert(0, f"anything but the loss and each gradient's norm and sum: {why}")
    if result.parting is None and not stretches and len(result.gaps) < result.steps:
        dropped = counted(result.steps - len(result.gaps), "step")
        result.notes.append(f"{dropped} that a trace did not keep")
    if result.parting is None and result.steps < (steps := min(a.steps, b.steps)):
        why = "" if result.exact else ": rounding had begun, and only a fingerprint of them is left"
        result.notes.append(f"steps {result.steps} to {steps - 1}{why}")


def _add_notes(result: DiffResult, pair: Pair, comparer: StepComparer) -> None:
    notes, a, b = result.notes, pair.a.record, pair.b.record
    lone = [[], []] if result.by_norms else comparer.alignment.lone_buffers
    for label, run, names in (
        ("A", pair.a, [*result.only_in_a, *lone[0]]),
        ("B", pair.b, [*result.only_in_b, *lone[1]]),
    ):
        if names:
            notes.append(f"{quoted(names)}, which only {label} has")
        for what in run.record.missed.get("fingerprint", []):
            notes.append(f"of {label}'s trace, {what}")
        if any(event.loop for event in run.record.events):
            notes.append(f"{label}'s training loops in other threads")
        if len(run.records) < run.record.world_size:
            notes.append(f"{label}'s other ranks")
    notes += dict.fromkeys([*a.missed.get("state", ()), *b.missed.get("state", ())])
    if result.parting is not None:
        return
    if a.steps != (end := b.steps + pair.first_step):
        notes.append(
            f"the longer run's end: A ends after {counted(a.steps, 'step')}, B after {end}"
        )
    if not result.exact and (noise := comparer.noise):
        notes.append(f"{quoted(noise)}, whose gradient is only rounding noise")
    loose = [(n, gap) for n, gap in result.overall.items() if LOOSE < gap.allowed < math.inf]
    if loose and not result.exact:
        notes.append(
            f"from step {loose[0][0]} on, a fault in the gradient below"
            f" {share(max(gap.allowed for _, gap in loose))}, which rounding could also cause"
        )
    if blind := [step for step, gap in result.overall.items() if gap.allowed == math.inf]:
        notes.append(
            f"from step {blind[0]} on, anything but the data and the optimizers' settings:"
            " rounding has grown too large"
        )
