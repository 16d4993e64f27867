"""Finds the cuts that a graph's values came through, and what lies behind them."""

from collections.abc import Container, Iterable

from gradlab._analysis.graph.walks import graph_inputs, graph_of, params_among, walk
from gradlab._analysis.memo import once
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId, ParamId
from gradlab._trace.record import Record

# The kinds of cut that a call makes without being asked to.
SILENT_CUTS = frozenset({"sample", "draw", "integer", "grad", "gather", "deepcopy"})


def cuts_feeding(record: Record, keys: Iterable[NodeId]) -> set[NodeId]:
    """The cuts whose values enter these nodes."""
    nodes, cuts = record.nodes, set()
    for key in keys:
        for source in nodes[key].inputs:
            if nodes[source].kind == "cut":
                cuts.add(source)
            elif nodes[source].kind == "value":
                cuts.update(nodes[source].inputs)
    return cuts


def behind(record: Record, cut: NodeId, known: Container[NodeId] = ()) -> set[NodeId]:
    """The nodes that gradient would reach if the cut let it through, short of the `known` ones."""

    def inputs(key: NodeId) -> list[NodeId]:
        node = record.nodes[key]
        sources = node.inputs if node.kind == "cut" else graph_inputs(record, key)
        return [source for source in sources if source not in known]

    return walk([cut], through=inputs).keys() - {cut}


def blocking_cuts(record: Record, nodes: Iterable[NodeId]) -> dict[ParamId, NodeId]:
    """For each parameter that lies behind a cut into these nodes, the nearest such cut."""
    blocked: dict[ParamId, NodeId] = {}
    seen: set[NodeId] = set()
    frontier = cuts_feeding(record, nodes)
    while frontier:
        further: set[NodeId] = set()
        # A mask or an index is rarely the path that was meant to carry gradient.
        for cut in sorted(frontier, key=lambda c: (record.nodes[c].op == "integer", -c)):
            hidden = behind(record, cut, seen)
            seen.update(hidden, [cut])
            for param in params_among(record, hidden):
                blocked.setdefault(param, cut)
            further |= cuts_feeding(record, hidden)
        frontier = further - seen
    return blocked


@once
def cuts_of(record: Record, backward: Backward) -> dict[ParamId, NodeId]:
    """The `blocking_cuts` of one pass."""
    return blocking_cuts(record, graph_of(record, backward))
