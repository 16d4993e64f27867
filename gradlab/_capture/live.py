"""A record of the graph behind live tensors, made inside a watch, after one, or without one."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import torch
from torch import Tensor, nn

from gradlab._analysis.graph import upstream
from gradlab._capture.graph import AutogradNode, Stamp, live_nodes, raw_saved, shape_of, storage_of
from gradlab._capture.namespace import variables
from gradlab._capture.probe import Probe
from gradlab._trace.model import Module, Node, NodeId, Parameter, ParamId
from gradlab._trace.record import Record


def record_graph(
    losses: Mapping[str, Tensor], modules: Mapping[str, nn.Module]
) -> tuple[Record, dict[str, NodeId]]:
    with torch._C.DisableTorchFunction():
        probe = _watch_that_saw(list(losses.values()))
        if probe is not None:
            roots = {name: probe.graph.node_of(loss) for name, loss in losses.items()}
            if probe.patches.enabled:
                probe.update_names()
            return _renamed(probe, modules), roots
        probe = Probe(modules)
        roots = {name: probe.graph.node_of(loss) for name, loss in losses.items()}
        probe.registry.needs_names = True
        probe.update_names()
        _infer_detaches(probe, list(losses.values()))
        probe.registry.forget_tensors()
        return probe.record, roots


@dataclass(frozen=True)
class LiveLoss:
    record: Record
    root: NodeId
    params: list[ParamId | None]  # None for one that the watch never saw
    names: dict[int, str]  # the user's variables, by the id of what they hold
    watched: bool


def record_loss(loss: Tensor, params: Sequence[Tensor], named: Sequence[object]) -> LiveLoss:
    """The graph behind one loss, with the ids that it has for these parameters."""
    with torch._C.DisableTorchFunction():
        watch = _watch_that_saw([loss])
        probe = watch or Probe({})
        root = probe.graph.node_of(loss)
        if watch is None:
            probe.registry.own(params)
            _infer_detaches(probe, [loss])
        if watch is None or probe.patches.enabled:
            probe.update_names()
        tracked = [probe.registry.find(param) for param in params]
        wanted = {id(value) for value in named}
        found = [v for v in variables(probe.sites.user_frames(), 2) if id(v.value) in wanted]
        names = {id(variable.value): variable.path for variable in reversed(found)}
        if watch is None:
            probe.registry.forget_tensors()
    ids = [None if known is None else known.id for known in tracked]
    return LiveLoss(probe.record, root, ids, names, watch is not None)


def _watch_that_saw(losses: list[Tensor]) -> Probe | None:
    """It knows the lines, the modules and the cuts, which autograd does not keep."""
    for live in live_nodes(loss.grad_fn for loss in losses):
        for stamp in live.metadata.values():
            if isinstance(stamp, Stamp) and isinstance(probe := stamp.generation.owner, Probe):
                saw_all = all(t.grad_fn and probe.graph.id_of(t.grad_fn) for t in losses)
                if probe.record.sites and (probe.patches.enabled or saw_all):
                    return probe
    return None


def _renamed(probe: Probe, modules: Mapping[str, nn.Module]) -> Record:
    """A copy, since naming things for one drawing must not rename them in the trace."""
    record = msgspec.structs.replace(
        probe.record,
        params=copy.deepcopy(probe.record.params),
        modules=copy.deepcopy(probe.record.modules),
    )
    keys = {name: probe.registry.modules.get(module) for name, module in modules.items()}
    prefixes = {record.modules[key].name: name for name, key in keys.items() if key is not None}
    named: list[Module | Parameter] = [*record.modules.values(), *record.params.values()]
    for info in named:
        matches = [old for old in prefixes if f"{info.name}.".startswith(f"{old}.")]
        if matches:
            old = max(matches, key=len)
            info.name = prefixes[old] + info.name.removeprefix(old)
    return record


def _infer_detaches(probe: Probe, losses: list[Tensor]) -> None:
    """Find detaches that no watch saw: a saved tensor with no graph, in the memory of one with."""
    graph, nodes = probe.graph, probe.record.nodes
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
        if origin not in upstream(probe.record, [consumer]) and not _saves_result(live, tensor):
            cut = graph.add(Node("cut", "detach", (origin,), shape=shape_of(tensor)))
            nodes[consumer].inputs += (graph.value([cut], None, tensor),)


def _saves_result(live: AutogradNode, tensor: Tensor) -> bool:
    storage = storage_of(tensor)
    return any(n.startswith("result") and storage_of(t) == storage for n, t in raw_saved(live))
