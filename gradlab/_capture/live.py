"""A record of the graph behind live tensors, made inside a watch, after one, or without one."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
from torch import Tensor, nn

from gradlab._analysis.graph import upstream
from gradlab._capture.context import Context, Options
from gradlab._capture.source.namespace import variables
from gradlab._capture.state.graph import AutogradNode, Stamp, live_nodes, raw_saved, shape_of
from gradlab._capture.torch_internals import no_function_modes, storage_of
from gradlab._trace.model import Module, Node, NodeId, Parameter, ParamId
from gradlab._trace.record import Record


def record_graph(
    losses: Mapping[str, Tensor], modules: Mapping[str, nn.Module]
) -> tuple[Record, dict[str, NodeId]]:
    with no_function_modes():
        context = _watch_that_saw(list(losses.values()))
        if context is not None:
            roots = {name: context.graph.node_of(loss) for name, loss in losses.items()}
            context.readings.fetch()
            if context.guard.on:
                context.update_names()
            return _renamed(context, modules), roots
        context = Context(Options(), modules)
        roots = {name: context.graph.node_of(loss) for name, loss in losses.items()}
        context.update_names()
        _infer_detaches(context, list(losses.values()))
        context.readings.fetch()
        context.registry.forget_tensors()
        return context.record, roots


@dataclass(frozen=True)
class LiveLoss:
    """The recorded graph behind one live loss."""

    record: Record
    root: NodeId
    params: list[ParamId | None]  # None for one that the watch never saw
    names: dict[int, str]  # the user's variables, by the id of what they hold
    watched: bool
    nodes: list[NodeId | None]  # of those that were computed, if the loss's value came from them


def record_loss(loss: Tensor, params: Sequence[Tensor], named: Sequence[object]) -> LiveLoss:
    """The graph behind one loss, with the ids that it has for these parameters."""
    with no_function_modes():
        watch = _watch_that_saw([loss])
        context = watch or Context(Options())
        root = context.graph.node_of(loss)
        if watch is None:
            context.registry.own(p for p in params if p.is_leaf and p.requires_grad)
            _infer_detaches(context, [loss])
        if watch is None or context.guard.on:
            context.update_names()
        tracked = [context.registry.find(param) for param in params]
        nodes = [context.graph.id_of(t.grad_fn) if t.grad_fn else None for t in params]
        wanted = {id(value) for value in named}
        found = [v for v in variables(context.sites.user_frames(), 2) if id(v.value) in wanted]
        names = {id(variable.value): variable.path for variable in reversed(found)}
        if watch is None:
            context.registry.forget_tensors()
    ids = [None if known is None else known.id for known in tracked]
    return LiveLoss(context.record, root, ids, names, watch is not None, nodes)


def _watch_that_saw(losses: list[Tensor]) -> Context | None:
    """It knows the lines, the modules and the cuts, which autograd does not keep."""
    for live in live_nodes(loss.grad_fn for loss in losses):
        for stamp in live.metadata.values():
            if isinstance(stamp, Stamp) and isinstance(context := stamp.generation.owner, Context):
                saw_all = all(t.grad_fn and context.graph.id_of(t.grad_fn) for t in losses)
                if context.record.sites and (context.guard.on or saw_all):
                    return context
    return None


def _renamed(context: Context, modules: Mapping[str, nn.Module]) -> Record:
    """A copy, since naming things for one drawing must not rename them in the trace."""
    record = msgspec.structs.replace(
        context.record,
        params=copy.deepcopy(context.record.params),
        modules=copy.deepcopy(context.record.modules),
    )
    keys = {name: context.registry.modules.get(module) for name, module in modules.items()}
    prefixes = {record.modules[key].name: name for name, key in keys.items() if key is not None}
    named: list[Module | Parameter] = [*record.modules.values(), *record.params.values()]
    for info in named:
        matches = [old for old in prefixes if f"{info.name}.".startswith(f"{old}.")]
        if matches:
            old = max(matches, key=len)
            info.name = prefixes[old] + info.name.removeprefix(old)
    return record


def _infer_detaches(context: Context, losses: list[Tensor]) -> None:
    """Find detaches that no watch saw: a saved tensor with no graph, in the memory of one with."""
    graph, nodes = context.graph, context.record.nodes
    saved = [
        (live, tensor)
        for live in live_nodes(loss.grad_fn for loss in losses)
        for _, tensor in raw_saved(live)
    ]
    attached = {storage_of(t): t for t in (*losses, *(t for _, t in saved)) if t.grad_fn}
    for live, tensor in saved:
        source = attached.get(storage_of(tensor))
        consumer = graph.id_of(live)
        if source is None or consumer is None or tensor.requires_grad:
            continue
        origin = graph.node_of(source)
        # A node saves its own output without a graph too.
        if origin not in upstream(context.record, [consumer]) and not _saves_result(live, tensor):
            cut = graph.add(Node("cut", "detach", (origin,), shape=shape_of(tensor)))
            nodes[consumer].inputs += (graph.value([cut], None, tensor),)


def _saves_result(live: AutogradNode, tensor: Tensor) -> bool:
    storage = storage_of(tensor)
    return any(n.startswith("result") and storage_of(t) == storage for n, t in raw_saved(live))
