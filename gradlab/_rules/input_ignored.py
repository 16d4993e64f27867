from collections import defaultdict
from collections.abc import Iterator

from gradlab._analysis.dependence import uses_by_argument
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule
from gradlab._rules.shared.replayed import not_replayed
from gradlab._support.name_patterns import ranges
from gradlab._support.wording import counted, listing, quoted
from gradlab._trace.model import SiteId
from gradlab._trace.replays import InputUse


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    yield from not_replayed(run)
    ignored = defaultdict(list)  # those that go missing in the same way are told together
    for uses in uses_by_argument(run.record):
        if all(use.used is None or (use.escaped and not use.used) for use in uses):
            yield NotChecked("", f"could not tell whether `{uses[0].name}` has an effect")
        elif all(use.used is False and use.unread == uses[0].unread for use in uses):
            if _may_be_dropped_at_times(uses):
                yield NotChecked("", f"`{uses[0].name}` had no effect in the only pass replayed")
            elif not _is_cut_short(uses[0]):
                use = uses[0]
                way = use.repeated, use.last_read, use.connected and use.name
                ignored[use.site, way].append(uses)
    for group in ignored.values():
        yield _finding(run, group[0], [uses[0].name for uses in group])


def _may_be_dropped_at_times(uses: list[InputUse]) -> bool:
    """As a condition is, by a factor of zero in some steps."""
    return len(uses) == 1 and uses[0].connected and uses[0].axis is None


def _is_cut_short(use: InputUse) -> bool:
    """A sequence loses its first or last position for the shift, or all but one to be summed up."""
    if use.axis is None or (use.axis == len(use.shape) - 1 and not use.tokens):
        return False
    return len(use.unread) in (1, use.shape[use.axis] - 1)


def _where_it_is_dropped(run: DescribedRun, use: InputUse) -> SiteId | None:
    """The line that last took it, in the function that then went on without it."""
    stacks = (reversed(run.record.stack(site)) for site in (use.last_read, use.next_call))
    return next((own for own, other in zip(*stacks, strict=False) if own != other), use.last_read)


def _finding(run: DescribedRun, uses: list[InputUse], names: list[str]) -> Finding:
    use, passes = uses[0], counted(len(uses), "replayed pass")
    subject, site, label = quoted(names), use.site, f"given to `{use.model}` here"
    seen = f"changing it leaves the predictions and the loss bit for bit the same, in {passes}"
    if use.axis is not None:
        places = listing([span.strip("[]") for span in ranges([*map(str, use.unread)])])
        subject = f"a part of {subject}"
        seen = f"no slice takes {places} along axis {use.axis} of {use.shape}; {seen}"
        site, label = use.picked or site, "what is left out here reaches no loss"
    elif not use.connected:
        seen = f"no call passes it on towards the loss, in {passes}"
        if use.repeated is not None:
            site, label = use.repeated, "reads another argument more than once"
        elif use.last_read is not None:
            site, label = _where_it_is_dropped(run, use), "nothing uses what comes of it here"
        elif receiver := next((other.receiver for other in uses if other.receiver), None):
            site, label = receiver, "this `forward` is the last to get it, and does not read it"
    return Finding(
        severity="note",
        message=f"{subject} {'have' if names[1:] else 'has'} no effect on any loss",
        help=f"check that `{use.model}` passes it on, and uses no other tensor in its place",
        site=site,
        label=label,
        related=run.other_lines(site, (use.site, f"given to `{use.model}` here")),
        evidence=(seen,),
        step=next(replay.step for replay in run.record.replays if use in replay.inputs),
    )


RULE = Rule(
    name="input-ignored",
    summary="an input, or a part of one, has no effect on any loss",
    severity="note",
    cause="""\
A model is given a mask, a condition or some columns of features, and they never reach the loss: \
an argument is not passed on, a result is overwritten, or one slice is used twice. Every parameter \
still gets a gradient, and the model learns what it can without them.

gradlab follows each argument of the model through one recorded pass, and replays the pass with \
other values in it.""",
    wrong_fixes=("A larger model or a longer run. The information is not there to be learnt.",),
    quiet_on="A condition behind a layer that starts at zero, or one that is dropped in only some "
    "of the first steps; an input that is the same throughout; the entries of a dict or of a "
    "batch's own class. Lengths and indexes count as used if they lead to the loss.",
    check=check,
    needs=("replays",),
    consequence_of=("graph-cut", "loss-unused"),
)
