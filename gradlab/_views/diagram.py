"""What a graph picture shows, as plain data: its vertices, their groups and who reaches them."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Literal

from gradlab._analysis.coverage import how_to_trace, traced_steps
from gradlab._analysis.graph import is_reshape, tensor_name
from gradlab._analysis.graph.param_set import members
from gradlab._analysis.routes import run_names
from gradlab._analysis.terms import keyed_terms
from gradlab._support.wording import listing
from gradlab._trace.events import Backward
from gradlab._trace.model import ModuleId, NodeId, TermKey
from gradlab._trace.record import Record

_Path = tuple[ModuleId, ...]  # a module and those around it, outermost first
_CUTS = {
    "detach": ".detach()",
    "data": ".data",
    "item": "made a Python number",
    "numpy": "made a NumPy array",
    "no_grad": "computed under no_grad",
    "checkpoint": "reentrant checkpoint",
    "constructor": "copied into a new tensor",
    "integer": "integer result",
    "sample": "sampled",
    "draw": "sampled",
    "gather": "gathered without its graph",
    "deepcopy": "copied",
    "opaque": "graph lost",
}


@dataclass(frozen=True)
class Group:
    """A module, drawn as a box around its vertices."""

    name: str
    type: str
    parent: int | None  # an index into Diagram.groups


@dataclass(frozen=True)
class Vertex:
    """One node as it is drawn."""

    node: NodeId
    kind: Literal["op", "leaf", "cut", "value"]
    title: str
    details: tuple[str, ...]
    inputs: tuple[int, ...]  # indices into Diagram.vertices
    group: int | None  # an index into Diagram.groups
    reached_by: tuple[int, ...]  # indices into Diagram.losses
    is_loss: bool


@dataclass(frozen=True)
class Diagram:
    """Inputs come before their consumers, and parent groups before their children."""

    losses: tuple[str, ...]
    groups: tuple[Group, ...]
    vertices: tuple[Vertex, ...]


def build(record: Record, losses: dict[str, list[NodeId]], since: int = -1) -> Diagram:
    """Everything that the losses came from. Behind a cut, nodes older than `since` are left out."""
    inputs = _inputs_first(record, [root for roots in losses.values() for root in roots], since)
    position = {node: index for index, node in enumerate(inputs)}
    reach = _reach(record, losses, inputs)
    named = defaultdict(list)
    for name, roots in losses.items():
        for root in dict.fromkeys(roots):
            named[root].append(name)
    homes = _modules_of(record, inputs)
    groups: dict[ModuleId | None, int] = {}
    for node in inputs:
        for module in record.lineage(homes[node]):
            groups.setdefault(module, len(groups))

    vertices = []
    for node, sources in inputs.items():
        names = named.get(node, [])
        title, *details = _caption(record, node, names, bool(sources))
        vertices.append(
            Vertex(
                node=node,
                kind=record.nodes[node].kind,
                title=title,
                details=tuple(details),
                inputs=tuple(position[source] for source in sources),
                group=groups.get(homes[node]),
                reached_by=reach[node],
                is_loss=bool(names),
            )
        )
    modules = [record.modules[module] for module in groups if module is not None]
    return Diagram(
        losses=tuple(losses),
        groups=tuple(Group(m.name, m.type, groups.get(m.parent)) for m in modules),
        vertices=tuple(vertices),
    )


def _reach(
    record: Record, losses: dict[str, list[NodeId]], inputs: dict[NodeId, list[NodeId]]
) -> dict[NodeId, tuple[int, ...]]:
    """The losses whose gradient arrives at each node, in one sweep for all of them."""
    masks = dict.fromkeys(inputs, 0)
    for index, roots in enumerate(losses.values()):
        for root in roots:
            masks[root] |= 1 << index
    for node, sources in reversed(inputs.items()):
        if record.nodes[node].kind == "op":
            for source in sources:
                masks[source] |= masks[node]
        elif record.nodes[node].kind != "leaf":
            masks[node] = 0
    listed = {mask: tuple(sorted(members(mask))) for mask in set(masks.values())}
    return {node: listed[mask] for node, mask in masks.items()}


def build_step(record: Record, step: int, names: Mapping[TermKey, str] | None = None) -> Diagram:
    """The diagram of the loss terms that one step differentiated. `names` is `run_names`."""
    passes = [e for e in record.events if isinstance(e, Backward) and e.step == step]
    sampled_out = passes or (0 <= step < record.steps and traced_steps(record) is not None)
    if sampled_out and not any(event.roots for event in passes):
        raise LookupError(
            f"step {step} was not traced in full, so it has no graph; {how_to_trace(step)}"
        )
    if not passes:
        raise LookupError(
            f"step {step} has no backward pass: the trace holds {record.steps} finished step(s)"
        )
    passes = [event for event in passes if event.accumulates] or passes
    found = {t.node: key for event in passes for key, t in keyed_terms(record, event).items()}
    if not found:
        raise LookupError(f"the trace holds no graph for step {step}")
    # A detached hidden state would otherwise pull in every earlier step.
    earlier = [e.id for e in record.events if isinstance(e, Backward) and e.step < step]
    return build(record, _labelled(record, found, names), since=max(earlier, default=-1))


def _labelled(
    record: Record, keys: dict[NodeId, TermKey], apart: Mapping[TermKey, str] | None
) -> dict[str, list[NodeId]]:
    """Terms are called as in the routes, where the repeats of one count as one."""
    names = {node: key[0] for node, key in keys.items()}
    if apart is None and len({n for n in names.values() if n.isidentifier()}) < len(names):
        apart = run_names(record)
    if apart:
        names = {node: apart.get(key, names[node]) for node, key in keys.items()}
    losses = defaultdict(list)
    for node, name in names.items():
        losses[name].append(node)
    return dict(losses)


def _inputs_first(record: Record, roots: list[NodeId], since: int) -> dict[NodeId, list[NodeId]]:
    """Each drawn node after its drawn inputs, in an order that the wiring sets and not the ids."""
    done: dict[NodeId, list[NodeId]] = {}
    pending, ends = roots[::-1], set(roots)
    while pending:
        node = pending[-1]
        sources = _sources(record, node, ends, since)
        if waiting := [source for source in sources if source not in done]:
            pending += reversed(waiting)
        else:
            done[pending.pop()] = sources
    return done


def _sources(record: Record, node: NodeId, roots: Container[NodeId], since: int) -> list[NodeId]:
    info = record.nodes[node]
    sources: list[NodeId] = []
    for source in info.inputs:
        # A value only relays its cuts, so they are joined straight to its consumer.
        relays = record.nodes[source].kind == "value" and source not in roots
        sources += record.nodes[source].inputs if relays else [source]
    if info.kind == "cut":
        sources = [s for s in sources if s > since or record.nodes[s].kind == "leaf"]
    return list(dict.fromkeys(sources))


def _caption(record: Record, node: NodeId, losses: list[str], has_sources: bool) -> list[str]:
    info = record.nodes[node]
    name = tensor_name(record, node)
    shape = info.shape if info.param is None else record.params[info.param].shape
    size = f"({', '.join(map(str, shape))})" if shape else ""
    if info.kind == "cut":
        lines = [f"cut: {_CUTS.get(info.op, info.op)}"]
        if info.site is not None:
            site = record.sites[info.site]
            # This flavour of path splits at both separators: a trace can come from any system.
            lines.append(f"{PureWindowsPath(site.file).name}:{site.line}")
        if info.inputs and not has_sources:
            lines.append("from an earlier step")
    elif info.kind == "value":
        lines = ["no graph: trains nothing"]
    elif info.kind == "leaf":
        lines = [name or "unnamed tensor", size]
        if info.param is not None and (aliases := record.params[info.param].aliases):
            lines.append(f"also {listing([*aliases], 1)}")
    else:
        lines = [info.op or "operation", size if losses else f"{name or ''} {size}".strip()]
    return [line for line in (", ".join(losses), *lines) if line] or [""]


def _modules_of(
    record: Record, inputs: dict[NodeId, list[NodeId]]
) -> dict[NodeId, ModuleId | None]:
    """The module of each node. `inputs` lists a node after those that it consumes.

    A node made outside `watch` has no recorded module. It goes with the parameters that it
    consumes, or else in the smallest module that holds the layers on both sides of it.
    """
    known = _known_modules(record, inputs)
    before: dict[NodeId, _Path] = {}
    for node, sources in inputs.items():
        before[node] = known[node] if node in known else _shared(before[s] for s in sources)
    after: dict[NodeId, list[_Path]] = {node: [] for node in inputs}
    homes: dict[NodeId, ModuleId | None] = {}
    for node, sources in reversed(inputs.items()):
        onward = known[node] if node in known else _shared(after[node])
        for source in sources:
            after[source].append(onward)
        path = _shared([before[node], onward])
        homes[node] = path[-1] if path else None
    return homes


def _known_modules(record: Record, inputs: dict[NodeId, list[NodeId]]) -> dict[NodeId, _Path]:
    known: dict[NodeId, _Path] = {}
    weights: set[NodeId] = set()
    for node, sources in inputs.items():
        info = record.nodes[node]
        consumed = [known[source] for source in sources if source in weights]
        if info.param is not None:
            known[node] = record.lineage(record.params[info.param].module)
            if known[node]:
                weights.add(node)
        elif info.module is not None or info.site is not None or info.kind != "op":
            known[node] = record.lineage(info.module)
        elif consumed:
            known[node] = _shared(consumed)
            if is_reshape(info):  # it is still that weight: Linear transposes, autocast casts
                weights.add(node)
    return known


def _shared(paths: Iterable[_Path]) -> _Path:
    """The modules that contain all of these."""
    # Lineages that have parted never meet again, so the levels that agree are a prefix.
    return tuple(level[0] for level in zip(*paths, strict=False) if len(set(level)) == 1)
