"""Compares two runs, and runs A again where only that can settle a difference."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import astuple

from gradlab._comparison.result import DiffResult, Incomparable, Parting, share
from gradlab._comparison.runs import Frame, Run
from gradlab._comparison.steps import StepComparer
from gradlab._comparison.tolerance import ROUNDING, overall
from gradlab._support.wording import counted, quoted
from gradlab._trace.record import Record
from gradlab._trace.sketches import Milestone

# Runs A up to and including a step, with its weights perturbed by a share just before that step.
Rerun = Callable[[int, float], Run]
_MOST_PROBES = 3
_CHAOS = 0.5  # a probe that moves the gradient this far leaves nothing to compare
_LOOSE = 0.1


class Stretch(NamedTuple):
    """Steps `first` to `last`, and whether the runs were the same in them."""

    first: int
    last: int
    exact: bool
    gap: float  # between their mean losses or gradient norms, as a share


def investigate(a: Run, b: Run, rerun: Rerun | None, always_repeat: bool = False) -> DiffResult:
    """`compare`, which blames B only after A has been seen to repeat itself and to be stable."""
    probes: dict[int, Frame] = {}
    result = compare(a, b, probes)
    repeated = -1
    while rerun is not None and (parting := result.parting) is not None:
        step = parting.step if parting.last_step is None else parting.last_step
        can_probe = parting.stage != "weights" and step in a.sketched and not result.by_norms
        may_be_chance = not can_probe or parting.stage == "data" or _drew_apart(a, b, step)
        if step > repeated and (always_repeat or may_be_chance):
            _require_repeatable(a, rerun(repeated := step, 0.0))
        if not can_probe or parting.beyond_doubt or step in probes or len(probes) == _MOST_PROBES:
            break
        size = max(ROUNDING[result.precision].unit, result.drift)
        if (frame := rerun(step, size).sketched.get(step)) is None:
            raise Incomparable(f"A is not repeatable: run again, it did not reach step {step}")
        moved = overall(a.sketched[step].grads, frame.grads)
        if moved > _CHAOS and not step:
            raise Incomparable(
                f"A is not repeatable, or too sensitive for {result.precision}: with its weights"
                f" changed by {share(size)}, its first gradient changes by {share(moved)}. Seed"
                " every generator, or compare in a finer precision"
            )
        probes[step] = frame
        result = compare(a, b, probes)
    if result.parting is not None and rerun is None:
        result.notes.append(
            "whether A repeats itself, and how sensitive it is: it is a saved trace"
        )
    return result


def _drew_apart(a: Run, b: Run, step: int) -> bool:
    return step not in b.sketched or a.sketched[step].random != b.sketched[step].random


def _require_repeatable(a: Run, again: Run) -> None:
    if (parting := compare(a, again, {}).parting) is None:
        return
    stage = {"weights": "initial weights", "forward": "forward pass", "backward": "backward pass"}
    what = stage.get(parting.stage or "", parting.stage or "gradients")
    where = f" at `{parting.module}`" if parting.module and parting.stage != "weights" else ""
    raise Incomparable(
        f"A is not repeatable: two runs of it differ in the {what}{where}, in step {parting.step}."
        " Seed every generator that it uses (`torch.manual_seed`, NumPy, `random`), and let no"
        " run read what an earlier one wrote"
    )


def compare(a: Run, b: Run, probes: dict[int, Frame]) -> DiffResult:
    """`probes` has, by step, what A did with its weights perturbed."""
    for label, run in (("A", a), ("B", b)):
        if cause := run.record.stop_cause:
            raise Incomparable(f"gradlab stopped watching {label} after {cause}")
        if not (run.record.steps or run.record.sketches):
            raise Incomparable(f"{label} made no training step")
    comparer = StepComparer(a, b, probes)
    result, steps = comparer.result, max(1, min(a.record.steps, b.record.steps))
    kept = [run.normed if result.by_norms else run.sketched for run in (a, b)]
    stretches = _stretches(a.record, b.record)
    parted = next((stretch for stretch in stretches if not stretch.exact), None)
    for step in sorted(kept[0].keys() & kept[1].keys()):
        frames = comparer.aligned(kept[0][step], kept[1][step])
        same_so_far = result.exact and result.by_norms and not (parted and parted.first < step)
        if step > result.steps and not (comparer.resumes_at(*frames) or same_so_far):
            break
        unseen = result.steps if step > result.steps and not stretches else step
        if parting := comparer.step(step, *frames):
            if unseen < step:
                parting.step, parting.last_step, parting.stage = unseen, step, None
            result.parting = parting
            break
    if not result.steps and result.parting is None:
        raise Incomparable("the runs have no step in common that both recorded")
    if result.parting is None and result.exact and result.steps < steps:
        _by_fingerprint(result, stretches)
    _add_notes(result, a, b, steps, bool(stretches))
    return result


def _by_fingerprint(result: DiffResult, stretches: list[Stretch]) -> None:
    for stretch in (stretch for stretch in stretches if stretch.last >= result.steps):
        first, result.steps = max(stretch.first, result.steps), stretch.last + 1
        if stretch.exact:
            continue
        result.exact = False
        if stretch.gap > ROUNDING[result.precision].value / (stretch.last + 1 - stretch.first):
            parting = result.parting = Parting(first, None, "runs that were identical part")
            parting.last_step = stretch.last if stretch.last > first else None
            parting.seen = [f"their loss or gradient norm is off by {share(stretch.gap)} there"]
            if parting.last_step is not None:
                result.notes.append("whether it began as rounding, somewhere in that range")
        else:
            result.notes.append(
                f"what made the last digits differ in steps {first} to {stretch.last}:"
                f" `gradlab diff --steps {stretch.last + 1}` on the two commands tells"
            )
        return


def _add_notes(result: DiffResult, a: Run, b: Run, steps: int, has_stretches: bool) -> None:
    notes = result.notes
    for label, names in (("A", result.only_in_a), ("B", result.only_in_b)):
        if names:
            notes.append(f"{quoted(names)}, which only {label} has")
    if result.by_norms:
        engine = any("sketches" in run.record.missed for run in (a, b))
        why = "some parameters could not be read" if engine else "a saved trace has no more"
        notes.append(f"anything but the loss and each gradient's norm and sum: {why}")
    for label, run in (("A", a), ("B", b)):
        for what in run.record.missed.get("fingerprint", []):
            notes.append(f"of {label}'s trace, {what}")
        if any(event.loop for event in run.record.events):
            notes.append(f"{label}'s training loops in other threads")
    if result.parting is not None:
        return
    if result.by_norms and not has_stretches and len(result.gaps) < result.steps:
        dropped = counted(result.steps - len(result.gaps), "step")
        notes.append(f"{dropped} that a trace did not keep")
    if result.steps < steps:
        why = "" if result.exact else ": rounding had begun, and only a fingerprint of them is left"
        notes.append(f"steps {result.steps} to {steps - 1}{why}")
    if a.record.steps != b.record.steps:
        notes.append(f"the longer run's end: A made {a.record.steps} steps, and B {b.record.steps}")
    loose = [(n, gap) for n, gap in result.overall.items() if _LOOSE < gap.allowed < math.inf]
    if loose:
        step, gap = loose[0]
        notes.append(
            f"from step {step} on, a fault in the gradient below {share(gap.allowed)} or so, which"
            " rounding could also cause"
        )
    if blind := [step for step, gap in result.overall.items() if gap.allowed == math.inf]:
        why = "rounding has grown too large"
        notes.append(f"from step {blind[0]} on, anything but the data: {why}")


def _stretches(a: Record, b: Record) -> list[Stretch]:
    """Steps that the records did not keep are compared by the milestones that both have."""
    theirs = {mark.steps: mark for mark in b.fingerprint}
    shared = [(mark, theirs[mark.steps]) for mark in a.fingerprint if mark.steps in theirs]
    pairs = itertools.pairwise([(Milestone(), Milestone()), *shared])
    # Losses that differ from the start, as by a constant, say nothing of later steps.
    losses = all(ours.loss_digest == other.loss_digest for ours, other in shared[:1])
    return [
        _stretch(_since(a0, a1), _since(b0, b1), a0.steps, losses) for (a0, b0), (a1, b1) in pairs
    ]


def _since(old: Milestone, new: Milestone) -> Milestone:
    return Milestone(*(now - then for then, now in zip(astuple(old), astuple(new), strict=True)))


def _stretch(a: Milestone, b: Milestone, first: int, losses: bool) -> Stretch:
    same_norms = a.norm_digest == b.norm_digest or a.depth_digest != b.depth_digest
    same_losses = a.loss_digest == b.loss_digest or not losses
    gap = max(_gap(a.norm, b.norm), _gap(a.loss, b.loss) if losses else 0.0)
    return Stretch(first, first + a.steps - 1, same_losses and same_norms, gap)


def _gap(ours: float, theirs: float) -> float:
    whole = max(abs(ours), abs(theirs))
    return abs(ours - theirs) / whole if 0 < whole < math.inf else 0.0
