"""Follows a value whose gradient is stopped through one pass's graph, to the terms that use it.

A stop is a cut, or an operation whose derivative is always zero. Its source is what went into it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gradlab._analysis.facts import Facts
from gradlab._analysis.graph import SILENT_CUTS, graph_of, is_reshape, ops, users_in, walk
from gradlab._analysis.graph.linear_form import linear_form_of
from gradlab._analysis.graph.param_set import ParamSet
from gradlab._analysis.memo import once
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId


@dataclass
class Dependents:
    """The nodes that were computed from a stopped value."""

    carriers: set[NodeId]  # computed from it, and not from its source as well
    decoded: set[NodeId] = field(default_factory=set)  # the carriers at or after a trained layer
    merges: list[NodeId] = field(default_factory=list)  # computed from a carrier and the source
    terms: list[NodeId] = field(default_factory=list)  # the carriers that the loss adds up


class PassGraph:
    """One backward pass's graph, to be read from its stops towards the loss."""

    def __init__(self, run: Facts, backward: Backward) -> None:
        self.nodes, self.users = run.record.nodes, users_in(run.record, backward)
        self.summed = linear_form_of(run.record, backward).summed
        self._sources, self._roots = run.sources, backward.roots
        self._order = sorted(graph_of(run.record, backward))
        self._weights: set[NodeId] = set()  # the trained parameters, also transposed or cast
        stepped, owners = run.stepped, run.owners
        for key in self._order:
            node = self.nodes[key]
            is_trained = node.param in stepped or node.param in owners
            if is_trained or (self._weights.issuperset(node.inputs) and is_reshape(node)):
                self._weights.add(key)

    def reach(self, key: NodeId) -> ParamSet:
        """The parameters that the node can send a gradient that is not zero."""
        return self._sources.of([key]).live

    def sources(self, stops: Iterable[NodeId]) -> set[NodeId]:
        """The tensors with a graph that went into these stops."""
        nodes = self.nodes
        direct = (source for stop in stops for source in nodes[stop].inputs)
        found = walk(direct, lambda key: nodes[key].inputs if nodes[key].kind == "cut" else ())
        return {key for key in found if nodes[key].kind in ("op", "leaf")}

    def follow(
        self, entries: Iterable[NodeId], is_source: Callable[[ParamSet], bool]
    ) -> Dependents:
        """What is computed from the `entries`, the nodes by which a stopped value comes in.

        `is_source` is given the parameters behind another operand, and says whether that operand
        is the value's own source, as `dist` is in `dist.log_prob(sample)`.
        """
        entries = set(entries)
        found = Dependents(set(entries))
        for key in self._order:
            inputs = self.nodes[key].inputs
            carried = found.carriers.intersection(inputs)
            if key in entries or not carried or carried <= self.summed:
                continue
            others = set(inputs) - carried
            weights = others & self._weights
            # A codebook helps to choose its entry, and yet looking that up is no way back.
            met = others - weights if carried <= entries else others
            if any(is_source(self._reach_if_attached(other)) for other in met):
                found.merges.append(key)
                continue
            found.carriers.add(key)
            if weights or carried & found.decoded:
                found.decoded.add(key)
        found.terms = sorted(found.carriers & self.summed)
        return found

    def factors_on(self, merges: list[NodeId], stops: set[NodeId]) -> frozenset[float] | None:
        """The numbers that multiply the merges, such as a sample's log-probability.

        None if a factor is a batch of numbers or depends on the sample, as a reward would.
        """
        if not merges:
            return frozenset()
        scored, sampled, factors = set(merges), self._computed_from(stops), set()
        for key in self._order:
            node = self.nodes[key]
            if scored.isdisjoint(node.inputs):
                continue
            scored.add(key)
            if ops.kind(node) in ("Mul", "Dot"):
                factor = node.weights[0] if node.weights else 1.0
                if (set(node.inputs) - scored) & sampled or math.isnan(factor):
                    return None
                factors.add(factor)
        return frozenset(factors)

    def _computed_from(self, stops: set[NodeId]) -> set[NodeId]:
        """The stops, and all that their values went into on the way to the loss, across cuts."""
        nodes, first, found = self.nodes, min(stops), set(stops)
        later = walk(self._roots, lambda key: (i for i in nodes[key].inputs if i > first))
        for key in sorted(later):
            if not found.isdisjoint(nodes[key].inputs):
                found.add(key)
        return found

    def _reach_if_attached(self, key: NodeId) -> ParamSet:
        """What it reaches, or would if the user had not asked for it to be cut."""
        node, reach = self.nodes[key], self.reach(key)
        if node.kind == "value":
            for cut in node.inputs:
                if self.nodes[cut].op not in SILENT_CUTS:
                    reach |= self._sources.behind(cut)
        return reach


@once
def stops_of(run: Facts, backward: Backward) -> dict[NodeId, list[NodeId]]:
    """Each stop of the pass, with the nodes by which its value enters the graph."""
    nodes, entries = run.record.nodes, defaultdict(list)
    graph = sorted(graph_of(run.record, backward))
    inputs = (i for key in graph if nodes[key].kind == "op" for i in nodes[key].inputs)
    for key in dict.fromkeys(inputs):
        node = nodes[key]
        if node.kind != "op":
            for cut in node.inputs:
                entries[cut].append(key)
        elif ops.kind(node) in ops.FLAT:
            entries[key].append(key)
    return entries
