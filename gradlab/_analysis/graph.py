"""Walks over the recorded graph. None of them recurses: unrolled graphs are deep."""

from collections.abc import Iterable

from gradlab._trace.model import NodeId, ParamId
from gradlab._trace.record import Record

# The kinds of cut that a call makes without being asked to.
SILENT_CUTS = frozenset({"sample", "draw", "integer", "grad", "gather", "deepcopy"})


def upstream(record: Record, roots: Iterable[NodeId], *, across_cuts: bool = False) -> set[NodeId]:
    """The roots and every node that their gradient reaches, or that their value came from."""
    found = set(roots)
    pending = list(found)
    while pending:
        node = record.nodes[pending.pop()]
        if not across_cuts and node.kind != "op":
            continue
        for source in node.inputs:
            carries_gradient = record.nodes[source].kind in ("op", "leaf")
            if source not in found and (across_cuts or carries_gradient):
                found.add(source)
                pending.append(source)
    return found


def params_among(record: Record, nodes: Iterable[NodeId]) -> set[ParamId]:
    return {param for node in nodes if (param := record.nodes[node].param) is not None}


def cuts_feeding(record: Record, nodes: Iterable[NodeId]) -> set[NodeId]:
    """The cuts whose values enter these nodes."""
    cuts = set()
    for node in nodes:
        for source in record.nodes[node].inputs:
            if record.nodes[source].kind == "cut":
                cuts.add(source)
            elif record.nodes[source].kind == "value":
                cuts.update(record.nodes[source].inputs)
    return cuts


def behind(record: Record, cut: NodeId) -> set[NodeId]:
    """The nodes that gradient would reach if the cut let it through."""
    sources, pending = set(), [cut]
    while pending:
        for source in record.nodes[pending.pop()].inputs:
            if source not in sources and record.nodes[source].kind == "cut":
                pending.append(source)
            sources.add(source)
    return upstream(record, sources)


def tensor_name(record: Record, node: NodeId) -> str | None:
    """What the user calls this tensor."""
    info = record.nodes[node]
    if info.name is None and info.param is not None:
        return record.params[info.param].name
    return info.name


def describe(record: Record, node: NodeId) -> str:
    """The tensor's name, or else the expression that made it."""
    info = record.nodes[node]
    code = record.sites[info.site].code if info.site is not None else ""
    return tensor_name(record, node) or code or info.call or info.op or "loss"
