from collections import defaultdict
from collections.abc import Iterable, Iterator

from gradlab._analysis.facts import FrozenTurn, grouped
from gradlab._analysis.memo import once
from gradlab._analysis.routes import distinct_passes
from gradlab._analysis.terms import terms
from gradlab._rules import ENOUGH_STEPS, DescribedRun, Finding, NotChecked, Rule, related
from gradlab._rules.shared.missing_gradients import crashes_on_none
from gradlab._support.wording import counted
from gradlab._trace.events import Gap, Step
from gradlab._trace.model import ModuleId, NodeId, ParamId, SiteId

_ENOUGH_TURNS = 3


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    yield from crashes_on_none(run)
    if not run.updates:
        yield NotChecked(RULE.name, "no optimizer stepped")
    elif run.record.stopped_early and run.record.steps < 2:
        yield NotChecked(RULE.name, "the run ended before its second step")
    if _nothing_is_trainable(run):
        yield _all_frozen(run)
        return
    idle = {param for param in run.starved if _awaits_its_turn(run, param)}
    if idle:
        reason = f"{run.names(idle)} never ran, but its siblings take turns and so may it"
        yield NotChecked(RULE.name, reason)
    for params in _branches(run, sorted(run.starved - idle)):
        yield _finding(run, params)
    yield from _left_frozen(run)
    yield from _frozen_terms(run)
    if idle_steps := next(_steps_after_the_last_backward(run), None):
        yield _backward_stops(run, idle_steps)


def without_backward(run: DescribedRun) -> Iterator[Finding]:
    """The finding for a run that steps again and again, and never computes a gradient."""
    if len(run.updates) > 2 and not run.history and not any(step.moved for step in run.updates):
        step = run.updates[0]
        yield Finding(
            rule=RULE.name,
            message=f"{run.updater(step)} steps, but no backward pass ever runs",
            help="call `loss.backward()`, with its parentheses, before the step",
            site=step.site,
            label="has no gradient to apply",
            params=step.params,
            evidence=(f"every `.grad` is None in all {counted(run.record.steps, 'step')}",),
        )


def _nothing_is_trainable(run: DescribedRun) -> bool:
    """Whether backward passes and steps run, while no weight requires grad or changes."""
    params = run.record.params
    enough = _ENOUGH_TURNS if run.record.stopped_early else 1
    return (
        len(run.updates) >= enough
        and any(backward.accumulates and not backward.error for backward in run.backwards)
        and not (run.ledger.fed or run.written or any(step.moved for step in run.updates))
        and not any(params[param].trainable for param in run.stepped)
        and {info.trainable for info in params.values() if not info.plain} == {False}
    )


def _all_frozen(run: DescribedRun) -> Finding:
    record, step = run.record, run.updates[0]
    backward = next(b for b in run.backwards if b.accumulates and not b.error)
    weights = {param for param, info in record.params.items() if not info.plain}
    in_use = run.frozen_in(backward) or weights
    site, last = run.last_freeze(run.stepped & weights or in_use)
    inputs = (record.params[param].created for param in backward.reached)
    evidence = [f"no weight required grad or changed in {counted(record.steps, 'step')}"]
    if last:
        evidence.append(f"the last to be frozen: {run.counted(last)}")
    return Finding(
        message=f"every parameter is frozen, so {run.loss(backward)} trains nothing",
        help="leave those that should learn trainable, or call `requires_grad_(True)` on them"
        " before the optimizer is built",
        site=backward.site if site is None else site,
        label="reaches no parameter" if site is None else "freezes the last trainable parameters",
        related=related(
            (next(inputs, None), "this requires grad, so backward does not raise"),
            (step.site, f"{run.updater(step)} has nothing to apply"),
        ),
        params=tuple(sorted(in_use | run.stepped)),
        evidence=tuple(evidence),
    )


def _awaits_its_turn(run: DescribedRun, param: ParamId) -> bool:
    """Whether it sits in a list of branches, like experts, of which each pass uses only some."""
    modules = run.record.lineage(run.record.params[param].module, built=True)
    return any(run.record.modules[m].collection and _takes_turns(run, m) for m in modules)


@once
def _takes_turns(run: DescribedRun, module: ModuleId) -> bool:
    patterns = defaultdict(set)
    for param in run.held_by[module]:
        for backward in run.passes.get(param, ()):
            patterns[backward.id].add(param)
    return len(set(map(frozenset, patterns.values()))) > 1


def _is_a_librarys_spare(run: DescribedRun, param: ParamId) -> bool:
    """Whether a library's model came with it, and other parts that it came with do train."""
    record = run.record
    for module in reversed(record.lineage(record.params[param].module, built=True)):
        written_by = record.modules[module].written_by
        if written_by is not None and _calls_that_built_trained(run, module):
            call = _building_call(run, param)
            is_original = call == _call_that_built(run, module)
            trains = call in _calls_that_built_trained(run, module)
            return written_by == "library" and is_original and trains
    return False


@once
def _calls_that_built_trained(run: DescribedRun, module: ModuleId) -> set[SiteId | None]:
    return {_building_call(run, param) for param in run.held_by[module] if param in run.passes}


@once
def _call_that_built(run: DescribedRun, module: ModuleId) -> SiteId | None:
    """That of its oldest parameter. A head or an adapter that the user adds has another."""
    held = run.all_contents[module] | run.held_by[module]
    return _building_call(run, min(held, key=lambda param: run.record.params[param].created_at))


def _building_call(run: DescribedRun, param: ParamId) -> SiteId | None:
    """The innermost call of the user's under which it was made."""
    stack = run.record.stack(run.record.params[param].created)
    return next((site for site in stack if not run.record.sites[site].library), None)


def _branches(run: DescribedRun, starved: list[ParamId]) -> Iterable[list[ParamId]]:
    """Those that one line builds go together, and so do those whose results end in one place."""
    by_line = grouped(starved, lambda p: (run.line(run.own_line(p)), _is_a_librarys_spare(run, p)))
    branches: dict[object, list[ParamId]] = defaultdict(list)
    for (line, is_spare), params in by_line.items():
        end = _dead_ends(run).get(params[0])
        branches[line if end is None else end, is_spare] += params
    return branches.values()


@once
def _dead_ends(run: DescribedRun) -> dict[ParamId | None, NodeId]:
    """For each parameter that ran, the last operation that its first use led to."""
    nodes, ends, found = run.record.nodes, dict[NodeId, NodeId](), {}
    for key in (key for key in reversed(nodes) if nodes[key].kind == "op"):
        for source in nodes[key].inputs:
            found[nodes[source].param] = end = ends.get(key, key)
            ends[source] = max(end, ends.get(source, end))
    return found


def _finding(run: DescribedRun, params: list[ParamId]) -> Finding:
    record, is_spare = run.record, _is_a_librarys_spare(run, params[0])
    use = run.first_use(params)
    step = run.updates_of[params[0]][0]
    site = run.own_line(params[0])
    advice = "add its output to the loss" if use else "use it in the forward pass"
    advice += "; if it is not needed, remove it, or freeze it with `requires_grad_(False)`"
    if is_spare:
        advice = (
            "it is part of a library's model, and does no harm if you do not need it;"
            " `requires_grad_(False)` on it says so"
        )
    label, places = "never gets a gradient", []
    end = record.nodes[_dead_ends(run)[params[0]]] if params[0] in _dead_ends(run) else None
    if end is not None and end.shape == () and end.site is not None and not is_spare:
        places.append((site, label))
        site, label = end.site, "this number depends on it, and is never backpropagated"
    return Finding(
        severity="note" if is_spare else "warning",
        message=f"no {'backward pass reaches' if use else 'loss depends on'} {run.names(params)}",
        help=advice,
        site=step.site if site is None else site,
        label=label,
        related=related(
            *places,
            (use.site if use else None, "runs here, but no backward pass sees the result"),
            (step.site, f"{run.updater(step)} has nothing to apply to it"),
        ),
        params=tuple(params),
        evidence=(
            f"`.grad` of {run.counted(params)} is {run.without_gradient(params)}"
            f" in all {counted(record.steps, 'step')}",
        ),
    )


def _left_frozen(run: DescribedRun) -> Iterator[Finding]:
    last_fed = {step.optimizer: step.id for step in run.updates if step.id in run.ledger.fed}
    lasting: dict[object, list[FrozenTurn]] = defaultdict(list)
    thawed = set()  # frozen before and trained again, so it is frozen on purpose
    for turn in run.frozen_turns:
        if turn.step.id > last_fed.get(turn.step.optimizer, 0):
            lasting[turn.step.optimizer].append(turn)
        else:
            thawed.add(turn.step.optimizer)
    for key, turns in lasting.items():
        first, steps = turns[0], {turn.step.id for turn in turns}
        if len(steps) < _ENOUGH_TURNS or key in thawed:
            continue
        may_be_warming_up = run.record.stopped_early and key not in last_fed
        names, loss = run.names(first.params), run.loss(first.backward)
        yield Finding(
            severity="note" if may_be_warming_up else "warning",
            message=f"{names} is still frozen for its own loss, so {loss} trains nothing",
            help=f"call `requires_grad_(True)` on {names} before it computes this loss; if it"
            " should stay frozen, skip this loss and its step",
            site=first.backward.site,
            label=f"passes through {names}, and leaves it no gradient",
            related=related(
                (run.last_freeze(first.params)[0], "frozen here"),
                (first.step.site, f"{run.updater(first.step)} has nothing to apply"),
            ),
            params=tuple(sorted(first.params)),
            evidence=(
                f"{run.counted(first.params)} has had no gradient from step {first.step.step} on",
            ),
            step=first.step.step,
        )


def _frozen_terms(run: DescribedRun) -> Iterator[Finding]:
    """Terms that come from frozen weights alone, some of which the loss's optimizer holds."""
    if not any(node.kind == "value" and node.frozen for node in run.record.nodes.values()):
        return
    sightings = defaultdict(list)
    for backward in distinct_passes(run.record, each=_ENOUGH_TURNS):
        for term in terms(run.record, backward):
            node = run.record.nodes[term.node]
            if node.kind == "value" and node.frozen and not node.inputs and term.weight:
                sightings[term.name, node.site].append((backward, node))
    for (name, site), seen in sightings.items():
        backward, node = seen[0]
        held = {param for step in run.ledger.applied_by[backward.id] for param in step.params}
        params = held.intersection(node.frozen)
        thawed = any(b.id > backward.id for p in params for b in run.passes.get(p, ())[-1:])
        if params and not thawed and len({b.step for b, _ in seen}) >= _ENOUGH_TURNS:
            names, freezer = run.names(params), run.last_freeze(params)[0]
            yield Finding(
                severity="note",  # a backbone may be frozen for now, or for good
                message=f"`{name}` changes {run.loss(backward)} but trains nothing: all that it"
                " depends on is frozen",
                help=f"if it should train {names}, call `requires_grad_(True)` on that first",
                site=site if freezer is None else freezer,
                label="has no graph" if freezer is None else f"freezes {names}",
                related=related((None if freezer is None else site, f"`{name}` has no graph")),
                params=tuple(sorted(params)),
                evidence=(f"this loss's optimizer holds {run.counted(params)}",),
                step=backward.step,
            )


def _steps_after_the_last_backward(run: DescribedRun) -> Iterator[list[Step]]:
    """The steps of each optimizer after the last backward pass, having missed none before."""
    record, last = run.record, run.backwards[-1]
    if any(gap.backwards for gap in run.events(Gap) if gap.id > last.id):
        return
    for key in record.optimizers:
        steps = run.updates_by.get(key, [])
        fed = [index for index, step in enumerate(steps) if step.id in run.ledger.fed]
        # A loop that skipped a backward pass before, and came back, skips them on purpose.
        if not fed or fed[-1] - fed[0] >= len(fed):
            continue
        idle = [step for step in steps[fed[-1] + 1 :] if step.id > last.id]
        if len(idle) >= ENOUGH_STEPS and _still_trains(run, idle[0]):
            yield idle


def _still_trains(run: DescribedRun, since: Step) -> bool:
    """Whether forward passes go on building graphs in training mode, unlike an evaluation."""
    return bool(run.used_since(since.id) & set(since.params)) and not run.in_eval(since.params)


def _backward_stops(run: DescribedRun, idle: list[Step]) -> Finding:
    first, last = idle[0], run.backwards[-1]
    return Finding(
        severity="note",  # a loop may skip the backward pass of a loss that has converged
        message=f"{run.updater(first)} goes on stepping, but no backward pass runs any more",
        help="check the condition around this call: every step needs a backward pass before it",
        site=last.site,
        label=f"last runs in step {last.step}",
        related=related((first.site, "has no gradient to apply")),
        params=first.params,
        evidence=(
            f"the forward pass still ran in the {counted(run.record.steps - first.step, 'step')}"
            " after that",
        ),
        step=first.step,
    )


RULE = Rule(
    name="no-gradient",
    summary="an optimizer's parameter takes no part in any loss",
    severity="warning",
    cause="""\
An optimizer skips every parameter whose `.grad` is None, without a word. A layer that `forward` \
never calls, or whose output never joins a loss, keeps its random weights for the whole run, and \
is saved with the trained ones.

Learning can also stop part of the way: a critic that is frozen for the generator's turn and never \
unfrozen, or a `backward` under a condition that stops being true while `step` goes on. Or it \
never starts: with every weight frozen, an input that requires grad hides the usual error.""",
    wrong_fixes=(
        "Adding `0 * layer.weight.sum()` to the loss. The layer gets a gradient of zero, and "
        "still learns nothing.",
    ),
    quiet_on="Frozen parameters, unless all are, or a loss is computed for them alone; ones that "
    "your code sets itself; branches that are used on some steps; and loops that skip backward "
    "now and again. One that stops for good is a note, and so is a term that comes only from "
    "frozen weights, if its optimizer holds some. A branch that first runs after the watched steps "
    "looks unused. An unused layer that came with a library's model is a note, unless your own "
    "subclass has the `forward`.",
    check=check,
    needs=("order", "gradients", "weight_changes", "calls"),
    partly_needs=("frozen",),
    consequence_of=("graph-cut", "not-optimized", "ddp-unused-parameter"),
)
