import itertools
from collections.abc import Iterator

from gradlab._analysis.curves import LEAP, Level, joined, length
from gradlab._analysis.vitals import update_ratio
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._support.wording import counted
from gradlab._trace.events import Step
from gradlab._trace.model import SiteId
from gradlab._trace.progress import Curve, Schedule

_DEAD = 0.9e-4  # of the highest rate; four cuts to a tenth may still be meant
_UNMOVED = 1e-5  # an update ratio
_ENOUGH = 10  # steps
_EPOCHS = 2  # that a stopped run must have finished, for a schedule in epochs to have had its turn
_AROUND = 10  # spans of the loss, on either side of a leap


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    for rate in (curve for curve in run.curves if curve.kind == "rate" and curve.spans):
        steps = run.updates_by.get(rate.optimizer, [])
        if any(None in step.evidence.get("learning_rates", ()) for step in steps):
            yield NotChecked(
                RULE.name, "a learning rate is on a device, and was read only at times"
            )
        elif steps:
            own = [s for s in run.record.schedules if s.optimizer == rate.optimizer]
            found = (way(run, rate, steps, own) for way in (_dead, _never_stepped, _leap))
            yield from itertools.islice(filter(None, found), 1)


def _dead(run: DescribedRun, rate: Curve, steps: list[Step], own: list[Schedule]) -> Finding | None:
    """A rate that is zero throughout is not-optimized's."""
    peak, total = joined(rate.spans).high, length(rate)
    tail = [*itertools.takewhile(lambda span: span.high < _DEAD * peak, reversed(rate.spans))]
    if peak <= 0 or not tail or (dead := joined(tail[::-1])).count < max(_ENOUGH, total / 2):
        return None
    evidence = [f"it was {peak:.3g} at its highest, and {rate.last:.3g} at the end"]
    if dead.low >= 0:
        if (unmoved := _hardly_moves(run, steps, dead.step)) is None:
            return None
        evidence.append(unmoved)
    advice = "check what sets the learning rate against the length of the run"
    stepped = max(own, key=lambda schedule: (schedule.steps, schedule.created or 0), default=None)
    places: list[tuple[SiteId | None, str]] = [(rate.site, "steps at that rate")]
    if stepped is not None and stepped.steps:
        calls = f"is called {counted(stepped.steps, 'time')} in {counted(total, 'step')}"
        places = [(stepped.stepped, calls), (stepped.created, "the schedule")]
        advice = "make the schedule as long as the run"
        if 2 * stepped.steps > total:
            advice += ". If it is written in epochs, step it once an epoch and not after each batch"
    marked = related(*places)
    state = "negative, or all but zero," if dead.low < 0 else "all but zero"
    last = "at least the last" if rate.width > 1 else "the last"
    return Finding(
        message=f"the learning rate of {run.updater(steps[0])} is {state} for {last}"
        f" {dead.count:,} of {counted(total, 'step')}",
        help=advice,
        site=marked[0].site if marked else None,
        label=marked[0].label if marked else "",
        related=marked[1:],
        params=steps[-1].params,
        evidence=tuple(evidence),
        step=dead.step,
    )


def _hardly_moves(run: DescribedRun, steps: list[Step], since: int) -> str | None:
    """What shows that the updates from this step on are too small to matter, if anything does."""
    ratios = ((step, update_ratio(run.record, step)) for step in reversed(steps))
    step, ratio = next(((s, ratio) for s, ratio in ratios if ratio is not None), (None, 0.0))
    if step is not None and step.step >= since:
        seen = "the last measured step moved"
    elif step is not None and _rate(step) > 0:
        ratio *= _rate(steps[-1]) / _rate(step)  # only traced steps are measured
        seen = f"going by step {step.step}, that rate moves"
    else:
        return None
    return f"{seen} the weights by {ratio:.1e} of their size" if ratio <= _UNMOVED else None


def _rate(step: Step) -> float:
    return max(map(float, step.evidence.get("learning_rates") or [0]))


def _never_stepped(
    run: DescribedRun, rate: Curve, steps: list[Step], own: list[Schedule]
) -> Finding | None:
    record, whole = run.record, joined(rate.spans)
    if not own or any(s.steps for s in own) or whole.low != whole.high or whole.count < _ENOUGH:
        return None
    epochs = max((loader.epochs for loader in record.loaders.values() if loader.trains), default=0)
    if (record.stopped_early or record.stop_cause) and epochs < _EPOCHS:
        return None
    return Finding(
        severity="note",
        message=f"the `{own[-1].type}` of {run.updater(steps[0])} is never stepped",
        help="call its `step()` after the optimizer's, or after each epoch if it counts in epochs",
        site=rate.site if own[-1].created is None else own[-1].created,
        label="has no effect" if own[-1].created is not None else "",
        params=steps[-1].params,
        evidence=(f"the learning rate was {whole.high:.3g} in all {counted(whole.count, 'step')}",),
    )


def _leap(run: DescribedRun, rate: Curve, steps: list[Step], own: list[Schedule]) -> Finding | None:
    """A restart returns to an earlier rate, and the end of a warm-up lowers the loss."""
    highest = 0.0
    for step in steps:
        now = _rate(step)
        # The spans know the steps that were dropped, but not which side of this one a value is on.
        done = [a.high for a, b in itertools.pairwise(rate.spans) if b.step <= step.step]
        before, highest = max([highest, *done]), max(highest, now)
        if step.step >= _ENOUGH and now > LEAP * before > 0 and (harm := _rise(run, step)):
            stepped = next((s.stepped for s in own if s.stepped is not None), None)
            return Finding(
                severity="note",
                message=f"the learning rate of {run.updater(step)} leaps to {now:.3g} in step"
                f" {step.step}",
                help="check that the warm-up ends at the rate that follows it, and that only one"
                " thing sets the rate",
                site=step.site,
                label="steps at that rate",
                related=related((stepped, "steps the schedule")),
                params=step.params,
                evidence=(f"it had never been above {before:.3g}", harm),
                step=step.step,
            )
    return None


def _rise(run: DescribedRun, step: Step) -> str | None:
    """How a loss that this step applied went up after it, if one did."""
    sites = {b.site for b in run.backwards if any(s is step for s in run.ledger.applied_by[b.id])}
    for loss in (curve for curve in run.curves if curve.kind == "loss" and curve.site in sites):
        cut = sum(span.step <= step.step for span in loss.spans) - 1
        before, after = loss.spans[:cut][-_AROUND:], loss.spans[cut:][:_AROUND]
        if cut > 0 and joined(after).high > 2 * abs(joined(before).high):
            name, factor = run.loss_label(loss.site)
            usual, top = Level.of(before).mean * factor, joined(after).high * factor
            return f"`{name}` then went from about {usual:.3g} to {top:.3g}"
    return None


RULE = Rule(
    name="lr-schedule",
    summary="the learning rate is dead for most of the run",
    severity="warning",
    cause="""\
A scheduler counts the calls of its `step`, and does not know what an epoch is. One that is \
written in epochs and stepped after every batch runs out within the first epoch. The steps that \
follow cost as much as ever and change nothing, and the loss looks as if it had converged.

Two lesser faults are notes: a scheduler that is never stepped, and a rate that leaps above all \
earlier ones and sends the loss up.""",
    wrong_fixes=("A higher starting rate. The schedule takes it to zero just as soon.",),
    quiet_on="Warm-ups from zero, restarts, a decay that reaches zero at the end, and a paused "
    "group beside one that trains. A rate that is zero from the start is reported by "
    "`not-optimized`.",
    check=check,
    needs=(
        "curves",
        "schedules",
        "learning_rates",
        "weight_changes",
        "order",
        "gradients",
        "batches",
    ),
    consequence_of=("not-optimized",),
)
