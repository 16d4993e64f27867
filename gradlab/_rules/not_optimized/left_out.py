"""Parameters that get gradients are in no optimizer: it misses them, or they are made anew.

Tensors that require grad only as inputs are told apart from those, and are no fault.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from gradlab._analysis.facts import grouped
from gradlab._analysis.graph import (
    graph_of,
    operand_params,
    ops,
    params_among,
    size,
    users_in,
    walk,
)
from gradlab._analysis.inputs import left_over
from gradlab._analysis.memo import once
from gradlab._rules import DescribedRun, Finding, related
from gradlab._rules.not_optimized.not_updated import ENOUGH_PASSES
from gradlab._rules.not_optimized.replaced import (
    is_older,
    joins_its_model,
    models_in_use,
    replaced_by,
    trainable_in,
)
from gradlab._support.wording import counted
from gradlab._trace.events import Backward
from gradlab._trace.model import Node, NodeId, Optimizer, OptimizerId, ParamId, SiteId

Role = Literal["weight", "input", "unclear"]

_LAYERS = ops.PRODUCTS | ops.RECURRENCES | ops.NORMALIZATIONS


def left_out(run: DescribedRun, unowned: set[ParamId]) -> Iterator[Finding]:
    """A finding for each line that should have put some of the `unowned` in an optimizer."""
    groups, replacing = defaultdict(list), successors(run, unowned)
    for param in sorted(unowned):
        if (param in replacing or _during_training(run, param)) and _role(run, param) != "input":
            optimizer = _nearest_optimizer(run, param)
            site = _line_to_change(run, param, optimizer)
            key = run.line(site), run.in_eval([param]), _role(run, param)
            groups[key].append((param, site, optimizer))
    for group in groups.values():
        _, site, optimizer = group[0]
        yield _finding(run, [param for param, *_ in group], site, optimizer)


def successors(run: DescribedRun, unowned: set[ParamId]) -> set[ParamId]:
    """Those that replace tensors which an optimizer still steps. A single step shows that."""
    weights = (p for p in sorted(unowned) if run.record.params[p].module is not None)
    found: set[ParamId] = set()
    fed = (run.history.keys() - left_over(run.record)) | run.passes.keys() | run.written
    for key, params in grouped(weights, lambda p: _next_optimizer(run, p)).items():
        replaced = [] if key is None else replaced_by(run, run.record.optimizers[key], params)
        if replaced and fed.isdisjoint(replaced):
            found.update(params)
    return found


def _next_optimizer(run: DescribedRun, param: ParamId) -> OptimizerId | None:
    step = run.next_update(run.passes[param][0].id)
    return None if step is None else step.optimizer


def _during_training(run: DescribedRun, param: ParamId) -> bool:
    """Whether it gets gradients among the steps: before or after them, it is an experiment."""
    passes = run.passes[param]
    step = run.next_update(passes[0].id)
    applied = any(run.ledger.applied_by[backward.id] for backward in passes)
    return not run.updates or applied or (step is not None and step.id < passes[-1].id)


def _nearest_optimizer(run: DescribedRun, param: ParamId) -> Optimizer | None:
    """The optimizer that steps right after the parameter gets its gradient."""
    step = run.next_update(run.passes[param][0].id)
    key = next(iter(run.record.optimizers), None) if step is None else step.optimizer
    return None if key is None else _twins(run).get(key, run.record.optimizers[key])


@once
def _twins(run: DescribedRun) -> dict[OptimizerId, Optimizer]:
    """Of two that apply the same gradients, the newer. It was meant for other parameters."""
    known, twins = run.record.optimizers, {}
    pairs = {
        (use.repeated.applied_by.optimizer, use.step.optimizer)
        for use in run.ledger.applications
        if use.repeated and use.repeated.applied_by and not use.fresh
    }
    for first, second in pairs:
        if first is None or second is None or first == second:
            continue
        if set(known[first].params) == set(known[second].params):
            twins[first] = max(known[first], known[second], key=lambda info: info.created_at)
    return twins


def _unregistered(run: DescribedRun, param: ParamId, optimizer: Optimizer | None) -> bool:
    """Whether the optimizer's model holds it, and that model's `parameters()` still misses it."""
    record = run.record
    info = record.params[param]
    if info.plain:
        return info.module is not None
    models = models_in_use(run, optimizer, run.passes[param][0])
    others = models.difference(record.lineage(info.module))
    return any(info.name.startswith(f"{record.modules[model].name}.") for model in others)


def _line_to_change(
    run: DescribedRun, param: ParamId, optimizer: Optimizer | None
) -> SiteId | None:
    if _unregistered(run, param, optimizer):
        container = run.record.params[param].container
        return _built_outside_its_module(run, param) if container is None else container
    if optimizer is None or optimizer.created is None:
        return run.record.params[param].created
    return optimizer.created


def _built_outside_its_module(run: DescribedRun, param: ParamId) -> SiteId | None:
    """The call that builds the whole of its module, past the user's constructors that make it."""
    record, info = run.record, run.record.params[param]
    modules = () if info.plain else record.lineage(info.module)
    constructors = sum(record.modules[module].written_by == "user" for module in modules)
    for site in record.stack(info.created):
        if not constructors:
            return site
        constructors -= record.sites[site].function == "__init__"
    return info.created


def _finding(
    run: DescribedRun, params: list[ParamId], site: SiteId | None, optimizer: Optimizer | None
) -> Finding:
    record = run.record
    first = record.params[params[0]]
    names, backward = run.names(params), run.passes[params[0]][0]
    evidence = [
        f"{run.loss(backward)} reached {run.counted(params)} in"
        f" {run.count_phrase(len(run.passes[params[0]]), 'backward pass')}, and it never changed"
    ]
    replaced = replaced_by(run, optimizer, params) if optimizer else []
    awaits_refresh = shapes_an_input = False
    made = run.distinguishing_site(first.created, site)
    is_outdated = optimizer and (replaced or joins_its_model(run, optimizer, params[0]))
    if optimizer is not None and is_outdated and is_older(optimizer, first):
        label = f"built before the {names} that is in use"
        advice = f"build `{optimizer.name}` again, after the model has its final parameters"
        if replaced:
            made = run.distinguishing_site(first.created, record.params[replaced[0]].created)
            is_named = any(record.params[param].module is not None for param in replaced)
            earlier = run.names(replaced) if is_named else counted(len(replaced), "parameter")
            evidence.append(f"`{optimizer.name}` still holds the earlier {earlier}")
        if optimizer.created is None:  # before the watch
            label = f"is newer than `{optimizer.name}`"
    elif optimizer is not None and replaced:
        is_whole = replaced == trainable_in(run, optimizer)
        other = "another model" if is_whole else "other tensors in its place"
        label = f"reaches {names}, while `{optimizer.name}` holds {other}"
        if optimizer.created is not None:
            label = f"holds {run.names(replaced)} instead"
        advice = f"build `{optimizer.name}` again, from the model that is in use"
        evidence.append(
            f"`{optimizer.name}` holds only parameters that get no gradient"
            if is_whole
            else f"`{optimizer.name}` holds {counted(len(replaced), 'parameter')} outside that"
            " model, which no loss reaches"
        )
    elif _unregistered(run, params[0], optimizer):
        label = "not registered, so `parameters()` misses it"
        advice = (
            "wrap the tensor in `nn.Parameter`"
            if first.plain
            else "keep it in an `nn.ModuleList`, `nn.ModuleDict` or `nn.ParameterList`"
        )
    else:
        label = f"leaves out {names}" if optimizer else "never updated"
        advice = "add it to an optimizer; if it should stay as it is, call `requires_grad_(False)`"
        awaits_refresh = _may_be_a_target_network(run, params)
        shapes_an_input = first.module is not None and _steps_only_inputs(run)
    if shapes_an_input:
        evidence.append(
            f"only {run.names(run.stepped)} is optimized, and a layer takes it as input"
        )
        advice = (
            f"freeze {names} with `requires_grad_(False)`, which saves computing its gradients;"
            " if it should learn too, add it to an optimizer"
        )
    if awaits_refresh:
        evidence.append(
            "it began equal to trained weights, as a target network does, and the run was stopped"
            " before anything refreshed it"
        )
        advice = "if it is a target, run it under `torch.no_grad()`; if not, add it to an optimizer"
    if site is None and not replaced:  # the optimizer and the model are older than the watch
        label = f"gives {names} a gradient"
    may_be_frozen = shapes_an_input or (run.in_eval(params) and not replaced)
    may_be_data = _role(run, params[0]) == "unclear"
    return Finding(
        severity="note" if awaits_refresh or may_be_frozen or may_be_data else "warning",
        message=f"gradients reach {names}, which no optimizer holds",
        help=advice,
        site=backward.site if site is None else site,
        label=label,
        related=related((made if made != site else None, "made here")),
        params=(*params, *_all_replaced(run, params)),
        evidence=tuple(evidence),
        step=backward.step,
    )


def _all_replaced(run: DescribedRun, params: list[ParamId]) -> Iterator[ParamId]:
    """A line that runs again, for each client or fold, builds another optimizer each time."""
    for own in grouped(params, lambda param: _next_optimizer(run, param)).values():
        if (optimizer := _nearest_optimizer(run, own[0])) is not None:
            yield from replaced_by(run, optimizer, own)


def _may_be_a_target_network(run: DescribedRun, params: list[ParamId]) -> bool:
    """Whether they began as a copy of trained weights, and a refresh may have been yet to come."""
    return run.record.stopped_early and all(run.record.params[param].copied for param in params)


def made_anew(run: DescribedRun, candidates: set[ParamId]) -> Iterator[Finding]:
    """A finding for each line that keeps building `candidates`, each for a single pass."""
    record = run.record
    rewrapped = {
        node.param for node in record.nodes.values() if node.kind == "leaf" and node.inputs
    }
    made = (p for p in sorted(candidates - rewrapped) if _serves_one_training_pass(run, p))
    for params in grouped(made, lambda param: run.line(record.params[param].created)).values():
        steps = {run.passes[param][0].step for param in params}
        if len(steps) >= ENOUGH_PASSES:
            yield Finding(
                severity="warning" if _is_model_part(run, params[0]) else "note",
                message="new parameters are made in every forward pass, and never updated",
                help="build the layer once, in `__init__`, before the optimizer",
                site=record.params[params[0]].created,
                label="starts afresh at each call",
                params=tuple(p for p in params if run.passes[p][0].step == min(steps)),
                evidence=(f"a new set got gradients in each of {len(steps)} traced steps",),
                step=min(steps),
            )


def _serves_one_training_pass(run: DescribedRun, param: ParamId) -> bool:
    """Whether its only pass was applied by a step, and it was made since that call last ran."""
    info, (backward, *later) = run.record.params[param], run.passes[param]
    if later or info.plain or info.created is None or not run.ledger.applied_by[backward.id]:
        return False
    return _previous_calls(run).get(backward.id, 0) <= info.created_at


@once
def _previous_calls(run: DescribedRun) -> dict[int, int]:
    """For each pass, when the same call last ran."""
    latest: dict[SiteId | None, int] = {}
    previous = {}
    for backward in run.backwards:
        previous[backward.id], latest[backward.site] = latest.get(backward.site, 0), backward.id
    return previous


def _is_model_part(run: DescribedRun, param: ParamId) -> bool:
    """Whether it is no input, no rewrapped frozen weight, nor in a network drawn at random."""
    record, backward = run.record, run.passes[param][0]
    info, trained = record.params[param], run.stepped.intersection(backward.reached)
    operations = (n for n in graph_of(record, backward) if record.nodes[n].kind == "op")
    in_layer = info.module is not None or any(node <= info.created_at for node in operations)
    trains_a_model = any(record.params[other].module is not None for other in trained)
    return in_layer and trains_a_model and not info.from_frozen


def differentiated_inputs(run: DescribedRun) -> set[ParamId]:
    """What derivatives are taken with respect to, as it is or after a cast or a rescaling."""
    record = run.record
    targets = {node for backward in run.backwards for node in backward.targets}
    found = params_among(record, targets)
    for sources in {run.sources.reached(target) for target in targets}:
        if all(record.params[param].plain and param not in run.stepped for param in sources):
            found.update(sources)
    return found


@once
def _role(run: DescribedRun, param: ParamId) -> Role:
    """What a tensor that gets gradients is for. That of a plain one is told by how it is used."""
    info = run.record.params[param]
    return _role_in_use(run, param) if info.plain and info.module is None else "weight"


@once
def _steps_only_inputs(run: DescribedRun) -> bool:
    """Whether all that is optimized is fed to a network, as an image is in style transfer."""
    return bool(run.stepped) and all(
        run.record.params[p].module is None and p in run.passes and _role_in_use(run, p) == "input"
        for p in run.stepped
    )


def _role_in_use(run: DescribedRun, param: ParamId) -> Role:
    record, nodes, info = run.record, run.record.nodes, run.record.params[param]
    backward = run.with_graph(run.passes[param][0])
    users, others = users_in(record, backward), run.stepped - {param}

    def is_trained(key: NodeId) -> bool:
        return not others.isdisjoint(run.sources.reached(key))

    def as_data(key: NodeId) -> list[NodeId]:
        """The users that treat it as a batch is treated before the first layer."""
        untrained = (user for user in users.get(key, ()) if not is_trained(user))
        return [user for user in untrained if not _serves_every_sample(nodes[key], nodes[user])]

    forms = walk(_leaves(run, backward).get(param, ()), through=as_data)
    uses = [(key, user) for key in forms for user in users.get(key, ())]
    if any(_is_layer(run, user) for _, user in uses):
        return "input"
    shared_in = [user for key, user in uses if _serves_every_sample(nodes[key], nodes[user])]
    axes = sum(length != 1 for length in info.shape)
    is_coefficient = axes == 0 or (axes == 1 and bool(shared_in))
    is_matrix = any(ops.kind(nodes[u]) in ops.PRODUCTS and is_trained(u) for u in shared_in)
    is_the_model = _steps_plain_tensors(run) or _steps_apply_nothing(run)
    return "weight" if is_coefficient or is_matrix or is_the_model else "unclear"


@once
def _leaves(run: DescribedRun, backward: Backward) -> dict[ParamId | None, list[NodeId]]:
    return grouped(graph_of(run.record, backward), lambda key: run.record.nodes[key].param)


def _is_layer(run: DescribedRun, key: NodeId) -> bool:
    """Whether the node applies a module's weights to its other operand."""
    if ops.kind(run.record.nodes[key]) not in _LAYERS:
        return False
    return any(run.record.params[p].module is not None for p in operand_params(run.record, key))


def _serves_every_sample(operand: Node, user: Node) -> bool:
    """Whether the result has a first axis that the operand lacks. Data has that axis itself."""
    own, result = operand.shape or (), user.shape or ()
    if ops.kind(user) in ops.JOINS | ops.PICKS | ops.INSERTS:
        return False
    grows = size(user) > size(operand) or ops.kind(user) in ops.PRODUCTS
    return grows and (len(result) > len(own) or result[:1] != own[:1])


@once
def _steps_plain_tensors(run: DescribedRun) -> bool:
    """Whether the model itself is made of plain tensors."""
    return bool(run.stepped) and all(run.record.params[param].plain for param in run.stepped)


@once
def _steps_apply_nothing(run: DescribedRun) -> bool:
    """Whether the optimizers hold only what gets no gradient, as after `stack_module_state`."""
    return bool(run.stepped) and run.stepped.isdisjoint(run.passes)
