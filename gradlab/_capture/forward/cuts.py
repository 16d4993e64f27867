"""Records the places where a value goes on without its graph."""

import os
import sys
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from gradlab._analysis.graph import SILENT_CUTS
from gradlab._capture.context import Context
from gradlab._capture.source import replicas
from gradlab._capture.source.attributes import stored
from gradlab._capture.state.graph import grad_fn, shape_of
from gradlab._capture.torch_internals import base_of
from gradlab._trace.model import Node, NodeId, SiteId

CutSet = frozenset[NodeId]
NO_CUTS: CutSet = frozenset()
_MOST = 32  # behind one value
_CHECKPOINT_FORWARD = CheckpointFunction.forward.__code__
_DISTRIBUTIONS = os.path.dirname(torch.distributions.__file__)


class Block(NamedTuple):
    """A stretch of code that runs with grad disabled."""

    kind: str
    site: SiteId | None
    call: str | None = None  # the torch function that disabled it, if the user's code did not


class _PerThread(threading.local):
    """The grad mode is each thread's own."""

    block: Block | None = None  # the one that is open
    closed: Sequence[Any] = ()  # the frames of a library's that the block's site leaves out
    has_set_mode = False


class Cuts:
    """Adds the "cut" nodes, and says which of them a result's value came through.

    Until the next backward pass or update, one cut stands for each set of sources that a block
    has used. So a long rollout adds no nodes.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._registry, self._nodes = context, context.registry, context.record.nodes
        self.here = _PerThread()
        self._around_replicas: Block | None = None  # the one that was last open outside a replica
        self.forget()

    def forget(self) -> None:
        self._bits: dict[NodeId, int] = {}  # sets of sources are integers, with a bit for each
        self._sources: dict[NodeId, int] = {}  # by a block's cut
        self._by_sources: dict[tuple[str, SiteId | None, int], NodeId] = {}
        self._asked: dict[NodeId, NodeId] = {}

    def set_grad_enabled(self, enabled: bool) -> None:
        """Called just before the mode changes."""
        here, in_replica = self.here, replicas.waiting.frame is not None
        if in_replica and not here.has_set_mode:  # its thread begins by taking over the mode
            here.block, here.has_set_mode = None if enabled else self._around_replicas, True
        elif enabled or torch.is_grad_enabled():
            here.block = None
        if not enabled and here.block is None:
            here.block = _open_block(self._context.sites.here())
            here.closed = self._context.sites.closed_frames()
        if not in_replica:
            self._around_replicas = here.block

    def inherited(self, inputs: list[Tensor]) -> CutSet:
        cuts = NO_CUTS
        for tensor in inputs:
            marks = self._registry.marks.get(tensor)
            if marks is not None and marks.cuts and grad_fn(tensor) is None:
                cuts |= marks.cuts
        return cuts

    def behind(
        self,
        inputs: list[Tensor],
        kind: str,
        site: SiteId | None,
        call: str | None = None,
        cuts: CutSet | None = None,
    ) -> CutSet:
        """Those of a result with no graph: the inherited `cuts`, and this call if it is one."""
        cuts = self.inherited(inputs) if cuts is None else cuts
        if sources := [t for t in inputs if t.requires_grad and not _is_ungraphed_view(t)]:
            nodes = tuple(self._context.graph.node_of(tensor, site) for tensor in sources)
            module, shape = self._registry.current_module(), shape_of(sources[0])
            if kind == "grad":
                site = self._context.sites.of_argument(site, "create_graph")
            node = Node("cut", kind, nodes, site, module, shape, call=call)
            if torch.is_grad_enabled():
                cuts |= {self._context.graph.add(node)}
            else:
                cuts = self._in_block(node, cuts)
        return cuts if len(cuts) <= _MOST else frozenset(sorted(cuts)[-_MOST:])

    def asked_for(self, cuts: CutSet) -> CutSet:
        """Silent cuts as they are for a value that the user goes on to take out of the graph."""
        for cut in cuts - self._asked.keys():
            node = self._nodes.get(cut)
            if node is not None and not node.asked and node.op in SILENT_CUTS:
                self._asked[cut] = self._context.graph.add(replace(node, asked=True))
        return frozenset(self._asked.get(cut, cut) for cut in cuts)

    def _in_block(self, node: Node, cuts: CutSet) -> CutSet:
        """The block's earlier cuts become the new one's inputs, and give way to it."""
        block, nodes = self.here.block, self._nodes
        if block is not None and self.here.closed:
            site = self._context.sites.reopened(block.site, self.here.closed, node.site)
            if site != block.site:
                block = block._replace(site=site)
                self.here.block, self.here.closed = block, ()
        node.op, node.site, opener = block or ("no_grad", node.site, None)
        node.call = opener or node.call
        own = {c for c in cuts if c in nodes and nodes[c].op == node.op}
        own = {c for c in own if block is None or nodes[c].site == node.site}
        node.inputs += tuple(sorted(own))
        sources = 0
        for source in node.inputs:
            sources |= self._sources.get(source) or 1 << self._bits.setdefault(
                source, len(self._bits)
            )
        if (cut := self._by_sources.get(key := (node.op, node.site, sources))) not in nodes:
            cut = self._by_sources[key] = self._context.graph.add(node)
            self._sources[cut] = sources
        assert cut is not None
        return cuts - own | {cut}


def _open_block(site: SiteId | None) -> Block:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code is _CHECKPOINT_FORWARD:
            return Block("checkpoint", site)
        if code.co_name == "sample" and code.co_filename.startswith(_DISTRIBUTIONS):
            smooth = stored(frame.f_locals.get("self"), "has_rsample") is True
            return Block("sample" if smooth else "draw", site, "sample")
        frame = frame.f_back
    return Block("no_grad", site)


def _is_ungraphed_view(tensor: Tensor) -> bool:
    """A view made under no_grad claims to require grad, but has no graph."""
    base = base_of(tensor)
    return base is not None and grad_fn(tensor) is None and base.requires_grad
