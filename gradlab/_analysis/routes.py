"""Which loss term reaches which parameter, and which cut stops the others."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePath

from gradlab._analysis.graph import behind, cuts_feeding, params_among, upstream
from gradlab._analysis.terms import Term, keyed_terms, terms
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId, ParamId, SiteId, TermKey
from gradlab._trace.record import Record
from gradlab._wording import listing

# One autograd node stands for a whole region, so each output seems to depend on all that is in it.
OPAQUE = {
    "CompiledFunctionBackward": "a compiled region",
    "CheckpointFunctionBackward": "a reentrant checkpoint",
}
_PASSES_SEARCHED_FOR_CUTS = 3


@dataclass(frozen=True)
class Route:
    """Where one term's gradient goes in one backward pass."""

    term: Term
    reached: set[ParamId]
    cut: dict[ParamId, NodeId]  # parameters that shaped the value, and the cut nearest the loss


@dataclass
class Reach:
    """Where one term's gradient goes over the whole run."""

    name: str
    stack: list[SiteId]  # where it was made, from the line that names it outwards
    weight: float
    keys: list[TermKey]
    varies: bool = False
    reached: set[ParamId] = field(default_factory=set)  # in any pass
    cut: dict[ParamId, NodeId] = field(default_factory=dict)  # and never reached
    opaque: set[str] = field(default_factory=set)  # the kinds of region that it passes through
    nodes: list[NodeId] = field(default_factory=list)  # one for each time that it was computed


def reach_of_run(record: Record) -> tuple[list[Reach], list[str]]:
    """Every different term, uniquely named, and the reasons to doubt their routes."""
    found: dict[TermKey, Reach] = {}
    at_site: dict[SiteId | None, set[TermKey]] = defaultdict(set)
    passes = [e for e in record.events if isinstance(e, Backward) and e.accumulates]
    for backward in (event for event in passes if event.traced and event.roots):
        allowed = params_among(record, backward.targets) if backward.targets else None
        for key, term in keyed_terms(record, backward).items():
            if key not in found:
                found[key] = Reach(term.name, _naming_stack(record, term), term.weight, [key])
            at_site[backward.site].add(key)
            _extend(record, found[key], term, allowed)

    # A pass whose graph is gone, or hid something, still says which `.grad` it wrote.
    for backward in passes:
        if len(at_site[backward.site]) == 1:
            found[next(iter(at_site[backward.site]))].reached.update(backward.reached)
    for reach in found.values():
        reach.cut = {p: cut for p, cut in reach.cut.items() if p not in reach.reached}
    reaches = _merged(record, found.values())
    _name_apart(record, reaches)
    return reaches, _caveats(record, reaches, passes)


def run_names(record: Record) -> dict[TermKey, str]:
    """What the routes call each term, for other views to call it the same."""
    return {key: reach.name for reach in reach_of_run(record)[0] for key in reach.keys}


def _naming_stack(record: Record, term: Term) -> list[SiteId]:
    stack = record.stack(record.nodes[term.node].site)
    sites = [record.sites[site] for site in stack]
    naming = (i for i, site in enumerate(sites) if term.name in (site.target, site.key))
    return stack[next(naming, 0) :]


def _extend(record: Record, reach: Reach, term: Term, allowed: set[ParamId] | None) -> None:
    nodes = upstream(record, [term.node])
    reached = params_among(record, nodes)
    reach.reached |= reached if allowed is None else reached & allowed
    reach.opaque |= {OPAQUE[op] for node in nodes if (op := record.nodes[node].op) in OPAQUE}
    reach.varies |= abs(term.weight - reach.weight) > 1e-6 * abs(term.weight)
    reach.weight = term.weight
    reach.nodes.append(term.node)
    if len(reach.nodes) <= _PASSES_SEARCHED_FOR_CUTS:
        reach.cut = blocking_cuts(record, nodes) | reach.cut


def _merged(record: Record, reaches: Iterable[Reach]) -> list[Reach]:
    """Joins the repeats of one expression with the same routes, as in micro-batches or folds."""
    merged: dict[Hashable, Reach] = {}
    for reach in reaches:
        place = [(record.sites[s].file, record.sites[s].line) for s in reach.stack[:1]]
        reached, cut = (frozenset(record.by_name(params)) for params in (reach.reached, reach.cut))
        key: Hashable = (reach.name, tuple(place), reached, cut)
        first = merged.setdefault(key, reach)
        if first is reach:
            continue
        first.keys += reach.keys
        first.nodes += reach.nodes
        first.reached |= reach.reached
        first.cut |= reach.cut
        first.opaque |= reach.opaque
        first.varies |= reach.varies or not (
            math.isnan(reach.weight) or math.isclose(first.weight, reach.weight, rel_tol=1e-6)
        )
    return list(merged.values())


def _name_apart(record: Record, reaches: list[Reach]) -> None:
    """Tell namesakes apart by the innermost lines that differ, or else by number."""
    namesakes = defaultdict(list)
    for reach in reaches:
        namesakes[reach.name].append(reach)
    for name, group in namesakes.items():
        if len(group) == 1:
            continue
        marks = [f"#{number}" for number in range(1, len(group) + 1)]
        for level in zip(*(reach.stack for reach in group), strict=False):
            sites = [record.sites[site] for site in level]
            lines = [f" (line {site.line})" for site in sites]
            if len({site.file for site in sites}) > 1:
                lines = [f" ({PurePath(site.file).name}:{site.line})" for site in sites]
            if len(set(lines)) == len(group):
                marks = lines
                break
        for reach, mark in zip(group, marks, strict=True):
            reach.name = name + mark


def _caveats(record: Record, reaches: list[Reach], passes: list[Backward]) -> list[str]:
    caveats = [
        f"{region} hides its inside: a loss that uses any of its outputs seems to reach all of"
        " its parameters and inputs"
        for region in sorted({region for reach in reaches for region in reach.opaque})
    ]
    # A steady step's pass has no roots, and the traced ones stand for it.
    if any(backward.roots and not backward.traced for backward in passes):
        caveats.append("backward passes whose forward pass was not seen are left out")
    written = {param for backward in passes for param in backward.reached}
    missed = sorted(written.difference(*(reach.reached for reach in reaches)))
    if reaches and (missed := [p for p in missed if not record.params[p].transient]):
        caveats.append(f"{few_names(record, missed)} got gradient by a route that was not recorded")
    return caveats


def few_names(record: Record, params: Iterable[ParamId]) -> str:
    return listing([f"`{name}`" for name in record.by_name(params)], 1)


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
                event.outline,
                event.error,
                *(record.nodes[r].site for r in event.roots),
            )
            counts[key] = counts.get(key, 0) + 1
            if counts[key] <= each:
                chosen.append(event)
    return chosen
