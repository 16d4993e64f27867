"""Compares two runs, and runs A again where only that can settle a difference."""

import math
from collections.abc import Callable

from gradlab._comparison import long_runs
from gradlab._comparison.result import Comparison, Incomparable, Parting, share
from gradlab._comparison.runs import Frame, Run
from gradlab._comparison.steps import Walk
from gradlab._comparison.tolerance import ROUNDING, overall
from gradlab._support.wording import counted, listing

# Runs A up to and including a step, with its weights perturbed by a share just before that step.
Rerun = Callable[[int, float], Run]
_MOST_PROBES = 3
_CHAOS = 0.5  # a probe that moves the gradient this far leaves nothing to compare
_LOOSE = 0.1


def investigate(a: Run, b: Run, rerun: Rerun | None, always_repeat: bool = False) -> Comparison:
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


def compare(a: Run, b: Run, probes: dict[int, Frame]) -> Comparison:
    """`probes` has, by step, what A did with its weights perturbed."""
    for label, run in (("A", a), ("B", b)):
        if cause := run.record.stop_cause:
            raise Incomparable(f"gradlab stopped watching {label} after {cause}")
        if not (run.record.steps or run.record.sketches):
            raise Incomparable(f"{label} made no training step")
    walk = Walk(a, b, probes)
    result, steps = walk.result, max(1, min(a.record.steps, b.record.steps))
    kept = [run.normed if result.by_norms else run.sketched for run in (a, b)]
    spans = long_runs.spans(a.record, b.record)
    parted = next((span for span in spans if not span.exact), None)
    for step in sorted(kept[0].keys() & kept[1].keys()):
        frames = walk.frames(step, result.by_norms)
        assert frames is not None
        same_so_far = result.exact and result.by_norms and not (parted and parted.first < step)
        if step > result.steps and not (walk.resumes_at(*frames) or same_so_far):
            break
        unseen = result.steps if step > result.steps and not spans else step
        if parting := walk.step(step, *frames):
            if unseen < step:
                parting.step, parting.last_step, parting.stage = unseen, step, None
            result.parting = parting
            break
    if not result.steps and result.parting is None:
        raise Incomparable("the runs have no step in common that both recorded")
    if result.parting is None and result.exact and result.steps < steps:
        _by_fingerprint(result, spans)
    _add_notes(result, a, b, steps, bool(spans))
    return result


def _by_fingerprint(result: Comparison, spans: list[long_runs.Span]) -> None:
    for span in (span for span in spans if span.last >= result.steps):
        first, result.steps = max(span.first, result.steps), span.last + 1
        if span.exact:
            continue
        result.exact = False
        if span.gap > ROUNDING[result.precision].value / (span.last + 1 - span.first):
            parting = result.parting = Parting(first, None, "runs that were identical part")
            parting.last_step = span.last if span.last > first else None
            parting.seen = [f"their loss or gradient norm is off by {share(span.gap)} there"]
            if parting.last_step is not None:
                result.notes.append("whether it began as rounding, somewhere in that range")
        else:
            result.notes.append(
                f"what made the last digits differ in steps {first} to {span.last}:"
                f" `gradlab diff --steps {span.last + 1}` on the two commands tells"
            )
        return


def _add_notes(result: Comparison, a: Run, b: Run, steps: int, has_spans: bool) -> None:
    notes, agreed = result.notes, result.parting is None
    for label, names in (("A", result.only_in_a), ("B", result.only_in_b)):
        if names:
            notes.append(f"{listing([f'`{name}`' for name in names])}, which only {label} has")
    if result.by_norms:
        engine = any("sketches" in run.record.missed for run in (a, b))
        why = "some parameters could not be read" if engine else "a saved trace has no more"
        notes.append(f"anything but the loss and each gradient's norm and sum: {why}")
    for label, run in (("A", a), ("B", b)):
        if "fingerprint" not in run.record.evidence:
            notes.append(
                f"the precision that {label} ran in, and the steps that it dropped: its trace is of"
                " format 1"
            )
        if any(event.loop for event in run.record.events):
            notes.append(f"{label}'s training loops in other threads")
    if agreed and result.by_norms and not has_spans and len(result.gaps) < result.steps:
        notes.append(
            f"{counted(result.steps - len(result.gaps), 'step')} that a trace did not keep"
        )
    if agreed and result.steps < steps:
        why = "" if result.exact else ": rounding had begun, and only a fingerprint of them is left"
        notes.append(f"steps {result.steps} to {steps - 1}{why}")
    if agreed and a.record.steps != b.record.steps:
        notes.append(f"the longer run's end: A made {a.record.steps} steps, and B {b.record.steps}")
    loose = [(n, gap) for n, gap in result.overall.items() if _LOOSE < gap.allowed < math.inf]
    for step, gap in loose[: int(agreed)]:
        notes.append(
            f"from step {step} on, a fault in the gradient below {share(gap.allowed)} or so, which"
            " rounding could also cause"
        )
    blind = [step for step, gap in result.overall.items() if gap.allowed == math.inf]
    for step in blind[: int(agreed)]:
        notes.append(f"from step {step} on, anything but the data: rounding has grown too large")
