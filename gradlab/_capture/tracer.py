"""Turns torch calls into graph nodes, and follows values across the places that cut the graph."""

import os
import sys
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from gradlab._capture import broadcasts
from gradlab._capture.calls import ESCAPES, Call, tensors_in
from gradlab._capture.graph import Graph, grad_fn, shape_of
from gradlab._capture.handling import Handling
from gradlab._capture.host_flow import HostFlow
from gradlab._capture.linear import coefficients, note_elements
from gradlab._capture.marks import Marks, Operand
from gradlab._capture.non_finite import only_selects, origin_of
from gradlab._capture.registry import Registry
from gradlab._capture.sites import Sites
from gradlab._trace.model import Node, NodeId, SiteId

_MAX_CUTS = 32
_NO_CUTS: frozenset[NodeId] = frozenset()
_CHECKPOINT_FORWARD = CheckpointFunction.forward.__code__
_DISTRIBUTIONS = os.path.dirname(torch.distributions.__file__)


class _Block(NamedTuple):
    """A stretch of code that runs with grad disabled."""

    manner: str
    site: SiteId | None
    call: str | None = None  # the torch function that disabled it, if the user's code did not


class Tracer:
    def __init__(self, registry: Registry, sites: Sites, graph: Graph) -> None:
        self._registry = registry
        self._record = registry.record
        self._sites = sites
        self._graph = graph
        self.handling = Handling(registry, sites)
        self.host = HostFlow(self._record, sites)
        self._no_grad: _Block | None = None  # the one that is open

    def switch_grad(self, enabled: bool) -> None:
        """Called just before grad mode is set."""
        if enabled or torch.is_grad_enabled():
            self._no_grad = None
        if not enabled and self._no_grad is None:
            self._no_grad = _open_block(self._sites.here())

    def observe(self, call: Call) -> None:
        if call.access == "__set__" or (call.access and call.name == "grad"):
            self.handling.attribute(call)
            if call.name == "data" and grad_fn(call.args[1]) is not None:
                self._cut_into_weights(*call.args)
            return
        written = call.written()
        outputs = written or tensors_in((call.result,))
        if not outputs and call.name not in ESCAPES:
            return
        site = self._sites.here()
        inputs = call.inputs()
        if any(map(nn.parameter.is_lazy, (*inputs, *outputs))):
            return  # it has no values yet
        self.handling.call(call, inputs, written, outputs, site)
        if call.name in ESCAPES:
            cuts = self._cuts_through(inputs, self._cuts_in(inputs), ESCAPES[call.name], site)
            if cuts and site is not None:
                self.host.leave(site, cuts, call.result)
            return
        operands = [(tensor, self._registry.marks.get(tensor)) for tensor in inputs]
        for output in outputs:
            if not written and any(output is tensor for tensor in inputs):
                self._note_unchanged(call, output, site)
            elif not (written and output.requires_grad and grad_fn(output) is None):
                self._follow(call, operands, output, site, bool(written))

    def before_detach_(self, tensor: Tensor) -> None:
        """`detach_` erases the graph, so the cut has to be noted first."""
        if grad_fn(tensor) is not None:
            cuts = self._cuts_through([tensor], _NO_CUTS, "detach", self._sites.here())
            self._registry.marks_of(tensor).cuts = cuts

    def _cut_into_weights(self, weight: Tensor, value: Tensor) -> None:
        """`weight.data = value` takes the numbers, and leaves their graph behind."""
        cuts = self._cuts_through([value], _NO_CUTS, "data", self._sites.here())
        self._registry.marks_of(weight).cuts = cuts
        if (tracked := self._registry.find(weight)) is not None:
            tracked.leaf = None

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
        if (output._base is None or in_place) and not only_selects(call.name, operands):
            origin = origin_of(call.name, operands, call.arguments(), output, site)
        else:
            origin = next((m.non_finite for _, m in operands if m and m.non_finite), None)
        nested = output.is_nested or any(tensor.is_nested for tensor in inputs)
        crossed = (
            None if nested else broadcasts.crossing(self._record, call.name, operands, output, site)
        )

        marks = self._registry.marks_of(output)
        if grad_fn(output) is not None:
            node = self._record.nodes[self._add_op(call, inputs, output, site, in_place)]
            node.non_finite, node.broadcast = origin, crossed
            node.reduction = node.reduction or call.reduction()
            marks.cuts = _NO_CUTS
        elif isinstance(output, nn.Parameter) and self._copies_weights(inputs, in_place):
            marks.cuts = _NO_CUTS
        else:
            cuts = self._cuts_in(inputs)
            for argument in call.arguments():
                cuts |= self._returning(argument, site)
            marks.cuts = self._cuts_through(
                inputs, cuts, call.manner_of_cut(output), site, call.name
            )
            if in_place and marks.cuts and output._base is not None:
                self._registry.marks_of(output._base).cuts |= marks.cuts
        marks.site, marks.time, marks.node = site, self._registry.clock.now, None
        marks.non_finite, marks.broadcast = origin, crossed
        marks.axis_added = (
            call.name in broadcasts.ADDS_AXIS and bool(inputs) and output.dim() > inputs[0].dim()
        )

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
        for tensor in inputs:
            if grad_fn(tensor) is not None and tensor is not output:
                graph.node_of(tensor, site)

        edges = [edge for edge, _ in live.next_functions]
        single = all(edge is None or graph.id_of(edge) is not None for edge in edges)
        linear = coefficients(live, call.args, call.kwargs, output) if single else None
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
        node = graph.copy(live, site, module, call.name, tuple(value for value, _ in values))
        self._record.nodes[node].weights = (*weights, *(weight for _, weight in values))
        note_elements(self._record.nodes[node], live, call.args)
        return node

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
        if not self.host.escapes or site is None:
            return _NO_CUTS
        if isinstance(operand, Tensor):
            foreign = self._registry.marks.get(operand) in (None, Marks())
            foreign = foreign and grad_fn(operand) is None and not isinstance(operand, nn.Parameter)
        elif isinstance(operand, list | tuple):
            foreign = bool(operand) and not isinstance(operand[0], Tensor | int | slice)
        else:
            foreign = isinstance(operand, float | np.ndarray | np.floating)
            foreign = foreign and not self._is_literal(operand)
        return self.host.cuts_entering(site, operand) if foreign else _NO_CUTS

    def _is_literal(self, operand: Any) -> bool:
        frame = next(iter(self._sites.user_frames()), None) or sys._getframe()
        return any(operand is constant for constant in frame.f_code.co_consts)

    def _cuts_through(
        self,
        inputs: list[Tensor],
        cuts: frozenset[NodeId],
        manner: str,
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
                manner, site, opener = self._no_grad or ("no_grad", site, None)
                call = opener or call
                block = {c for c in cuts if c in nodes and nodes[c].op == manner}
                block = {c for c in block if self._no_grad is None or nodes[c].site == site}
                behind, cuts = behind + tuple(sorted(block)), cuts - block
            shape = shape_of(sources[0])
            cuts |= {self._graph.add(Node("cut", manner, behind, site, module, shape, call=call))}
        return cuts if len(cuts) <= _MAX_CUTS else frozenset(sorted(cuts)[-_MAX_CUTS:])


def _open_block(site: SiteId | None) -> _Block:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code is _CHECKPOINT_FORWARD:
            return _Block("checkpoint", site)
        if code.co_name == "sample" and code.co_filename.startswith(_DISTRIBUTIONS):
            return _Block("no_grad", site, "sample")
        frame = frame.f_back
    return _Block("no_grad", site)


def _is_ungraphed_view(tensor: Tensor) -> bool:
    """A view made under no_grad claims to require grad, but has no graph."""
    base = tensor._base
    return base is not None and grad_fn(tensor) is None and base.requires_grad
