"""Which loss term reaches which parameter, and which cut stops the others."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property

from gradlab._analysis.columns import columns, join_repeats
from gradlab._analysis.coverage import has_all_of
from gradlab._analysis.facts import grouped
from gradlab._analysis.graph import (
    blocking_cuts,
    cuts_feeding,
    graph_of,
    ops,
    params_among,
    upstream,
)
from gradlab._analysis.graph.param_set import ParamSet
from gradlab._analysis.inputs import mere_inputs
from gradlab._analysis.memo import once, reading
from gradlab._analysis.reach import HIDDEN, LEFT_NOTHING, UNRECORDED, UNSEEN_USE, Reach
from gradlab._analysis.sources import Sources, source_index
from gradlab._analysis.terms import keyed_terms, loss_name, naming_stack, stem, subtotals
from gradlab._support.wording import quoted
from gradlab._trace.events import Backward
from gradlab._trace.model import FROZEN_EVIDENCE, NodeId, ParamId, SiteId, TermKey
from gradlab._trace.record import Record


class Routes:
    """Derives the `Reach` of a record's losses, from its graphs and from what the passes wrote."""

    def __init__(self, record: Record) -> None:
        self._record, self._sources = record, source_index(record)
        self._passes = [e for e in record.events if isinstance(e, Backward) and e.accumulates]
        self._seen = [(b, keyed_terms(record, b)) for b in self._passes if b.traced and b.roots]
        self._at_site: dict[SiteId | None, set[NodeId]] = defaultdict(set)  # the terms
        self._linked: dict[SiteId | None, ParamSet] = defaultdict(lambda: self._sources.empty)
        self._written: dict[SiteId | None, set[ParamId]] = defaultdict(set)
        for backward, terms in self._seen:
            self._at_site[backward.site].update(term.node for term in terms.values())
            self._linked[backward.site] |= self._sources.reached(*backward.roots)
        for backward in self._passes:
            self._written[backward.site].update(backward.reached)
        self._allowed = {  # by `backward(inputs=...)`
            b.id: self._sources.empty | params_among(record, b.targets)
            for b in self._passes
            if b.targets
        }
        self._failed = {backward.site for backward in self._passes if backward.error}
        self._unexplained = {  # they got gradient, and no recorded graph leads to them
            site: written.difference(self._linked[site]) for site, written in self._written.items()
        }

    @cached_property
    @reading()
    def terms(self) -> list[Reach]:
        """Every different term, uniquely named."""
        found: dict[TermKey, Reach] = {}
        counts: dict[SiteId | None, set[int]] = defaultdict(set)
        followed = set()
        passes: dict[NodeId, Backward] = {}
        for backward, terms in self._seen:
            passes |= {term.node: backward for term in terms.values()}
            for site, count in Counter(site for _, site, _ in terms).items():
                counts[site].add(count)
            for key, term in terms.items():
                if key not in found:
                    stack = naming_stack(self._record, term.node, term.name)
                    found[key] = Reach(term.name, stack, term.weight, [key])
                found[key].weigh(term.weight)
                found[key].nodes.append(term.node)
                allowed = self._allowed.get(backward.id)
                shown = key, self._sources.of([term.node]), backward.site, allowed
                if (
                    shown not in followed or backward.id in self._onward
                ):  # most passes repeat the last
                    followed.add(shown)
                    self._follow(found[key], [term.node], backward)
        sequences = {site for site, seen in counts.items() if len(seen) > 1}
        reaches = join_repeats(self._record, found.values(), sequences)
        for reach in reaches:
            self._find_cuts(reach, ([node] for node in reach.nodes))
        reaches = columns(self._record, reaches)
        for reach in reaches:
            self._settle(reach, set(reach.nodes))
            self._find_lapses(reach, passes)
        return reaches

    def called(self, name: str) -> Reach:
        """A term, a subtotal or a total by its name. Raises LookupError if there is none."""
        record, reach, parts = self._record, Reach(name), set()
        known = dict.fromkeys(term.name for term in self.terms)
        if name in known:
            return next(term for term in self.terms if term.name == name)
        for backward, terms in self._seen:
            roots = [t.node for t in terms.values() if name in (t.name, stem(t.name))]
            sums = subtotals(record, backward) | {loss_name(record, backward): [*backward.roots]}
            known |= dict.fromkeys(sums)
            if roots := roots or sums.get(name, []):
                reach.nodes += roots
                self._follow(reach, roots, backward)
                self._find_cuts(reach, [roots])
                parts |= upstream(record, roots)
        if not reach.nodes:
            names = quoted(known, 12)
            advice = f"the trace has {names}" if known else "no backward pass was recorded"
            raise LookupError(f"no loss is called {name!r}; {advice}")
        self._settle(reach, parts)
        return reach

    def of_node(self, root: NodeId) -> Reach:
        """That of a tensor, from its graph alone."""
        reach, sources = Reach("", nodes=[root]), self._sources.of([root])
        self._follow(reach, [root], None)
        self._find_cuts(reach, [[root]])
        if sources.checkpoint:  # its node has no edges to what the function closes over
            everything = dict.fromkeys(self._record.params, HIDDEN[ops.CHECKPOINT])
            reach.hidden = everything | reach.hidden
        return reach

    def caveats(self) -> list[str]:
        """What the terms' routes leave out."""
        caveats = []
        # A steady step's pass has no roots, and the traced ones stand for it.
        if any(backward.roots and not backward.traced for backward in self._passes):
            caveats.append("backward passes whose forward pass was not seen are left out")
        missed = set().union(*self._written.values()) - mere_inputs(self._record)
        for reach in self.terms:
            missed -= reach.reached | {p for p, why in reach.hidden.items() if why != UNRECORDED}
        if self.terms and missed:
            names = few_names(self._record, missed)
            caveats.append(f"{names} got gradient by a route that was not recorded")
        return caveats

    def _follow(self, reach: Reach, roots: list[NodeId], backward: Backward | None) -> None:
        """Add what one pass's graph shows, but for its cuts."""
        sources = self._sources.of(roots)
        allowed = sources.linked
        if backward is not None:
            reach.passes[backward.site] = None
            allowed &= self._allowed.get(backward.id, allowed)
        reach.reached.update(allowed & sources.sure)
        reach.hidden |= dict.fromkeys(allowed - sources.sure, _hider(sources))
        reach.unreached |= dict.fromkeys(sources.linked - allowed, LEFT_NOTHING)
        reach.frozen.update(sources.frozen)
        if backward is not None and (onward := self._onward.get(backward.id)):
            ends = (
                key
                for key in upstream(self._record, roots)
                if self._record.nodes[key].kind == "leaf"
            )
            reach.relayed.update((self._sources.of(ends).shaping - sources.linked) & onward)

    @cached_property
    def _onward(self) -> dict[int, set[ParamId]]:
        """By the id of a pass, what the later passes that took over its gradient reached."""
        onward: dict[int, set[ParamId]] = {}
        for backward in reversed(self._passes):
            for earlier in backward.relays:
                reached = onward.setdefault(earlier, set())
                reached.update(backward.reached, onward.get(backward.id, ()))
        return onward

    def _find_cuts(self, reach: Reach, losses: Iterable[list[NodeId]]) -> None:
        """Only the first of the losses that is cut off from a parameter has its graph walked."""
        known = self._sources.empty | reach.cut
        for roots in losses:
            sources = self._sources.of(roots)
            if cut_off := sources.shaping - sources.linked - known:
                reach.cut = blocking_cuts(self._record, upstream(self._record, roots)) | reach.cut
                known |= cut_off
            known |= sources.sure

    def _settle(self, reach: Reach, own: set[NodeId]) -> None:
        """Correct what the graphs show by the `.grad` that the passes really wrote.

        `own` has the nodes of this loss's terms, to tell them from the others of the same pass.
        """
        record, sources = self._record, self._sources.of(reach.nodes)
        written = [self._written[site] for site in reach.passes]
        # A failed pass, or an optimizer that runs inside the pass, leaves nothing to go by.
        if any(written) and self._failed.isdisjoint(reach.passes):
            for param in reach.reached.union(reach.hidden).difference(*written):
                reach.reached.discard(param)
                reach.hidden.pop(param, None)
                reach.unreached[param] = LEFT_NOTHING
        for site in reach.passes:
            unexplained = self._unexplained[site]
            if not (reach.hidden or unexplained):
                continue
            others = self._at_site[site] - own
            of_others = set(self._sources.reached(*others))
            if others:
                why = _hider(sources) if sources.checkpoint else UNRECORDED
                reach.hidden = dict.fromkeys(unexplained, why) | reach.hidden
                of_others |= unexplained
            # A compiled region hands zeros to the parameters behind its unused outputs.
            given = self._given_nonzero[site] if sources.compiled else self._written[site]
            reach.reached |= (given - of_others) & (reach.hidden.keys() | unexplained)
        if not (has_all_of(record, FROZEN_EVIDENCE) and has_all_of(record, "calls")):
            self._doubt_unused(reach)

    def _find_lapses(self, reach: Reach, passes: dict[NodeId, Backward]) -> None:
        """The cuts that keep the loss, for a whole pass, from what it reaches in other passes."""
        sought = self._sources.empty | reach.reached
        for nodes in grouped(reach.nodes, lambda node: passes[node].id).values():
            sources, backward = self._sources.of(nodes), passes[nodes[0]]
            lapsed = (sought & sources.shaping) - sources.linked - sources.frozen
            if lapsed:  # unless a later pass, or one that a hook ran, got there all the same
                lapsed -= self._onward.get(backward.id, ())
                lapsed -= self._unexplained[backward.site].intersection(backward.reached)
            if lapsed:
                sought -= lapsed
                cuts = blocking_cuts(self._record, upstream(self._record, nodes))
                reach.lapses |= {p: cuts[p] for p in lapsed if p in cuts}

    def _doubt_unused(self, reach: Reach) -> None:
        """Calls that ran out of sight may have used anything, frozen or behind a cut.

        A record that only lacks frozen use hides less: that of parameters trained in other passes.
        """
        in_graph = {p for site in reach.passes for p in self._linked[site]}
        elsewhere = set().union(*self._written.values()) - in_graph
        for param, info in self._record.params.items():
            if not info.trainable:
                reach.frozen.add(param)
            elif param in elsewhere or "calls" in self._record.missed:
                reach.unreached.setdefault(param, UNSEEN_USE)

    @cached_property
    def _given_nonzero(self) -> dict[SiteId | None, set[ParamId]]:
        """The parameters to which each line's passes added a gradient that was not zero."""
        given: dict[SiteId | None, set[ParamId]] = defaultdict(set)
        norms: dict[ParamId, float] = {}
        for event in self._record.events:
            for param, stats in event.grads.items():
                if stats and stats.unread:
                    continue
                before, norms[param] = norms.get(param, 0.0), stats.norm if stats else 0.0
                changed = abs(norms[param] - before) > 1e-4 * before
                if isinstance(event, Backward) and changed and norms[param]:
                    given[event.site].add(param)
        return given


@once
def routes_of(record: Record) -> Routes:
    return Routes(record)


@once
def run_names(record: Record) -> dict[TermKey, str]:
    """What the routes call each term, for other views to call it the same."""
    return {key: reach.name for reach in routes_of(record).terms for key in reach.keys}


def _hider(sources: Sources) -> str:
    return HIDDEN[ops.COMPILED if sources.compiled else ops.CHECKPOINT]


def few_names(record: Record, params: Iterable[ParamId]) -> str:
    return quoted(record.by_name(params), 1)


@once
def distinct_passes(record: Record, each: int = 1) -> list[Backward]:
    """The first few recorded passes of every different loss, in order.

    One that gains a term with no graph, such as a penalty that starts late, differs in its cuts.
    """
    counts: dict[object, int] = {}
    chosen = []
    for event in record.events:
        if isinstance(event, Backward) and event.accumulates and event.roots:
            cuts = cuts_feeding(record, graph_of(record, event))
            key = (
                event.site,
                event.reached,
                event.outline,
                event.error,
                *(record.nodes[r].site for r in event.roots),
                frozenset(record.nodes[cut].site for cut in cuts),
            )
            counts[key] = counts.get(key, 0) + 1
            if counts[key] <= each:
                chosen.append(event)
    return chosen
