"""Walks over the recorded graph. None of them recurses: unrolled graphs are deep."""

from collections.abc import Iterable

from gradlab._analysis.memo import once
from gradlab._trace.events import Backward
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


@once
def graph_of(record: Record, backward: Backward) -> set[NodeId]:
    """The nodes that this pass's gradient reached."""
    return upstream(record, backward.roots)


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


def blocking_cuts(record: Record, nodes: Iterable[NodeId]) -> dict[ParamId, NodeId]:
    """For each parameter that lies behind a cut into these nodes, the nearest such cut."""
    blocked: dict[ParamId, NodeId] = {}
    seen: set[NodeId] = set()
    frontier = cuts_feeding(record, nodes)
    while frontier:
        further: set[NodeId] = set()
        # A mask or an index is rarely the path that was meant to carry gradient.
        for cut in sorted(frontier, key=lambda c: (record.nodes[c].op == "integer", -c)):
            hidden = _newly_behind(record, cut, seen)
            for param in params_among(record, hidden):
                blocked.setdefault(param, cut)
            further |= cuts_feeding(record, hidden)
        frontier = further - seen
    return blocked


@once
def cuts_of(record: Record, backward: Backward) -> dict[ParamId, NodeId]:
    """The `blocking_cuts` of one pass."""
    return blocking_cuts(record, graph_of(record, backward))


def behind(record: Record, cut: NodeId) -> set[NodeId]:
    """The nodes that gradient would reach if the cut let it through."""
    return set(_newly_behind(record, cut, set()))


def _newly_behind(record: Record, cut: NodeId, seen: set[NodeId]) -> list[NodeId]:
    """Those `behind` the cut that are not yet `seen`, and now are."""
    found, pending = [], [] if cut in seen else [cut]
    seen.add(cut)
    while pending:
        node = record.nodes[pending.pop()]
        for source in node.inputs if node.kind in ("op", "cut") else ():
            passable = node.kind == "cut" or record.nodes[source].kind in ("op", "leaf")
            if passable and source not in seen:
                seen.add(source)
                found.append(source)
                pending.append(source)
    return found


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
