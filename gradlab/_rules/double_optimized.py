from collections import defaultdict
from collections.abc import Iterator

from gradlab._analysis.ledger import Application
from gradlab._analysis.memo import once
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._trace.events import Backward, Read, Step, Write
from gradlab._trace.model import ParamId


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    if not run.updates:
        yield NotChecked(RULE.name, "no optimizer stepped")
    groups: dict[object, list[tuple[Step, Application]]] = defaultdict(list)
    for again in run.ledger.applications:
        first = again.repeated.applied_by if again.repeated else None
        if first is not None and not again.fresh and _moves(again):
            groups[first.optimizer, again.step.optimizer].append((first, again))
    for repeats in groups.values():
        yield _finding(run, repeats)
    yield from _also_by_hand(run)


@once
def _moved(step: Step) -> set[ParamId]:
    return set(step.moved)


def _moves(use: Application) -> bool:
    return use.param in _moved(use.step) if use.step.measured else not use.zero


def _also_by_hand(run: DescribedRun) -> Iterator[Finding]:
    """Finds a line that applies `.grad` to a weight by hand, when an optimizer applies it too."""
    hits: list[tuple[Step, Write]] = []
    steps: list[Step] = []
    writes: list[Write] = []
    reading: set[object] = set()
    for event in (*run.record.events, None):
        if isinstance(event, Step) and event.optimizer is not None and event.effective:
            steps.append(event)
        elif isinstance(event, Read) and event.whole:
            reading.add(run.line(event.site))
        elif isinstance(event, Write) and run.line(event.site) in reading:
            writes.append(event)
        elif event is None or isinstance(event, Backward):
            hits += [(s, w) for s in steps for w in writes if _moved(s).intersection(w.params)]
            steps, writes, reading = [], [], set()
    if len(hits) > 1:
        step, write = hits[0]
        repeated = [step.step for step, _ in hits]
        params = sorted(set(step.moved).intersection(write.params))
        yield Finding(
            message=f"{run.updater(step)} and a hand-written update both move {run.names(params)}",
            help="keep one of the two",
            site=write.site,
            label="applies `.grad` by hand",
            related=related((step.site, "applies it too")),
            params=tuple(params),
            evidence=(f"{run.counted(params)} moved twice {run.steps_phrase(repeated)}",),
            step=step.step,
        )


def _finding(run: DescribedRun, repeats: list[tuple[Step, Application]]) -> Finding:
    first, second = repeats[0][0], repeats[0][1].step
    params = sorted({again.param for _, again in repeats})
    names, steps = run.names(params), [again.step.step for _, again in repeats]
    owners = [
        run.record.optimizers[s.optimizer] for s in (first, second) if s.optimizer is not None
    ]
    site = run.distinguishing_site(second.site, first.site)
    places = [(first.site, "applies the gradient"), (second.site, "applies it again")]
    hinges_on = second.params  # an optimizer that is never cleared also finds others' gradients
    if first is second:
        message = f"{run.updater(second)} lists {names} twice, and updates it twice"
        site, label, places = owners[0].created if owners else site, "holds it twice", []
        advice = "pass each parameter once; tied weights appear in both modules' `parameters()`"
    elif first.optimizer != second.optimizer and len(owners) == 2:
        message = f"{run.updater(first)} and {run.updater(second)} both update {names}"
        earlier, later = sorted(owners, key=lambda owner: owner.created_at)
        site, label = later.created, f"also holds {names}"
        places.insert(0, (earlier.created, f"holds {names}"))
        advice = "give each parameter to one optimizer"
        if set(earlier.params) == set(later.params):  # it may be meant for those that none holds
            hinges_on += tuple(run.passes.keys() - run.stepped)
    else:
        message = f"{run.updater(second)} applies the same gradient to {names} twice"
        label = "steps again, with no backward in between"
        advice = "step once for each backward pass, and clear the gradients afterwards"
    site = second.site if site is None else site
    return Finding(
        message=message,
        help=advice,
        site=site,
        label=label,
        related=related(*(place for place in places if place[0] != site)),
        params=tuple(params),
        hinges_on=hinges_on,
        evidence=(f"{run.counted(params)} moved twice {run.steps_phrase(steps)}",),
        step=second.step,
    )


RULE = Rule(
    name="double-optimized",
    summary="one gradient is applied twice",
    severity="warning",
    cause="""\
`step()` reads `.grad` and leaves it in place. A second step, by the same optimizer or by another \
that holds the same parameter, applies it again. The parameter then learns at a rate that nobody \
chose, and takes weight decay twice.""",
    wrong_fixes=("Halving the learning rate. It also slows every parameter that was fine.",),
    quiet_on="A parameter in two optimizers, when each has its own backward pass and the gradient "
    "is cleared between them.",
    check=check,
    needs=("order", "gradients", "weight_changes"),
    consequence_of=("stale-gradient", "not-optimized"),
)
