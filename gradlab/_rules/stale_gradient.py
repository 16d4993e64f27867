"""stale-gradient: finds gradient from an earlier step, or from another model's loss."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, permutations

from gradlab._analysis.facts import Facts
from gradlab._analysis.graph import computed_from, graph_of, operand_params, ops, upstream
from gradlab._analysis.graph.linear_form import linear_form_of
from gradlab._analysis.ledger import Application
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._rules.shared.between_step_passes import (
    BetweenStepPass,
    between_step_passes,
    is_evaluation,
    same_kind,
)
from gradlab._support.wording import counted
from gradlab._trace.events import Backward, Edit, Event, Step, ZeroGrad
from gradlab._trace.model import NodeId, ParamId, SiteId

Leak = tuple[Application, Backward | None]  # an update, and the pass that it should not include


@dataclass
class _TrainedJudge:
    """A step of the judge that applied both its `own` loss and the `foreign` one."""

    use: Application
    own: Backward
    foreign: Backward
    other: Step  # that of the model which is judged


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    if len(run.updates) < 2:
        yield NotChecked(RULE.name, "it takes two optimizer steps to see one")
    repeats: dict[object, list[Leak]] = defaultdict(list)
    leaks: dict[object, list[Leak]] = defaultdict(list)
    verdicts: dict[object, bool] = {}
    for use in run.ledger.applications:
        if use.repeated is not None and use.fresh:
            if _perturbs_a_part(use):
                continue
            own = use.fresh[-1]
            repeats[run.line(own.site) if own else None].append((use, use.repeated.backward))
        elif foreign := _foreign_pass(run, use, verdicts):
            leaks[use.step.optimizer].append((use, foreign))
    never_cleared = {use.step.optimizer for group in repeats.values() for use, _ in group}
    yield from (_left_by_step(run, _with_recurrences(run, group)) for group in repeats.values())
    yield from (_leaked(run, group) for key, group in leaks.items() if key not in never_cleared)
    judges = defaultdict(list)
    reported = never_cleared | leaks.keys()
    for judge in _trained_judges(run):
        if judge.use.step.optimizer not in reported:
            judges[run.line(judge.foreign.site)].append(judge)
    yield from (_judge_is_trained(run, group) for group in judges.values())
    for extra in between_step_passes(run).values():
        if run.line(extra[0].backward.site) not in judges:
            yield from _between_steps(run, extra)


def _hand_update_before(use: Application) -> Step | None:
    """The one that used the old gradient, if it came earlier in an optimizer's own iteration."""
    applier = use.repeated.applied_by if use.repeated else None
    if applier is None or applier.optimizer is not None or use.step.optimizer is None:
        return None
    return applier if applier.step == use.step.step else None


def _perturbs_a_part(use: Application) -> bool:
    """Whether a part was moved by hand between two passes that the rest of the model adds up.

    Adversarial training does so with an embedding, and means both gradients to count.
    """
    by_hand, first = _hand_update_before(use), use.repeated.backward if use.repeated else None
    if by_hand is None or first is None:
        return False
    return not set(first.reached).difference(by_hand.params).isdisjoint(use.step.params)


def _with_recurrences(run: DescribedRun, group: list[Leak]) -> list[Leak]:
    """Add the steps in which the same two passes met in `.grad`, with no update seen in between.

    Once an optimizer holds a parameter, an update by hand is no longer recorded as a step.
    """
    use, stale = group[0]
    own = use.fresh[-1]
    if own is None or stale is None or _hand_update_before(use) is None:
        return group
    params = {first.param for first, _ in group}
    return group + [
        (later, first)
        for later in run.ledger.applications
        if later.param in params
        for first, second in pairwise(later.fresh)
        if first and second and (first.site, second.site) == (stale.site, own.site)
    ]


def _foreign_pass(
    run: DescribedRun, use: Application, verdicts: dict[object, bool]
) -> Backward | None:
    """A pass that another optimizer had finished with before this one's own loss came."""
    *earlier, own = use.fresh or [None]
    for backward in earlier:
        if own is None or backward is None or _same_loss(run, backward, own):
            continue
        for other in run.ledger.applied_by[backward.id]:
            if other.id < own.id and other.optimizer != use.step.optimizer:
                key = (backward.site, own.site, use.step.optimizer, other.optimizer)
                if key not in verdicts:
                    verdicts[key] = _one_judges_the_other(run, backward, own, use.step, other)
                if verdicts[key]:
                    return backward
    return None


def _same_loss(run: DescribedRun, first: Backward, second: Backward) -> bool:
    made = [[run.record.nodes[root].site for root in b.roots] for b in (first, second)]
    return first.site == second.site and (made[0] == made[1] or not all(made))


def _one_judges_the_other(
    run: DescribedRun, foreign: Backward, own: Backward, step: Step, other: Step
) -> bool:
    """Whether one model judges the other, rather than being a trunk that several heads train."""
    record = run.record
    ours = set(step.params).intersection(foreign.reached)
    theirs = set(other.params).intersection(foreign.reached) - ours
    if not theirs and other.optimizer is None:  # a perturbation of the model's own weights
        return False
    their_modules = {record.params[param].module for param in theirs} - {None}
    used = {record.nodes[node].module for node in graph_of(record, own)}
    if theirs.intersection(own.reached) or their_modules & used:
        return True
    return (run.first_node_using(foreign, ours) or 0) > (run.first_node_using(foreign, theirs) or 0)


def _whose(run: DescribedRun, use: Application, stale: Backward | None) -> str:
    if stale is not None and stale.step < use.step.step:
        return f"the previous iteration's {run.loss(stale)}"
    return f"the gradient of {run.loss(stale)}"


def _clear_call(run: DescribedRun, step: Step) -> str:
    if step.optimizer is None:
        return "zero `.grad`"
    return f"call `{run.record.optimizers[step.optimizer].name}.zero_grad()`"


def _how_often(run: DescribedRun, group: list[Leak]) -> str:
    """A step that follows dropped ones cannot be judged, so a long run has only a lower bound."""
    steps = {use.step.step for use, _ in group}
    if not run.thinned:
        return run.steps_phrase(steps)
    return f"in {run.count_phrase(len(steps), 'step')}, first in step {min(steps)}"


def _uncleared(run: DescribedRun, group: list[Leak]) -> str:
    params = {use.param for use, _ in group}
    start = next(step.id for step in run.updates if not params.isdisjoint(step.params))
    if any(_clears(event, params) for event in run.record.events if event.id > start):
        return f"not cleared {_how_often(run, group)}"
    return f"never cleared between the run's {counted(run.record.steps, 'step')}"


def _clears(event: Event, params: set[ParamId]) -> bool:
    """Whether it emptied or replaced one of these gradients, as an optimizer may do too."""
    replaces = isinstance(event, Edit) and event.replaced
    left = (event.grads[param] for param in params & event.grads.keys())
    return any(replaces or stats is None or stats.zero for stats in left)


def _clears_others(run: DescribedRun, use: Application) -> list[tuple[SiteId | None, str]]:
    """A `zero_grad` that stands where this optimizer's should, with no step of its own after it."""
    own = use.fresh[-1]
    clear = next((c for c in reversed(run.events(ZeroGrad)) if own and c.id < own.id), None)
    if clear is None or not clear.params or use.param in clear.params:
        return []
    idle = run.next_update(clear.id) is use.step and not _is_used(run, clear)
    return [(clear.site, f"clears only {run.names(clear.params)}")] if idle else []


def _is_used(run: DescribedRun, clear: ZeroGrad) -> bool:
    """Whether those parameters are stepped before they are cleared again."""
    later = (e for e in run.record.events if e.id > clear.id and isinstance(e, Step | ZeroGrad))
    return not isinstance(next((e for e in later if clear.params[0] in e.params), None), ZeroGrad)


def _left_by_step(run: DescribedRun, group: list[Leak]) -> Finding:
    use, stale = group[0]
    own = use.fresh[-1]
    params = sorted({use.param for use, _ in group})
    return Finding(
        message=f"this update of {run.names(params)} includes {_whose(run, use, stale)}",
        help=f"{_clear_call(run, use.step)} before this backward, on every path that reaches it",
        site=use.step.site if own is None else own.site,
        label="adds to a gradient that was already applied",
        related=related(*_clears_others(run, use), (use.step.site, "applies old and new together")),
        params=tuple(params),
        evidence=(f"`.grad` of {run.counted(params)} was {_uncleared(run, group)}",),
        step=use.step.step,
    )


def _leaked(run: DescribedRun, group: list[Leak]) -> Finding:
    use, stale = group[0]
    own = use.fresh[-1]
    assert own is not None and stale is not None
    params = sorted({use.param for use, _ in group})
    clear = use.last_cleared
    other = run.updater(run.ledger.applied_by[stale.id][0])
    return Finding(
        message=f"this update of {run.names(params)} includes {_whose(run, use, stale)}",
        help=f"{_clear_call(run, use.step)} just before the backward of {run.loss(own)}",
        site=own.site if clear is None else clear.site,
        label="adds to another loss's gradient" if clear is None else "clears too early",
        related=related(
            (stale.site, f"meant for {other}, but also reaches {run.names(params)}"),
            (use.step.site, "applies both losses"),
        ),
        params=tuple(params),
        evidence=(f"{run.counted(params)} took both gradients {_how_often(run, group)}",),
        step=use.step.step,
    )


def _judge_is_trained(run: DescribedRun, group: list[_TrainedJudge]) -> Finding:
    first, params = group[0], sorted({judge.use.param for judge in group})
    names, step = run.names(params), first.use.step
    judged = run.names(set(first.other.params).intersection(first.foreign.reached))
    return Finding(
        message=f"this update of {names} includes the gradient of {run.loss(first.foreign)}",
        help=f"freeze {names} while this loss is computed, or pass the parameters of {judged} to"
        " `backward(inputs=...)`",
        site=run.distinguishing_site(first.foreign.site, first.own.site),
        label=f"trains {judged}, but also reaches {names}",
        related=related(
            (first.own.site, f"the loss of {names}"), (step.site, "applies both losses")
        ),
        params=tuple(params),
        evidence=(
            f"{run.counted(params)} took both gradients"
            f" {run.steps_phrase(judge.use.step.step for judge in group)}",
        ),
        step=step.step,
    )


def _between_steps(run: DescribedRun, group: list[BetweenStepPass]) -> Iterator[Finding]:
    extra, own, step = group[0].backward, group[0].own, group[0].step
    params = sorted(set(extra.reached).intersection(step.params))
    sure = is_evaluation(run, extra, own)
    if not (sure or same_kind(extra, own)):
        return
    yield Finding(
        severity="warning" if sure else "note",
        message=f"this update of {run.names(params)} includes gradient from between the steps",
        help="if this is an evaluation, drop its backward and run it under `torch.no_grad()`; if it"
        f" needs gradients, {_clear_call(run, step)} after it",
        site=run.distinguishing_site(extra.site, own.site),
        label="leaves its gradient in `.grad`",
        related=related((step.site, "applies it along with the next batch's")),
        params=tuple(params),
        evidence=(
            f"{run.counted(params)} took it {run.steps_phrase(s.step.step for s in group)}"
            + ("; no step followed its last run" if sure else ""),
        ),
        step=step.step,
    )


def _trained_judges(run: Facts) -> Iterator[_TrainedJudge]:
    """A loss that one model is judged by, and that also trains the judge, such as a critic."""
    verdicts: dict[object, bool] = {}
    found: dict[object, tuple[Backward, Backward, Step] | None] = {}
    for use in run.ledger.applications:
        if len(use.fresh) > 1:
            # The parameters of one model are in the same passes.
            passes = [backward for backward in use.fresh if backward]
            key = use.step.id, *(backward.id for backward in passes)
            if key not in found:
                found[key] = _first_pair(run, passes, use.step, verdicts)
            if pair := found[key]:
                yield _TrainedJudge(use, *pair)


def _first_pair(
    run: Facts, passes: list[Backward], step: Step, verdicts: dict[object, bool]
) -> tuple[Backward, Backward, Step] | None:
    """The judge's own pass, the foreign one, and the step that the foreign one is for."""
    appliers = run.ledger.applied_by
    fed = {b.id: frozenset(s.optimizer for s in appliers[b.id]) for b in passes}
    if len(set(fed.values())) < 2:
        return None
    # Micro-batches of one loss reach the same parameters, and one of them will do.
    for own, foreign in permutations({b.reached: b for b in passes}.values(), 2):
        other = next((s for s in appliers[foreign.id] if s.optimizer not in fed[own.id]), None)
        if other is None:
            continue
        key = (own.site, foreign.site, step.optimizer, other.optimizer)
        if key not in verdicts:
            verdicts[key] = _judges(run, run.with_graph(own), run.with_graph(foreign), step, other)
        if verdicts[key]:
            return own, foreign, other
    return None


def _judges(run: Facts, own: Backward, foreign: Backward, step: Step, other: Step) -> bool:
    """Whether the step's model scores the other's output, unlike a head that two losses share.

    A shared head fits a target in both. A judge either learns from the other's output through a
    cut, or has a loss of its own while the foreign one only pushes its score up or down.
    """
    record = run.record
    ours = set(step.params).intersection(own.reached)
    theirs = set(other.params).intersection(foreign.reached).difference(own.reached)
    graph = graph_of(record, foreign)
    after_theirs = computed_from(record, graph, theirs)
    scoring = {key for key in after_theirs if ours & operand_params(record, key)}
    if not scoring or _may_reverse(run, upstream(record, scoring) & after_theirs):
        return False
    if run.shaping(own) & theirs:
        return True
    fitted = not any(ours & operand_params(record, k) for k in linear_form_of(record, own).pushed)
    return fitted and not scoring.isdisjoint(linear_form_of(record, foreign).pushed)


def _may_reverse(run: Facts, between: set[NodeId]) -> bool:
    """Whether a custom Function is among them: by reversing, it lets one loss serve both sides."""
    return any(ops.kind(run.record.nodes[key]) == ops.CUSTOM for key in between)


RULE = Rule(
    name="stale-gradient",
    summary="a step uses gradient left by an earlier step, or by another optimizer's loss",
    severity="warning",
    cause="""\
`backward` adds to `.grad`, and only `zero_grad` empties it. Without one, each step applies the \
sum of all gradients so far.

With two optimizers the leftover can be someone else's. A generator's loss flows through the \
critic and fills the critic's `.grad`. If that was cleared before the generator's turn and not \
after it, or if both losses run backward before the critic steps, the critic is also trained to be \
fooled. In the same way, a backward pass during validation trains the next step on the validation \
set, unless something clears it.""",
    wrong_fixes=(
        "Clipping, or a lower learning rate. The update gets smaller, and still points the wrong "
        "way.",
        "Calling `zero_grad` between backward and `step`. That discards the new gradient too.",
    ),
    quiet_on="Accumulation over micro-batches, a shared trunk or head that collects several losses "
    "before its own step, a gradient reversal, and an adversarial pass after a part of the model "
    "was perturbed. Extra batches before some steps may be a "
    "replay, and are only a note unless the run ends on them with no step.",
    check=check,
    needs=("order", "gradients", "calls"),
)
