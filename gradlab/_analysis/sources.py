"""The parameters behind each node. One sweep serves all the terms of an unrolled loop."""

import operator
import re
from collections.abc import Iterable
from typing import NamedTuple

from gradlab._analysis.memo import once
from gradlab._trace.model import NodeId, ParamId
from gradlab._trace.record import Record

COMPILED, CHECKPOINT = "CompiledFunctionBackward", "CheckpointFunctionBackward"


class Sources(NamedTuple):
    """Sets of parameters, as the masks of one `SourceIndex`."""

    sure: int = 0  # gradient has a path to them that is in plain sight
    linked: int = 0  # or one through a compiled region or a reentrant checkpoint
    shaping: int = 0  # the value came from them, also across cuts
    frozen: int = 0  # it came from them while they were frozen
    blocked: int = 0  # of a cut: those that gradient would reach if it let it through
    compiled: bool = False  # gradient passes through a compiled region
    checkpoint: bool = False


class SourceIndex:
    """Works out the sources of a record's nodes on demand, each once."""

    def __init__(self, record: Record) -> None:
        self._nodes = record.nodes
        self._known: dict[NodeId, Sources] = {}
        # Numbered as they come up, since the ids of a run that builds many models are large.
        self._bits: dict[ParamId, int] = {}
        self._numbered: list[ParamId] = []
        self._sets: dict[int, frozenset[ParamId]] = {}

    def mask(self, params: Iterable[ParamId]) -> int:
        mask = 0
        for param in params:
            if param not in self._bits:
                self._bits[param] = len(self._numbered)
                self._numbered.append(param)
            mask |= 1 << self._bits[param]
        return mask

    def params(self, mask: int) -> frozenset[ParamId]:
        if mask not in self._sets:
            self._sets[mask] = frozenset(self._numbered[bit] for bit in members(mask))
        return self._sets[mask]

    def reached(self, roots: Iterable[NodeId]) -> frozenset[ParamId]:
        """The parameters that gradient from these nodes has a path to."""
        return self.params(self.of(roots).linked)

    def behind(self, stop: NodeId) -> int:
        """Those that it would reach if this cut, or this operation, let it through."""
        sources = self.of([stop])
        return sources.linked | sources.blocked

    def of(self, roots: Iterable[NodeId]) -> Sources:
        roots = list(roots)
        pending = roots.copy()
        while pending:
            if (key := pending[-1]) in self._known:
                pending.pop()
            elif waiting := [i for i in self._nodes[key].inputs if i not in self._known]:
                pending += waiting
            else:
                self._known[key] = self._derive(key)
        return self._joined(roots)

    def _derive(self, key: NodeId) -> Sources:
        node = self._nodes[key]
        below = self._joined(node.inputs)
        frozen = below.frozen | self.mask(node.frozen)
        if node.kind != "op":
            own = 0 if node.param is None else self.mask([node.param])
            blocked = below.linked | below.blocked if node.kind == "cut" else 0
            return Sources(own, own, below.shaping | own, frozen, blocked)
        derived = Sources(
            0 if node.op in (COMPILED, CHECKPOINT) else below.sure,
            below.linked,
            below.shaping,
            frozen,
            0,
            below.compiled or node.op == COMPILED,
            below.checkpoint or node.op == CHECKPOINT,
        )
        return below if derived == below else derived

    def _joined(self, keys: Iterable[NodeId]) -> Sources:
        found = [self._known[key] for key in keys]
        joined = found.pop() if found else Sources()
        for other in found:
            if other != joined:
                joined = Sources._make(map(operator.or_, joined, other))
        return joined


@once
def source_index(record: Record) -> SourceIndex:
    return SourceIndex(record)


def members(mask: int) -> list[int]:
    """The places of the bits that are set."""
    digits = f"{mask:b}"
    return [len(digits) - found.end() for found in re.finditer("1", digits)]
