"""Which line froze a parameter, and which frozen parameters a value came from."""

import functools
import operator
import weakref
from typing import Any

from torch import Tensor, nn

from gradlab._analysis.graph.param_set import members
from gradlab._capture.context import Evidence, Observer
from gradlab._capture.hooks import BackwardPass, Output
from gradlab._capture.source.sites import calling_modules
from gradlab._capture.state.calls import ESCAPES, Call
from gradlab._capture.state.graph import grad_fn
from gradlab._capture.state.marks import Marks
from gradlab._capture.torch_internals import base_of
from gradlab._trace.model import FROZEN_EVIDENCE, Node, ParamId

_SET_THE_FLAG = ("requires_grad", "requires_grad_")
_OVERWRITING = {"copy_", "zero_", "fill_", "normal_", "uniform_"}


class Freezing(Observer):
    """Stores the `frozen_by` and `frozen_at` of the parameters that a traced pass finds frozen.

    It only gives findings a better line, so it is no kind of evidence that a rule needs.
    """

    traced_only = True
    calls = (*_SET_THE_FLAG, "Parameter")

    def after_call(self, call: Call) -> None:
        param = call.args[0] if call.name in _SET_THE_FLAG and call.args else None
        if call.name == "Parameter":
            param = call.result
        if not isinstance(param, nn.Parameter):
            return
        registry = self.context.registry
        marks = registry.marks_of(param)
        if param.requires_grad:
            marks.frozen_by = None
        elif marks.frozen_by is None:
            marks.frozen_by = self.context.sites.here(), registry.clock.tick()

    def on_backward(self, backward: BackwardPass) -> None:
        registry = self.context.registry
        for param, tracked in registry.params.items():
            marks = registry.marks.get(param)
            if marks is None or marks.frozen_by is None:
                continue
            if param.requires_grad:  # thawed in a steady step
                marks.frozen_by = None
            else:
                tracked.info.frozen_by, tracked.info.frozen_at = marks.frozen_by


class FrozenSources(Evidence):
    """Stores the `frozen` of each node that frozen parameters enter, in traced steps.

    Autograd keeps no trace of them. So each gets a bit, and a tensor with no graph carries the
    bits of its sources until it enters one. Only then is the parameter registered, so a model that
    only evaluates stays out of the record.
    """

    name = FROZEN_EVIDENCE
    traced_only = True
    calls = ESCAPES

    def install(self, module: Any) -> None:
        self._registry, self._nodes = self.context.registry, self.context.record.nodes
        self._ids: list[ParamId | None] = []  # by bit
        # The bits that have no id yet, each with the model that was running.
        self._unregistered: dict[int, weakref.ref[nn.Module] | None] = {}

    def after_call(self, call: Call) -> None:
        each = (self._bits_of(t, self._registry.marks.get(t)) for t in call.inputs())
        bits = functools.reduce(operator.or_, each, 0)
        if bits and (site := self.context.sites.here()) is not None:
            self.context.thread.loop.escapes.leave(site, call.result).frozen |= bits

    def on_output(self, output: Output) -> None:
        tensor, node, bits = output.tensor, output.node, 0
        escapes, numbered = self.context.thread.loop.escapes, len(self._ids)
        if self._ids and escapes.latest:
            for argument in output.call.arguments():
                for escape in escapes.entering(argument, output.site):
                    bits |= escape.frozen
        for operand, marks in output.operands:
            carried = self._bits_of(operand, marks)
            if not carried or (operand is tensor and output.call.name in _OVERWRITING):
                continue
            own = None if node is None or operand is tensor else self._own_node(operand, marks)
            if own is None:
                bits |= carried
            else:
                self._store(own, carried)
                output.repeatable = False
        if len(self._ids) > numbered:  # an operand had no bit when the call was looked up
            output.repeatable = False
        if node is not None and bits:
            self._store(node, bits)
        if output.call.name == "Parameter":
            output.marks.from_frozen = bool(bits)
        output.marks.frozen = bits if node is None and not isinstance(tensor, nn.Parameter) else 0
        if output.in_place and output.marks.frozen and (base := base_of(tensor)) is not None:
            self._registry.marks_of(base).frozen |= bits

    def on_backward(self, backward: BackwardPass) -> None:
        """A loss that a custom Function returned has entered no traced call."""
        for root, node in zip(backward.roots, backward.event.roots, strict=False):
            if (marks := self._registry.marks.get(root)) is not None and marks.frozen:
                self._store(self._nodes[node], marks.frozen)

    def _bits_of(self, tensor: Tensor, marks: Marks | None) -> int:
        if not isinstance(tensor, nn.Parameter):
            tracked = self._registry.find(tensor)
            if tracked is None or not tracked.owned:
                return 0 if marks is None else marks.frozen
        if tensor.requires_grad:
            return 0
        marks = marks or self._registry.marks_of(tensor)
        if marks.bit is None:
            tracked, marks.bit = self._registry.find(tensor), len(self._ids)
            self._ids.append(None if tracked is None else tracked.id)
            if tracked is None:
                running = [*calling_modules()]
                self._unregistered[marks.bit] = weakref.ref(running[-1]) if running else None
        return 1 << marks.bit

    def _own_node(self, operand: Tensor, marks: Marks | None) -> Node | None:
        """That of a cut value or of a custom Function, either of which may be a term by itself."""
        live = grad_fn(operand)
        key = (marks and marks.node) if live is None else self.context.graph.id_of(live)
        return self._nodes.get(key) if key else None

    def _store(self, node: Node, bits: int) -> None:
        numbers = members(bits)
        if new := self._unregistered.keys() & numbers:
            self._register(new)
        known = self.context.record.params  # it lacks those that have been folded
        params = (p for number in numbers if (p := self._ids[number]) is not None and p in known)
        node.frozen = tuple(sorted({*node.frozen, *params}))

    def _register(self, numbers: set[int]) -> None:
        for model in {id(held): held for held in map(self._unregistered.pop, numbers)}.values():
            if model is not None and (module := model()) is not None:
                self._registry.adopt(module)
        for tensor, marks in self._registry.marks.items():
            if marks.bit is not None and marks.bit in numbers:
                self._ids[marks.bit] = self._registry.track(tensor).id
