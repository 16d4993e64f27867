"""The parameters behind each node. One sweep serves all the terms of an unrolled loop."""

from collections.abc import Iterable
from typing import NamedTuple

from gradlab._trace.model import NodeId, ParamId
from gradlab._trace.record import Record

COMPILED, CHECKPOINT = "CompiledFunctionBackward", "CheckpointFunctionBackward"


class Sources(NamedTuple):
    """Sets of parameters, as bits by their ids."""

    sure: int = 0  # gradient has a path to them that is in plain sight
    linked: int = 0  # or one through a compiled region or a reentrant checkpoint
    shaping: int = 0  # the value came from them, also across cuts
    frozen: int = 0  # it came from them while they were frozen
    compiled: bool = False  # gradient passes through a compiled region
    checkpoint: bool = False


class SourceIndex:
    """Works out the sources of a record's nodes on demand, each once."""

    def __init__(self, record: Record) -> None:
        self._nodes = record.nodes
        self._known: dict[NodeId, Sources] = {}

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
        frozen = below.frozen | bits(node.frozen)
        if node.kind != "op":
            own = 0 if node.param is None else 1 << node.param
            return Sources(own, own, below.shaping | own, frozen)
        return Sources(
            0 if node.op in (COMPILED, CHECKPOINT) else below.sure,
            below.linked,
            below.shaping,
            frozen,
            below.compiled or node.op == COMPILED,
            below.checkpoint or node.op == CHECKPOINT,
        )

    def _joined(self, keys: Iterable[NodeId]) -> Sources:
        found = [self._known[key] for key in keys]
        joined = found.pop() if found else Sources()
        for other in found:
            joined = Sources._make(a | b for a, b in zip(joined, other, strict=True))
        return joined


def bits(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in set(numbers))


def members(mask: int) -> set[ParamId]:
    found = set()
    while mask:
        found.add(ParamId(top := mask.bit_length() - 1))
        mask ^= 1 << top
    return found
