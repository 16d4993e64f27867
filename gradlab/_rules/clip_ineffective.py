import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Literal

from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._support.wording import counted
from gradlab._trace.events import Backward, Clip, Event, Gap, Read, Step, ZeroGrad

Fate = Literal["used", "empty", "nothing new", "added to", "cleared", "open"]


def check(run: DescribedRun) -> Iterator[Finding]:
    fates = defaultdict(list)
    # No clip decides another's fate, and a loop may make one for each parameter.
    others: list[Event] = [event for event in run.record.events if not isinstance(event, Clip)]
    for clip in run.record.events:
        # An infinite limit is the usual way to measure the norm.
        if isinstance(clip, Clip) and math.isfinite(clip.limit):
            fates[clip.site].append((clip, *_fate(run, clip, others)))
    if run.updates:
        yield from run.one_per_line(_judge(run, clips) for clips in fates.values())


def _fate(run: DescribedRun, clip: Clip, events: list[Event]) -> tuple[Fate, Event | None]:
    """What became of the clipped gradient, and the event that decided it."""
    if not clip.params:
        return "empty", None
    fresh = run.ledger.fresh_at_clip[clip.id]
    if not fresh:
        return "nothing new", None
    following = bisect_right(events, clip.id, key=lambda event: event.id)
    for event in map(events.__getitem__, range(following, len(events))):
        match event:
            case Gap():
                break
            case Step(effective=True) | Read(whole=True) if fresh.intersection(event.params):
                return "used", event
            case Backward() if fresh.intersection(event.reached):
                return ("used" if event.in_closure else "added to"), event
            case ZeroGrad(effective=True) if not (fresh := fresh.difference(event.params)):
                return ("used" if event.in_closure else "cleared"), event
    return "open", None


def _judge(run: DescribedRun, clips: list[tuple[Clip, Fate, Event | None]]) -> Finding | None:
    counts = Counter(fate for _, fate, _ in clips)
    clip = clips[0][0]
    step = run.next_update(clip.id) or run.updates[-1]
    early = [(c, e) for c, fate, e in clips if fate == "added to" and c.measured > c.limit]
    places = [(step.site, "applies gradients that were not clipped")]
    advice = "clip after the last backward pass, just before the step"
    params, finite = clip.params, any(math.isfinite(c.measured) for c, _, _ in clips)
    if counts["empty"] > 1 or counts["empty"] == len(clips):
        message, label = "clipping is given no parameters", "clips nothing"
        advice = (
            "pass the parameters that are trained. A generator, a `filter` or a `chain` can be"
            " read only once: if it is one, make it a list"
        )
        wrong = counts["empty"]
    elif counts["used"] and len(early) > 1:
        message = "gradients are clipped while they are still being accumulated"
        label = "shrinks the earlier micro-batches again and again"
        advice = "clip once, just before the step that ends the window"
        places = [(early[0][1].site if early[0][1] else None, "then adds more")]
        wrong = len(early)
    elif counts["used"] or counts["open"] == len(clips) or not finite:
        return None
    elif not set(params) & set(step.params) & run.history.keys():
        unfed = set(params) <= run.starved or not run.history.keys() & {*params, *step.params}
        if unfed or (not counts["cleared"] and not counts["nothing new"]):
            return None
        message = f"clipping covers {run.names(params)}, which the next step does not update"
        label, wrong = "clips the wrong parameters", len(clips)
        advice = f"clip the parameters of {run.updater(step)}"
    elif counts["cleared"]:
        return None  # gradient-discarded says why
    else:
        calls = (*run.updates, *run.backwards, *run.events(ZeroGrad))
        earlier = (event for event in calls if event.id < clips[-1][0].id)
        previous = max(earlier, key=lambda event: event.id, default=None)
        moment = "after the step" if isinstance(previous, Step) else "before backward"
        message = f"gradients are clipped {moment}, so the update is not limited"
        label = "has nothing new to clip"
        if counts["added to"]:
            label = "runs before backward has finished"
        wrong = len(clips)
    return Finding(
        message=message,
        help=advice,
        site=clip.site,
        label=label,
        related=related(*places),
        params=params,
        evidence=(
            f"in {wrong} of {counted(len(clips), 'recorded call' if run.thinned else 'call')}",
        ),
        step=clip.step,
    )


RULE = Rule(
    name="clip-ineffective",
    summary="clipping is misplaced, or sees no parameters",
    severity="warning",
    cause="""\
Clipping changes the `.grad` that exists when it is called. Before backward there is none, after \
the step it is too late, and between micro-batches it limits a partial sum. Given a generator that \
the optimizer already used up, it clips an empty list. None of these raises, and the run goes \
unprotected until a spike comes.""",
    wrong_fixes=("Lowering `max_norm`. The limit is not the problem while nothing is clipped.",),
    quiet_on="A limit that is never reached, a limit of infinity used to measure the norm, and "
    "per-sample clipping whose results your code collects. Clipping written by hand is not seen.",
    check=check,
    needs=("order", "clipping", "gradients"),
    consequence_of=("graph-cut", "not-optimized", "gradient-discarded", "scaler-misuse"),
)
