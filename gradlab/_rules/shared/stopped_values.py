"""Follows a value whose gradient is stopped through one pass's graph, to the terms that use it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gradlab._analysis.facts import Facts
from gradlab._analysis.graph import SILENT_CUTS, graph_of
from gradlab._analysis.memo import once
from gradlab._rules.shared.dead_terms import summed_nodes
from gradlab._trace.events import Backward
from gradlab._trace.model import Node, NodeId, ParamId

# Autograd has a node for these, and it passes on only zeros, whatever its input.
FLAT = tuple(
    f"{name}Backward"
    for name in ("Normal", "Bernoulli", "Poisson", "Round", "Floor", "Ceil", "Sign", "Trunc")
)
_RESHAPES = ("TBack", "Transpose", "Permute", "View", "Reshape", "Expand", "ToCopy", "Unsqueeze")

Mask = int  # a set of parameters, as the run's `sources` number them


@dataclass
class Journey:
    """Where a stopped value goes."""

    carriers: set[NodeId] = field(default_factory=set)  # computed from it, and not from its source
    decoded: set[NodeId] = field(default_factory=set)  # those that weights were applied to
    merges: list[NodeId] = field(default_factory=list)  # where it meets its source again
    terms: list[NodeId] = field(default_factory=list)  # the carriers that the loss adds up


class PassGraph:
    """One backward pass's graph, with the parameters that each node can send gradient to."""

    def __init__(self, run: Facts, backward: Backward) -> None:
        self.record, self.nodes, self.backward = run.record, run.record.nodes, backward
        self.hidden_by = run.sources.behind
        self.summed = summed_nodes(run, backward)
        self.order = sorted(graph_of(run.record, backward))
        self.users: dict[NodeId, list[NodeId]] = defaultdict(list)
        self.reach: dict[NodeId, Mask] = defaultdict(int)
        self.leaves: dict[ParamId, list[NodeId]] = defaultdict(list)
        self._weights: set[NodeId] = set()
        for key in self.order:
            node = self.nodes[key]
            if node.param is not None:
                self.leaves[node.param].append(key)
                self.reach[key] = run.sources.mask([node.param])
                if node.param in run.stepped or node.param in run.owners:
                    self._weights.add(key)
            for source in node.inputs if node.kind == "op" else ():
                self.users[source].append(key)
                self.reach[key] |= 0 if node.op.startswith(FLAT) else self.reach[source]
            if node.op.startswith(_RESHAPES) and self._weights.issuperset(node.inputs):
                self._weights.add(key)

    def entries(self) -> dict[NodeId, list[NodeId]]:
        """Each cut or flat operation, with the nodes by which its value enters the graph."""
        entries = defaultdict(list)
        for key in self.users:
            node = self.nodes[key]
            for stop in node.inputs if node.kind != "op" else [key] * node.op.startswith(FLAT):
                entries[stop].append(key)
        return entries

    def sources(self, stops: Iterable[NodeId]) -> set[NodeId]:
        """The tensors with a graph that went into these stops."""
        found, pending = set(), list(stops)
        while pending:
            for source in self.nodes[pending.pop()].inputs:
                if source not in found and self.nodes[source].kind == "cut":
                    pending.append(source)
                found.add(source)
        return {source for source in found if self.nodes[source].kind in ("op", "leaf")}

    def follow(self, entries: Iterable[NodeId], is_source: Callable[[Mask], bool]) -> Journey:
        """`is_source` says, of what another operand reaches, whether that operand is the source."""
        entries = set(entries)
        journey = Journey(set(entries))
        for key in self.order:
            inputs = self.nodes[key].inputs
            carried = journey.carriers.intersection(inputs)
            if key in entries or not carried or carried <= self.summed:
                continue
            others = set(inputs) - carried
            weights = others & self._weights
            # A codebook helps to choose its entry, and yet looking that up is no way back.
            met = others - weights if carried <= entries else others
            if any(is_source(self._stands_for(other)) for other in met):
                journey.merges.append(key)
                continue
            journey.carriers.add(key)
            if weights or carried & journey.decoded:
                journey.decoded.add(key)
        journey.terms = sorted(journey.carriers & self.summed)
        return journey

    def factors_of_merges(self, journey: Journey, stops: set[NodeId]) -> frozenset[float] | None:
        """The numbers that multiply the merges, such as a sample's log-probability.

        None if a factor is a batch of numbers or depends on the sample, as a reward would.
        """
        scored, factors = set(journey.merges), set()
        sampled = self._computed_from(stops)
        for key in self.order:
            node = self.nodes[key]
            if scored.isdisjoint(node.inputs):
                continue
            scored.add(key)
            if node.op.startswith(("Mul", "Dot")):
                if (set(node.inputs) - scored) & sampled or math.isnan(_factor(node)):
                    return None
                factors.add(_factor(node))
        return frozenset(factors)

    def _computed_from(self, stops: set[NodeId]) -> set[NodeId]:
        """The stops, and all that their values went into on the way to the loss."""
        first, found = min(stops), set(stops)
        later = set(self.backward.roots)
        pending = list(later)
        while pending:
            new = {key for key in self.nodes[pending.pop()].inputs if key > first} - later
            later |= new
            pending += new
        for key in sorted(later):
            if not found.isdisjoint(self.nodes[key].inputs):
                found.add(key)
        return found

    def _stands_for(self, key: NodeId) -> Mask:
        """What it reaches, or would if the user had not asked for it to be cut."""
        node, mask = self.nodes[key], self.reach[key]
        for cut in node.inputs if node.kind == "value" else ():
            if self.nodes[cut].op not in SILENT_CUTS:
                mask |= self.hidden_by(cut)
        return mask


@once
def pass_graph(run: Facts, backward: Backward) -> PassGraph:
    return PassGraph(run, backward)


def _factor(product: Node) -> float:
    return product.weights[0] if product.weights else 1.0
