"""The parameters behind each node. One sweep serves all the terms of an unrolled loop."""

import operator
from collections.abc import Iterable
from typing import NamedTuple

from gradlab._analysis.evidence import declared
from gradlab._analysis.graph import ops, walk
from gradlab._analysis.graph.ops import CHECKPOINT, COMPILED
from gradlab._analysis.graph.param_set import ParamNumbers, ParamSet
from gradlab._analysis.memo import once
from gradlab._trace.model import NodeId
from gradlab._trace.record import Record


class Sources(NamedTuple):
    """The parameters that a node's value came from, by how its gradient can get back to them."""

    sure: ParamSet  # gradient has a path to them, all of which was recorded
    linked: ParamSet  # those, and any behind a compiled region or a reentrant checkpoint
    live: ParamSet  # the linked ones, but for those behind a derivative that is always zero
    shaping: ParamSet  # the value came from them, also across cuts
    frozen: ParamSet  # it came from them while they were frozen
    blocked: ParamSet  # of a cut: those that gradient would reach if it let it through
    compiled: bool = False  # gradient passes through a compiled region
    checkpoint: bool = False


class SourceIndex:
    """Works out the sources of a record's nodes on demand, each once."""

    def __init__(self, record: Record) -> None:
        self._nodes = record.nodes
        self._known: dict[NodeId, Sources] = {}
        self.empty = none = ParamSet(ParamNumbers())  # `empty | params` makes a set of them
        self._no_sources = Sources(none, none, none, none, none, none)

    def reached(self, *roots: NodeId) -> ParamSet:
        """The parameters that gradient from these nodes has a path to."""
        return self.of(roots).linked

    def behind(self, stop: NodeId) -> ParamSet:
        """Those that it would reach if this cut, or this operation, let it through."""
        sources = self.of([stop])
        return sources.linked | sources.blocked

    def of(self, roots: Iterable[NodeId]) -> Sources:
        roots = list(roots)
        if new := [key for key in roots if key not in self._known]:
            with declared(None):  # it reads the kind `frozen` too, which only the routes use
                for key in sorted(walk(new, through=self._unknown_inputs)):  # inputs first
                    self._known[key] = self._derive(key)
        return self._joined(roots)

    def _unknown_inputs(self, key: NodeId) -> list[NodeId]:
        return [source for source in self._nodes[key].inputs if source not in self._known]

    def _derive(self, key: NodeId) -> Sources:
        node, none = self._nodes[key], self.empty
        below = self._joined(node.inputs)
        if node.frozen:
            below = below._replace(frozen=below.frozen | node.frozen)
        if node.kind != "op":
            own = none if node.param is None else none | [node.param]
            blocked = below.linked | below.blocked if node.kind == "cut" else none
            return Sources(own, own, own, below.shaping | own, below.frozen, blocked)
        if node.op == COMPILED:
            below = below._replace(sure=none, compiled=True)
        elif node.op == CHECKPOINT:
            below = below._replace(sure=none, checkpoint=True)
        elif ops.kind(node) in ops.FLAT:
            below = below._replace(live=none)
        return below._replace(blocked=none) if below.blocked else below

    def _joined(self, keys: Iterable[NodeId]) -> Sources:
        joined = self._no_sources
        for key in keys:
            other = self._known[key]
            if joined is self._no_sources:
                joined = other
            elif other is not joined and other is not self._no_sources:
                joined = Sources._make(map(operator.or_, joined, other))
        return joined


@once
def source_index(record: Record) -> SourceIndex:
    return SourceIndex(record)
