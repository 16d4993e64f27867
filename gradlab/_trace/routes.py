"""Which loss term reaches which parameter, and which cut stops the others."""

from collections.abc import Iterable
from dataclasses import dataclass

from gradlab._trace.events import Backward
from gradlab._trace.graph import behind, cuts_feeding, params_among, upstream
from gradlab._trace.model import NodeId, ParamId
from gradlab._trace.record import Record
from gradlab._trace.terms import Term, terms


@dataclass(frozen=True)
class Route:
    term: Term
    reached: set[ParamId]
    cut: dict[ParamId, NodeId]  # parameters that shaped the value, and the cut nearest the loss


def routes(record: Record, backward: Backward) -> list[Route]:
    found = []
    for term in terms(record, backward):
        nodes = upstream(record, [term.node])
        reached = params_among(record, nodes)
        cut = {p: node for p, node in blocking_cuts(record, nodes).items() if p not in reached}
        found.append(Route(term, reached, cut))
    return found


def blocking_cuts(record: Record, nodes: Iterable[NodeId]) -> dict[ParamId, NodeId]:
    """For each parameter that lies behind a cut into these nodes, the nearest such cut."""
    blocked: dict[ParamId, NodeId] = {}
    seen: set[NodeId] = set()
    frontier = cuts_feeding(record, nodes)
    while frontier:
        seen |= frontier
        further: set[NodeId] = set()
        # A mask or an index is rarely the path that was meant to carry gradient.
        for cut in sorted(frontier, key=lambda c: (record.nodes[c].op == "integer", -c)):
            hidden = behind(record, cut)
            for param in params_among(record, hidden):
                blocked.setdefault(param, cut)
            further |= cuts_feeding(record, hidden)
            seen |= hidden
        frontier = further - seen
    return blocked


def distinct_passes(record: Record, each: int = 1) -> list[Backward]:
    """The first few recorded passes of every different loss, in order."""
    counts: dict[object, int] = {}
    chosen = []
    for event in record.events:
        if isinstance(event, Backward) and event.accumulates and event.roots:
            key = (
                event.site,
                event.reached,
                event.error,
                *(record.nodes[r].site for r in event.roots),
            )
            counts[key] = counts.get(key, 0) + 1
            if counts[key] <= each:
                chosen.append(event)
    return chosen
