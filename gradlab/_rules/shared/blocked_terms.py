"""Finds terms that cannot train some parameters, although the rest of the same loss does.

In a VAE that draws `z = dist.sample()`, the reconstruction depends on the encoder and sends it
no gradient. The KL term still trains the encoder, so no `.grad` shows the fault.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from gradlab._analysis.facts import Facts
from gradlab._analysis.graph import SILENT_CUTS, describe, ops
from gradlab._analysis.graph.param_set import ParamSet
from gradlab._analysis.memo import once
from gradlab._analysis.routes import distinct_passes
from gradlab._analysis.terms import given_name
from gradlab._rules.finding import Finding, Severity
from gradlab._rules.shared.described_run import DescribedRun
from gradlab._rules.shared.stopped_values import Dependents, PassGraph, stops_of
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import NodeId, ParamId

PASSES_EXAMINED = 3  # of each different loss
_SMOOTH_DRAWS = ("sample", "Normal")  # each has a form that passes gradient
_DISCRETE_DRAWS = ("draw", "multinomial", "Bernoulli", "Poisson")
_COMPARISONS = ops.SUMS | ops.DISTANCES | {"Addcmul", "Addcdiv"}

How = Literal["unapplied", "bypassed", "partial"]


@dataclass
class BlockedTerm:
    """A term whose value depends on `params`, and whose gradient ends at `stop`.

    unapplied: no step applies the gradient that it does give.
    bypassed:  it trains what lies after the stop, and other terms train `params`.
    partial:   it may train `params`, but not through the derivative that `stop` took.
    """

    backward: Backward
    name: str
    stop: NodeId  # a cut, or an operation whose derivative is always zero
    params: ParamSet
    how: How
    trains: ParamSet  # those that its gradient does reach
    behind: ParamSet  # all that the stop hides, learning or not
    severity: Severity = "warning"
    factors: frozenset[float] = frozenset()  # on the log-probability of a sample


@dataclass
class _Stops:
    """The stops of one kind that one expression made in one pass, as it does in a loop."""

    kind: str  # of the cut or of the operation
    silent: bool  # the user did not ask for the gradient to stop, as `detach` does
    keys: set[NodeId] = field(default_factory=set)
    entries: set[NodeId] = field(default_factory=set)  # by which their values enter the graph

    @property
    def are_avoidable(self) -> bool:
        """Whether the same value could have been had with its gradient."""
        return self.kind in _SMOOTH_DRAWS or not self.silent


@once
def blocked_terms(run: Facts, by: Literal["cut", "op"]) -> list[BlockedTerm]:
    """Those that this kind of node blocks, in more than one pass if there were several."""
    nodes, sightings = run.record.nodes, defaultdict(list)
    passes = [b for b in distinct_passes(run.record, PASSES_EXAMINED) if _appliers(run, b)]
    for backward in passes:
        if any(nodes[stop].kind == by for stop in stops_of(run, backward)):
            for term in _Search(run, backward).terms(by):
                sightings[_loss_key(run, backward), nodes[term.stop].site].append(term)
    examined = Counter(_loss_key(run, backward) for backward in passes)
    return [
        terms[0]
        for (loss, _), terms in sightings.items()
        if len(terms) >= min(2, examined[loss]) and not _is_weighted_by_a_reward(terms)
    ]


def _is_weighted_by_a_reward(terms: list[BlockedTerm]) -> bool:
    """Whether the factor on a sample's log-probability changes from pass to pass."""
    return terms[0].how != "unapplied" and len({term.factors for term in terms}) > 1


def _loss_key(run: Facts, backward: Backward) -> Hashable:
    """What passes of one loss share. One total may be backpropagated for several optimizers."""
    return tuple(run.record.nodes[root].site for root in run.with_graph(backward).roots)


@once
def _trained_by_loss(run: Facts) -> dict[Hashable, set[ParamId]]:
    trained: dict[Hashable, set[ParamId]] = defaultdict(set)
    for backward in run.backwards:
        trained[_loss_key(run, backward)] |= run.trained_by[backward.id]
    return trained


def _appliers(run: Facts, backward: Backward) -> list[Step]:
    """The steps that use a traced pass. An optimizer uses each one that its closure makes."""
    asking = run.next_update(backward.id) if backward.in_closure else None
    steps = run.ledger.applied_by[backward.id] if asking is None else [asking]
    return steps if backward.traced else []


class _Search:
    """Judges each stop of one pass."""

    def __init__(self, run: Facts, backward: Backward) -> None:
        self._run, self._backward, self._nodes = run, backward, run.record.nodes
        self._graph, none = PassGraph(run, backward), run.sources.empty
        # What this loss ever trains. If the user's own code took its gradient, that may be all.
        self._applied = none | _trained_by_loss(run)[_loss_key(run, backward)]
        if backward.id in run.ledger.consumed and not backward.in_closure:
            self._applied = run.sources.reached(*backward.roots)
        # Parameters that get nothing at all, or only zeros, are another finding's.
        stepped = {param for step in _appliers(run, backward) for param in step.params}
        self._learning = none | (stepped & run.nonzero)

    def terms(self, by: str) -> Iterator[BlockedTerm]:
        graph, nodes, began = self._graph, self._nodes, self._run.step_began(self._backward)
        operations = (key for key in graph.summed if nodes[key].kind == "op")
        has_idle_part = any(not graph.reach(key) & self._applied for key in operations)
        groups: dict[Hashable, _Stops] = {}
        for key, entries in stops_of(self._run, self._backward).items():
            stop = nodes[key]
            silent = stop.kind == "op" or (stop.op in SILENT_CUTS and not stop.asked)
            # A cut that the user asked for is suspect only in a term that then trains nothing.
            if stop.kind == by and key > began and (silent or has_idle_part):
                kind = "multinomial" if stop.call == "multinomial" else ops.kind(stop)
                stops = groups.setdefault((stop.site, kind, silent), _Stops(kind, silent))
                stops.keys.add(key)
                stops.entries.update(entries)
        for stops in groups.values():
            is_derivative = stops.kind == "grad" and stops.silent
            if term := self._judge_derivative(stops) if is_derivative else self._judge(stops):
                yield term

    def _judge(self, stops: _Stops) -> BlockedTerm | None:
        graph, sources = self._graph, self._graph.sources(stops.keys)
        hidden = self._run.sources.reached(*sources)
        if not (wanted := hidden & self._learning):
            return None
        dependents = self._follow(stops, sources, hidden)
        blocked = [term for term in dependents.terms if wanted - graph.reach(term)]
        if not blocked or _has_discrete_log_prob(stops, dependents):
            return None
        factors = graph.factors_on(dependents.merges, stops.keys)
        if factors is None and stops.are_avoidable:
            return None  # a reward times the log-probability trains the source in its place

        idle = self._idle_among(blocked, stops, sources)
        if idle and (stops.silent or idle == dependents.terms):
            return self._found(idle[0], stops, hidden, "unapplied")
        if _is_stop_gradient(stops):
            return None
        if stops.kind == "gather":
            return self._found(blocked[0], stops, hidden, "bypassed")
        # A stopped value that no trained layer takes is a target or a weight, and needs no graph.
        if (term := next((t for t in blocked if t in dependents.decoded), None)) is None:
            return None
        found = self._found(term, stops, hidden, "bypassed")
        if stops.kind in _SMOOTH_DRAWS:
            found.factors = factors or frozenset()
        else:
            found.severity = "note"  # a discrete choice has no gradient to lose
        return found

    def _follow(self, stops: _Stops, sources: set[NodeId], hidden: ParamSet) -> Dependents:
        nodes = self._nodes
        if stops.are_avoidable:
            # A decoder may share a trunk with the source, but not the source's own head.
            one_of_each = {nodes[source].site: source for source in sources}.values()
            behind_each = {self._run.sources.reached(source) for source in one_of_each}
            return self._graph.follow(
                stops.entries, is_source=lambda reached: any(own <= reached for own in behind_each)
            )

        def is_unasked(entry: NodeId) -> bool:
            node = nodes[entry]
            return node.kind == "op" or all(nodes[cut].op in SILENT_CUTS for cut in node.inputs)

        entries = filter(is_unasked, stops.entries)
        return self._graph.follow(entries, is_source=lambda reached: bool(reached & hidden))

    def _idle_among(self, terms: list[NodeId], stops: _Stops, sources: set[NodeId]) -> list[NodeId]:
        """The terms that train nothing at all, and have no reason to."""
        graph, nodes = self._graph, self._nodes
        users = (user for source in sources for user in graph.users.get(source, ()))
        source_is_added = any(user in graph.summed and nodes[user].weights for user in users)

        def is_straight_through(term: NodeId) -> bool:
            return source_is_added and not graph.reach(term)

        def is_dead_term(term: NodeId) -> bool:
            """A constant is for `dead_terms` to judge, unless it is a sample."""
            return nodes[term].kind != "op" and stops.kind != "sample"

        idle = (term for term in terms if not graph.reach(term) & self._applied)
        return [term for term in idle if not (is_straight_through(term) or is_dead_term(term))]

    def _judge_derivative(self, stops: _Stops) -> BlockedTerm | None:
        """A derivative with no graph, in an inner update or in an equation that the loss holds."""
        run, graph, nodes, first = self._run, self._graph, self._nodes, min(stops.keys)
        site, last = nodes[first].site, max(stops.keys)
        calls = (b for b in run.backwards if b.site == site and b.id < last)
        targets = {target for call in calls for target in call.targets}
        adapted = run.sources.reached(*targets)
        hidden = run.sources.behind(first) - adapted
        entries = stops.entries - graph.summed
        dependents = graph.follow(entries, is_source=lambda reached: False)
        # With nothing but the adapted weights behind it, this is plain first-order meta-learning.
        if not (hidden & self._learning and dependents.terms):
            return None
        found = self._found(dependents.terms[0], stops, hidden, "partial")
        users = [nodes[user] for entry in entries for user in graph.users[entry]]
        if adapted & self._learning:
            found.severity = "note"
            is_inner_update = any(targets.intersection(user.inputs) for user in users)
            return found if is_inner_update else None
        if dependents.decoded:
            return None  # it perturbs an input, as in adversarial training
        if not any(ops.kind(user) in _COMPARISONS for user in users):
            found.severity = "note"
        return found

    def _found(self, term: NodeId, stops: _Stops, hidden: ParamSet, how: How) -> BlockedTerm:
        reach, missed = self._graph.reach(term), hidden & self._learning
        if how != "partial":
            missed -= reach
        name, first = self._name(term), min(stops.keys)
        return BlockedTerm(self._backward, name, first, missed, how, reach, hidden)

    def _name(self, term: NodeId) -> str:
        """The user's name for it, or for the nearest sum or multiple of it alone."""
        graph, record, node = self._graph, self._run.record, term
        while (name := given_name(record, node)) is None:
            alone = (u for u in graph.users.get(node, ()) if graph.reach(u) == graph.reach(term))
            if (above := next(alone, None)) is None:
                return describe(record, node)
            node = above
        return name


def _has_discrete_log_prob(stops: _Stops, dependents: Dependents) -> bool:
    """Whether a discrete sample meets its distribution again, the one way that it can train it."""
    return stops.kind in _DISCRETE_DRAWS and bool(dependents.merges)


def _is_stop_gradient(stops: _Stops) -> bool:
    """Whether a term that still trains something may well be meant to leave the source alone."""
    return not stops.silent or stops.kind == "deepcopy"


def blocked_finding(run: DescribedRun, term: BlockedTerm, label: str, advice: str) -> Finding:
    """`label` and `advice` are the rule's words for the stop."""
    name, names, loss = f"`{term.name}`", run.names(term.params), run.loss(term.backward)
    if term.how == "partial":
        through = run.names(term.behind)
        if trained := term.params & term.trains:
            message = f"{name} trains {run.names(trained)} as if this derivative were a constant"
        else:
            message = f"{name} does not train {through}: this derivative counts as a constant"
        seen = f"the derivative is taken through {through}, and enters the loss without its graph"
    else:
        within = "" if name == loss else f", in {loss},"
        message = f"{name}{within} depends on {names} but does not train it"
        seen = f"only the rest of the loss gives gradient to {names}"
    evidence = [seen]
    if term.how == "unapplied" and term.trains:
        evidence.append(f"it reaches only {run.names(term.trains)}, and no step applies that")
    site = run.record.nodes[term.stop].site
    return Finding(
        severity=term.severity,
        message=message,
        help=advice,
        site=site,
        label=label,
        related=run.other_lines(site, (term.backward.site, "this term's gradient ends there")),
        params=tuple(sorted(term.params)),
        # The term would train these, if their optimizer stepped.
        hinges_on=tuple(p for p in term.trains if p in run.owners and p not in run.stepped),
        evidence=tuple(evidence),
        step=term.backward.step,
    )
