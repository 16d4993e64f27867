"""A short way for calls that build no graph and come again and again, as in a rollout."""

import math
from collections import Counter
from collections.abc import Hashable
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradlab._capture.context import Context
from gradlab._capture.state.calls import GATHERS, LOOKS, Call
from gradlab._capture.state.marks import BatchMark, Marks
from gradlab._capture.torch_internals import SET_GRAD_ENABLED
from gradlab._trace.model import Node, NodeId, SiteId

MAX_CUTS = 32
_BLOCKS_IN_FULL = 16  # entries into one no_grad block, between two backward passes
_CALLS_IN_FULL = 128  # from one place outside any block
_CALLS_IN_ONE_BLOCK = 1024  # from one place, which a deep model's layers share
_ALWAYS_SHOWN = frozenset({"grad", "requires_grad_", "deepcopy", *GATHERS})
_NO_CUTS: frozenset[NodeId] = frozenset()
_PLAIN = frozenset(
    {Tensor, nn.Parameter, int, bool, slice, type(None), type(...), str, torch.dtype, torch.device}
)


class Block(NamedTuple):
    """A stretch of code that runs with grad disabled."""

    kind: str
    site: SiteId | None
    call: str | None = None  # the torch function that disabled it, if the user's code did not


class Repeats:
    """Passes on the `cuts`, `frozen` and `batch` of such a call's operands, and does no more.

    Its first runs have shown all else that a rule can use. One cut stands for each set of
    parameters that a block has used, so a long rollout adds no nodes.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._registry = context, context.registry
        self._entries: Counter[SiteId | None] = Counter()
        self._calls: Counter[tuple[Block | None, int, int]] = Counter()
        self._sites: dict[tuple[Block | None, int, int], SiteId | None] = {}
        self._cuts: dict[tuple[Block, frozenset[NodeId]], NodeId] = {}  # by the leaves behind
        self._leaves: dict[NodeId, tuple[Block, frozenset[NodeId]]] = {}
        self._results: dict[Hashable, frozenset[NodeId]] = {}  # of `_through`

    def forget(self) -> None:
        tables = self._entries, self._calls, self._sites, self._cuts, self._leaves, self._results
        for table in tables:
            table.clear()

    def enter(self, block: Block) -> None:
        self._entries[block.site] += 1

    def skim(self, call: Call, block: Block | None, caller: FrameType) -> bool:
        """False if the call has to be traced in full."""
        results = call.result if type(call.result) is tuple else (call.result,)
        if call.name in LOOKS:
            results = call.args[:1]  # which keeps its marks
        for result in results:
            if type(result) is not Tensor or result.requires_grad:
                return call.name == SET_GRAD_ENABLED
        if block is not None and self._entries[block.site] > _BLOCKS_IN_FULL:
            site = block.site
        else:
            place = block, id(caller.f_code), caller.f_lasti
            self._calls[place] += 1
            if self._calls[place] <= (_CALLS_IN_FULL if block is None else _CALLS_IN_ONE_BLOCK):
                return False
            site = self._sites.get(place) or self._sites.setdefault(
                place, self._context.sites.here()
            )
        if call.name in _ALWAYS_SHOWN or call.written():
            return False
        if not _PLAIN.issuperset(map(type, call.arguments())) and self._may_bring_back(
            call, caller
        ):
            return False
        inputs = call.inputs()
        if (passed := self._passed_on(call, inputs, block)) is None:
            return False
        (cuts, frozen, batch), now = passed, self._registry.clock.now
        for result in results:
            for operand in inputs:
                if operand is result:
                    break
            else:
                marks = Marks(site, now, cuts)
                marks.frozen, marks.batch, marks.skimmed = frozen, batch, True
                self._registry.marks.set(result, marks)
        return True

    def glance(self, call: Call, block: Block | None) -> None:
        """Pass on only the cuts, so that what is cached between steady steps keeps its sources."""
        if type(call.result) is not Tensor or call.result.requires_grad or call.written():
            return
        registry, inputs, cuts, leaves = self._registry, call.inputs(), _NO_CUTS, []
        for operand in inputs:
            if operand.requires_grad and registry.params.get(operand) is not None:
                leaves.append(self._context.graph.leaf(operand))
            elif (marks := registry.marks.get(operand)) is not None:
                cuts |= {cut for cut in marks.cuts if cut in registry.record.nodes}
        if leaves and not torch.is_grad_enabled():
            block = block or Block("no_grad", self._context.sites.here())  # inference mode has none
            cuts = self._through(block, cuts, leaves)
        if 0 < len(cuts) <= MAX_CUTS and not any(operand is call.result for operand in inputs):
            site = block.site if block is not None else self._context.sites.here()
            registry.marks.set(call.result, Marks(site, registry.clock.now, cuts, skimmed=True))

    def _may_bring_back(self, call: Call, caller: FrameType) -> bool:
        """Whether an argument may be a value that had left torch."""
        if not self._context.thread.loop.escapes.latest:
            return False
        for argument in call.arguments():
            if type(argument) is float:
                if math.isfinite(argument) and not any(
                    argument is c for c in caller.f_code.co_consts
                ):
                    return True
            elif isinstance(argument, list | tuple):
                if argument and type(argument[0]) not in _PLAIN:
                    return True
            elif type(argument) not in _PLAIN:
                return True
        return False

    def _passed_on(
        self, call: Call, inputs: list[Tensor], block: Block | None
    ) -> tuple[frozenset[NodeId], int, BatchMark | None] | None:
        """None if an operand has more to it."""
        registry, cuts, frozen, leaves, batch = self._registry, _NO_CUTS, 0, [], None
        for operand in inputs:
            marks = registry.marks.get(operand)
            if operand.requires_grad:
                tracked = registry.params.get(operand)
                if block is None or tracked is None or call.name in ("data", "detach"):
                    return None
                leaves.append(self._context.graph.leaf(operand))
            elif marks is None or not marks.is_plain:
                return None
            elif type(operand) is Tensor and marks.bit is None:
                if marks.cuts is not cuts and marks.cuts:
                    cuts = cuts | marks.cuts if cuts else marks.cuts
                frozen, batch = frozen | marks.frozen, marks.batch or batch
            elif marks.bit is None or call.name in ("data", "detach"):
                return None
            else:
                frozen |= 1 << marks.bit
        if leaves and block is not None:
            cuts = self._through(block, cuts, leaves)
        if len(cuts) > MAX_CUTS:
            cuts = frozenset(sorted(cuts)[-MAX_CUTS:])
        return cuts, frozen, batch

    def _through(
        self, block: Block, cuts: frozenset[NodeId], new: list[NodeId]
    ) -> frozenset[NodeId]:
        if (known := self._results.get(question := (block, cuts, *new))) is not None:
            return known
        own = [cut for cut in cuts & self._leaves.keys() if self._leaves[cut][0] == block]
        key = block, frozenset(new).union(*(self._leaves[cut][1] for cut in own))
        if (cut := self._cuts.get(key)) is None:
            node = Node("cut", block.kind, tuple(sorted(key[1])), block.site, call=block.call)
            cut = self._cuts[key] = self._context.graph.add(node)
            self._leaves[cut] = key
        return self._results.setdefault(question, cuts.difference(own) | {cut})
