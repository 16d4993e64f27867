"""Finds terms that cannot train some parameters, although the rest of the same loss does."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

from gradlab._analysis.facts import Facts
from gradlab._analysis.graph import SILENT_CUTS, describe
from gradlab._analysis.memo import once
from gradlab._analysis.routes import distinct_passes
from gradlab._analysis.terms import given_name
from gradlab._rules.finding import Finding, Severity, related
from gradlab._rules.shared.described_run import DescribedRun
from gradlab._rules.shared.stopped_values import Mask, pass_graph
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import Node, NodeId, ParamId

PASSES_EXAMINED = 3  # of each different loss
_SMOOTH_DRAWS = ("sample", "Normal")  # each has a form that passes gradient
_DISCRETE_DRAWS = ("draw", "multinomial", "Bernoulli", "Poisson")
_COMPARES = ("Add", "Sub", "Rsub", "Mse", "L1", "SmoothL1", "Huber")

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
    params: set[ParamId]
    how: How
    severity: Severity = "warning"
    trains: frozenset[ParamId] = frozenset()  # those that its gradient does reach
    behind: frozenset[ParamId] = frozenset()  # all that the stop hides, learning or not
    factors: frozenset[float] = frozenset()  # on the log-probability of a sample


@once
def blocked_terms(run: Facts, by: Literal["cut", "op"]) -> list[BlockedTerm]:
    """Those that this kind of node blocks, in more than one pass if there were several."""
    sightings = defaultdict(list)
    passes = [b for b in distinct_passes(run.record, PASSES_EXAMINED) if _appliers(run, b)]
    for backward in passes:
        key = _loss_key(run, backward)
        for term in _Search(run, backward, _applied(run).get(key, 0)).terms(by):
            sightings[key, run.record.nodes[term.stop].site].append(term)
    examined = Counter(_loss_key(run, backward) for backward in passes)
    return [
        terms[0]
        for (key, _), terms in sightings.items()
        if len(terms) >= min(2, examined[key])
        if terms[0].how == "unapplied" or len({term.factors for term in terms}) == 1
    ]


@once
def _applied(run: Facts) -> dict[Hashable, Mask]:
    """The parameters that each loss ever trains."""
    keys = {backward.id: _loss_key(run, backward) for backward in run.backwards}
    applied = defaultdict(set)
    for application in run.ledger.applications:
        for backward in filter(None, application.fresh):
            applied[keys[backward.id]].add(application.param)
    return {key: run.sources.mask(params) for key, params in applied.items()}


@once
def _fed(run: Facts) -> set[ParamId]:
    return {p for p, grads in run.history.items() if not all(stats.zero for _, stats in grads)}


def _loss_key(run: Facts, backward: Backward) -> Hashable:
    """One total may be backpropagated for several optimizers in turn."""
    roots = run.with_graph(backward).roots
    return tuple(run.record.nodes[root].site for root in roots)


def _appliers(run: Facts, backward: Backward) -> list[Step]:
    """The steps that use a traced pass. An optimizer uses each one that its closure makes."""
    asking = run.next_update(backward.id) if backward.in_closure else None
    steps = run.ledger.applied_by[backward.id] if asking is None else [asking]
    return steps if backward.traced else []


def _kind(stop: Node) -> str:
    if stop.kind == "op":
        return stop.op.partition("Backward")[0]
    return "multinomial" if stop.call == "multinomial" else stop.op


class _Search:
    """Judges each stop of one pass. `applied` are the parameters that this loss ever trains."""

    def __init__(self, run: Facts, backward: Backward, applied: Mask) -> None:
        self._run, self._backward, self._nodes = run, backward, run.record.nodes
        self._graph = pass_graph(run, backward)
        # What the user's own code does with a gradient is not known.
        taken_over = backward.id in run.ledger.consumed and not backward.in_closure
        self._applied = -1 if taken_over else applied
        stepped = {p for step in _appliers(run, backward) for p in step.params}
        # Those that get nothing at all, or only zeros, are another finding's.
        self._learning = run.sources.mask(stepped & _fed(run))

    def terms(self, by: str) -> Iterator[BlockedTerm]:
        graph, nodes, began = self._graph, self._nodes, self._run.step_began(self._backward)
        has_idle_part = any(
            nodes[key].kind == "op" and not graph.reach[key] & self._applied for key in graph.summed
        )
        groups: dict[tuple[object, str, bool], dict[NodeId, list[NodeId]]] = defaultdict(dict)
        for key, entries in graph.entries().items():
            stop = nodes[key]
            silent = stop.kind == "op" or (stop.op in SILENT_CUTS and not stop.asked)
            if stop.kind == by and key > began and (silent or has_idle_part):
                groups[stop.site, _kind(stop), silent][key] = entries
        for (_, kind, silent), stops in groups.items():
            starts = {entry for found in stops.values() for entry in found}
            judge = self._derivative if kind == "grad" and silent else self._judge
            if term := judge(set(stops), starts, silent):
                yield term

    def _judge(self, stops: set[NodeId], entries: set[NodeId], silent: bool) -> BlockedTerm | None:
        graph, nodes, stop = self._graph, self._nodes, min(stops)
        kind, sources = _kind(nodes[stop]), graph.sources(stops)
        hidden = self._run.sources.of(sources).linked
        if not hidden & self._learning:
            return None
        if kind in _SMOOTH_DRAWS or not silent:
            # A decoder may share a trunk with the source, but not the source's own head.
            alike = {nodes[source].site: source for source in sources}.values()
            masks = {self._run.sources.of([source]).linked for source in alike}
            journey = graph.follow(entries, lambda mask: any(not m & ~mask for m in masks))
        else:
            chosen = (e for e in entries if nodes[e].kind == "op" or self._only_silent(e))
            journey = graph.follow(chosen, lambda mask: bool(mask & hidden))
        terms = [t for t in journey.terms if hidden & self._learning & ~graph.reach[t]]
        if not terms or (kind in _DISCRETE_DRAWS and journey.merges):
            return None
        factors = graph.factors_of_merges(journey, stops) if journey.merges else frozenset()
        if factors is None and (kind in _SMOOTH_DRAWS or not silent):
            return None  # a score-function term stands in

        beside = (user for source in sources for user in graph.users[source])
        added = any(user in graph.summed and nodes[user].weights for user in beside)
        idle = [t for t in terms if self._is_idle(t, kind, added)]
        if idle and (silent or idle == journey.terms):
            return self._found(idle[0], stop, hidden, "unapplied")
        used = terms if kind == "gather" else [t for t in terms if t in journey.decoded]
        if not (used and silent) or kind == "deepcopy":
            return None
        found = self._found(used[0], stop, hidden, "bypassed")
        if kind in _SMOOTH_DRAWS:
            found.factors = factors or frozenset()
        elif kind != "gather":
            found.severity = "note"
        return found

    def _derivative(self, stops: set[NodeId], entries: set[NodeId], _: bool) -> BlockedTerm | None:
        """A derivative with no graph, in an inner update or in an equation that the loss holds."""
        graph, nodes, stop = self._graph, self._nodes, min(stops)
        site, last = nodes[stop].site, max(stops)
        calls = (b for b in self._run.backwards if b.site == site and b.id < last)
        targets = {target for call in calls for target in call.targets}
        adapted = self._run.sources.of(targets).linked
        hidden = graph.hidden_by(stop) & ~adapted
        users = [nodes[user] for entry in entries - graph.summed for user in graph.users[entry]]
        journey = graph.follow(entries - graph.summed, lambda mask: False)
        if not (hidden & self._learning and journey.terms):
            return None
        found = self._found(journey.terms[0], stop, hidden, "partial")
        if adapted & self._learning:
            # With nothing else behind the cut, this is plain first-order meta-learning.
            found.severity = "note"
            return found if any(targets.intersection(user.inputs) for user in users) else None
        if journey.decoded:
            return None  # a perturbed input, as in adversarial training
        if not any(user.op.startswith(_COMPARES) for user in users):
            found.severity = "note"
        return found

    def _only_silent(self, entry: NodeId) -> bool:
        return all(self._nodes[cut].op in SILENT_CUTS for cut in self._nodes[entry].inputs)

    def _is_idle(self, term: NodeId, kind: str, added: bool) -> bool:
        """Whether it trains nothing, and is not the value half of a straight-through estimator.

        `added` says whether the loss also adds up what went into the stop.
        """
        graph, node = self._graph, self._nodes[term]
        if graph.reach[term] & self._applied or (node.kind != "op" and kind != "sample"):
            return False  # `dead_terms` judges the other constants
        return not (added and not graph.reach[term])

    def _found(self, term: NodeId, stop: NodeId, hidden: Mask, how: How) -> BlockedTerm:
        reach, params = self._graph.reach[term], self._run.sources.params
        missed = hidden & self._learning & (-1 if how == "partial" else ~reach)
        found = BlockedTerm(self._backward, self._name(term), stop, set(params(missed)), how)
        found.trains, found.behind = params(reach), params(hidden)
        return found

    def _name(self, term: NodeId) -> str:
        """The user's name for it, or for the nearest sum or multiple of it alone."""
        graph, node = self._graph, term
        while (name := given_name(graph.record, node)) is None:
            alone = (u for u in graph.users[node] if graph.reach[u] == graph.reach[term])
            if (above := next(alone, None)) is None:
                return describe(graph.record, node)
            node = above
        return name


def blocked_finding(run: DescribedRun, term: BlockedTerm, label: str, advice: str) -> Finding:
    """`label` and `advice` are the rule's words for the stop."""
    names, loss, site = (
        run.names(term.params),
        run.loss(term.backward),
        run.record.nodes[term.stop].site,
    )
    if term.how == "partial":
        through = run.names(term.behind)
        if trained := term.params & term.trains:
            message = (
                f"`{term.name}` trains {run.names(trained)} as if this derivative were a constant"
            )
        else:
            message = (
                f"`{term.name}` does not train {through}: this derivative counts as a constant"
            )
        seen = f"the derivative is taken through {through}, and enters the loss without its graph"
    else:
        within = "" if f"`{term.name}`" == loss else f", in {loss},"
        message = f"`{term.name}`{within} depends on {names} but does not train it"
        seen = f"only the rest of the loss gives gradient to {names}"
    evidence = [seen]
    if term.how == "unapplied" and term.trains:
        evidence.append(f"it reaches only {run.names(term.trains)}, and no step applies that")
    elsewhere = run.line(term.backward.site) != run.line(site)
    return Finding(
        severity=term.severity,
        message=message,
        help=advice,
        site=site,
        label=label,
        related=related((term.backward.site, "this term's gradient ends there")) * elsewhere,
        params=tuple(sorted(term.params)),
        evidence=tuple(evidence),
        step=term.backward.step,
    )
