"""Turns torch calls into graph nodes, and follows values across the places that cut the graph."""

import math
import os
import sys
import threading
from types import FrameType
from typing import Any, TypeGuard

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from gradlab._analysis.graph import SILENT_CUTS
from gradlab._capture.context import Observer
from gradlab._capture.forward.repeats import MAX_CUTS, Block, Repeats
from gradlab._capture.forward.term_weights import coefficients, note_elements
from gradlab._capture.hooks import BackwardPass, Output, Update
from gradlab._capture.source.attributes import stored
from gradlab._capture.state.calls import ESCAPES, GATHERS, Call, tensors_in
from gradlab._capture.state.graph import edges_of, grad_fn, shape_of
from gradlab._capture.state.marks import Operand
from gradlab._capture.torch_internals import base_of
from gradlab._trace.model import Node, NodeId, SiteId

_NO_CUTS: frozenset[NodeId] = frozenset()
_CHECKPOINT_FORWARD = CheckpointFunction.forward.__code__
_DISTRIBUTIONS = os.path.dirname(torch.distributions.__file__)


class _PerThread(threading.local):
    """The grad mode is each thread's own."""

    no_grad: Block | None = None  # the one that is open


class Tracer(Observer):
    """Gives each traced call its node, or its cut, and shows its outputs to the evidence.

    It writes the `cuts` and the `site` of a tensor's marks.
    """

    traced_only = True

    def install(self, module: Any) -> None:
        context = self.context
        self._registry, self._record = context.registry, context.record
        self._sites, self._graph, self._thread = context.sites, context.graph, context.thread
        self._here, self._repeats = _PerThread(), Repeats(context)

    def skim(self, call: Call, caller: FrameType) -> bool:
        return self._repeats.skim(call, self._here.no_grad, caller)

    def on_glance(self, call: Call) -> None:
        if not self.context.traced:
            self._repeats.glance(call, self._here.no_grad)

    def on_backward(self, backward: BackwardPass) -> None:
        self._repeats.forget()

    def on_step(self, update: Update) -> None:
        self._repeats.forget()

    def before_call(self, call: Call) -> None:
        if call.name == "detach_":
            if grad_fn(tensor := call.args[0]) is not None:  # which it is about to erase
                cuts = self._cuts_through([tensor], _NO_CUTS, "detach", self._sites.here())
                self._registry.marks_of(tensor).cuts = cuts
            return
        enabled = call.args[0]
        if enabled or torch.is_grad_enabled():
            self._here.no_grad = None
        if not enabled and self._here.no_grad is None:
            self._here.no_grad = _open_block(self._sites.here())
            self._repeats.enter(self._here.no_grad)

    def after_call(self, call: Call) -> None:
        loop = self._thread.loop
        if loop.open_step is not None and loop.open_step.caller() is not None:
            return
        if call.name in ("requires_grad", "requires_grad_") and self._is_prepared(call.args[0]):
            self._registry.marks_of(call.args[0]).cuts = _NO_CUTS
        if call.access == "__set__" or (call.access and call.name == "grad"):
            loop.edits.attribute(call)
            computed = call.name == "data" and grad_fn(call.args[1]) is not None
            if computed and not self._is_prepared(call.args[0]):
                self._cut_into([call.args[0]], call.args[1], "data")
            return
        if call.name in GATHERS and len(call.args) > 1:
            self._cut_into(tensors_in(call.args[:1]), call.args[1], "gather")
            return
        if call.name == "deepcopy":
            # A copy that is older than the training is a model of its own.
            if (original := self._registry.find(call.args[0])) is not None and original.stepped:
                self._cut_into([call.result], call.args[0], "deepcopy")
            return
        written = call.written()
        outputs = written or tensors_in((call.result,))
        if not outputs and call.name not in ESCAPES:
            return
        site = self._sites.here()
        inputs = call.inputs()
        if any(map(nn.parameter.is_lazy, (*inputs, *outputs))):
            return  # it has no values yet
        loop.edits.call(call, inputs, written, outputs, site)
        for tensor in written:
            for hook in self.context.hooks.on_write:
                hook(call, tensor, site)
        if call.name in ESCAPES:
            cuts = self._cuts_through(inputs, self._cuts_in(inputs), ESCAPES[call.name], site)
            if cuts and site is not None:
                loop.escapes.leave(site, call.result).cuts |= frozenset(map(self._asked_for, cuts))
            return
        marks_of, over_lists = self._registry.marks.get, call.is_over_lists
        operands = [(tensor, marks_of(tensor)) for tensor in inputs]
        for position, output in enumerate(outputs):
            if over_lists:
                operands = [(tensor, marks_of(tensor)) for tensor in call.inputs_at(position)]
            if not written and any(output is tensor for tensor, _ in operands):
                self._note_unchanged(call, output, site)
            elif not (written and output.requires_grad and grad_fn(output) is None):
                self._follow(call, operands, output, site, bool(written))

    def _cut_into(self, targets: list[Tensor], source: Tensor, kind: str) -> None:
        """The targets have taken the source's numbers, and left its graph behind."""
        site = self._sites.here()
        cuts = self._cuts_through([source], self._cuts_in([source]), kind, site)
        for target in targets if cuts else ():
            marks = self._registry.marks_of(target)
            marks.cuts, marks.node = cuts, None
            marks.site = site if marks.site is None or kind == "gather" else marks.site
            if (base := base_of(target)) is not None and kind == "gather":
                self._registry.marks_of(base).cuts |= cuts
            if (tracked := self._registry.find(target)) is not None:
                tracked.leaf = None

    def _is_prepared(self, tensor: Tensor) -> bool:
        """Whether it is a Parameter frozen before training. Where its values came from is past."""
        loop = self._thread.loop
        begun = loop.doing is not None or self._registry.current_module() is not None
        return isinstance(tensor, nn.Parameter) and not begun and not tensor.requires_grad

    def _note_unchanged(self, call: Call, tensor: Tensor, site: SiteId | None) -> None:
        if call.name == "requires_grad_" and grad_fn(tensor) is None:
            marks = self._registry.marks_of(tensor)
            marks.cuts = marks.cuts or self._returning(tensor, site)
            if marks.site is None:
                marks.site, marks.time = site, self._registry.clock.now

    def _follow(
        self,
        call: Call,
        operands: list[Operand],
        output: Tensor,
        site: SiteId | None,
        in_place: bool,
    ) -> None:
        inputs = [tensor for tensor, _ in operands]
        marks, node = self._registry.marks_of(output), None
        if grad_fn(output) is not None:
            node = self._record.nodes[self._add_op(call, inputs, output, site, in_place)]
            node.reduction = node.reduction or call.reduction()
        shown = Output(output, marks, node, call, operands, site, in_place)
        for hook in self.context.hooks.on_output:
            hook(shown)

        if node is not None or (
            isinstance(output, nn.Parameter) and self._copies_weights(inputs, in_place)
        ):
            marks.cuts = _NO_CUTS
        else:
            cuts = self._cuts_in(inputs)
            for argument in call.arguments():
                cuts |= self._returning(argument, site)
            marks.cuts = self._cuts_through(inputs, cuts, call.cut_kind(output), site, call.name)
            if call.name in ("detach", "data"):
                marks.cuts = frozenset(map(self._asked_for, marks.cuts))
            if in_place and marks.cuts and (base := base_of(output)) is not None:
                self._registry.marks_of(base).cuts |= marks.cuts
        marks.site, marks.time, marks.node = site, self._registry.clock.now, None

    def _asked_for(self, cut: NodeId) -> NodeId:
        """A silent cut as it is for a value that the user goes on to take out of the graph."""
        node = self._record.nodes.get(cut)
        if node is None or node.asked or node.op not in SILENT_CUTS:
            return cut
        return self._graph.add(replace(node, asked=True))

    def _copies_weights(self, inputs: list[Tensor], in_place: bool) -> bool:
        """Whether a Parameter is being initialized, loaded or copied, and not made in a forward."""
        if in_place:
            return True
        computed = any(grad_fn(tensor) is not None for tensor in inputs)
        return not computed and self._registry.current_module() is None

    def _add_op(
        self, call: Call, inputs: list[Tensor], output: Tensor, site: SiteId | None, in_place: bool
    ) -> NodeId:
        graph, live = self._graph, grad_fn(output)
        assert live is not None
        known = graph.id_of(live)
        if known is not None:
            return known
        module = self._registry.current_module()
        if call.is_over_lists:  # its results may share one node
            inputs = call.inputs()
        for tensor in inputs:
            if grad_fn(tensor) is not None and tensor is not output:
                graph.node_of(tensor, site)

        edges = edges_of(live)
        single = all(edge is None or graph.id_of(edge) is not None for edge in edges)
        linear = coefficients(live, call.operands(), call.kwargs, output) if single else None
        if linear is None or len(edges) > len(linear):
            others = [a for a in call.arguments() if isinstance(a, float)]
            found = (self._value_node(a, site) for a in (*inputs, *others))
            return graph.copy(live, site, module, call.name, tuple(v for v in found if v))

        weights, values = [], []
        for position, (operand, weight) in enumerate(linear):
            if position < len(edges) and edges[position] is not None:
                weights.append(weight)
            elif value := self._value_node(operand, site, in_place and operand is output):
                values.append((value, weight))
            elif not math.isnan(weight) and self._is_frozen_term(operand):
                values.append((graph.node_of(operand), weight))
        node = graph.copy(live, site, module, call.name, tuple(value for value, _ in values))
        self._record.nodes[node].weights = (*weights, *(weight for _, weight in values))
        note_elements(self._record.nodes[node], live, call.operands())
        return node

    def _is_frozen_term(self, operand: object) -> TypeGuard[Tensor]:
        """Whether it is one number that frozen parameters gave, and so may be a loss."""
        if not isinstance(operand, Tensor) or operand.requires_grad or operand.dim():
            return False
        marks = self._registry.marks.get(operand)
        return marks is not None and bool(marks.frozen)

    def _value_node(
        self, operand: object, site: SiteId | None, overwritten: bool = False
    ) -> NodeId | None:
        """A node for an operand that has no graph, if its value came through a cut."""
        if isinstance(operand, Tensor):
            marks = self._registry.marks.get(operand)
            if overwritten and marks is not None and marks.cuts:
                return self._graph.value(marks.cuts, marks.site, operand)
            if operand.requires_grad:
                return None
            if marks is not None and marks.cuts:
                return self._graph.node_of(operand)
        cuts = self._returning(operand, site)
        if not cuts:
            return None
        newest = self._record.nodes.get(max(cuts))
        return self._graph.value(cuts, newest.site if newest else site, operand)

    def _cuts_in(self, inputs: list[Tensor]) -> frozenset[NodeId]:
        cuts = _NO_CUTS
        for tensor in inputs:
            marks = self._registry.marks.get(tensor)
            if marks is not None and marks.cuts and grad_fn(tensor) is None:
                cuts |= marks.cuts
        return cuts

    def _returning(self, operand: object, site: SiteId | None) -> frozenset[NodeId]:
        """The cuts behind an operand that may have been outside torch."""
        escapes = self._thread.loop.escapes.entering(operand, site)
        return _NO_CUTS.union(*(escape.cuts for escape in escapes))

    def _cuts_through(
        self,
        inputs: list[Tensor],
        cuts: frozenset[NodeId],
        kind: str,
        site: SiteId | None,
        call: str | None = None,
    ) -> frozenset[NodeId]:
        """The cuts behind a result with no graph: those inherited, and this call if it is one."""
        sources = [t for t in inputs if t.requires_grad and not _is_ungraphed_view(t)]
        if sources:
            nodes = self._record.nodes
            module = self._registry.current_module()
            behind = tuple(self._graph.node_of(tensor, site) for tensor in sources)
            if not torch.is_grad_enabled():
                kind, site, opener = self._here.no_grad or ("no_grad", site, None)
                call = opener or call
                block = {c for c in cuts if c in nodes and nodes[c].op == kind}
                block = {c for c in block if self._here.no_grad is None or nodes[c].site == site}
                behind, cuts = behind + tuple(sorted(block)), cuts - block
            shape = shape_of(sources[0])
            cuts |= {self._graph.add(Node("cut", kind, behind, site, module, shape, call=call))}
        return cuts if len(cuts) <= MAX_CUTS else frozenset(sorted(cuts)[-MAX_CUTS:])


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
