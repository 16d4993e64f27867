"""Turns torch calls into graph nodes, and follows values across the places that cut the graph."""

import math
from typing import Any, TypeGuard

from msgspec.structs import replace
from torch import Tensor, nn

from gradlab._capture.context import Observer
from gradlab._capture.forward.cuts import NO_CUTS, Cuts, CutSet
from gradlab._capture.forward.repeats import Earlier, Repeats
from gradlab._capture.forward.term_weights import coefficients, note_factors
from gradlab._capture.hooks import BackwardPass, Output, Update
from gradlab._capture.state.calls import ESCAPES, Call, tensors_in, works_in_place
from gradlab._capture.state.graph import edges_of, grad_fn
from gradlab._capture.state.marks import Marks, Operand
from gradlab._capture.torch_internals import base_of
from gradlab._trace.model import ModuleId, Node, NodeId, SiteId

_IN_FULL = 16  # like calls without their stack that are worked out, before the rest are looked up
_MOST_REPEATS = 4096  # with no graph between two passes, after which they go without their stack
# These say something of their operand, which a repeat would not.
_NEVER_REPEATS = frozenset({"grad", "requires_grad_", "detach_", "deepcopy", "data", "detach"})


class Tracer(Observer):
    """Gives each traced call its node, or its cut, and shows its outputs to the evidence.

    It writes the `cuts` and the `site` of a tensor's marks.
    """

    traced_only = True

    def install(self, module: Any) -> None:
        context = self.context
        self._registry, self._record = context.registry, context.record
        self._sites, self._graph, self._thread = context.sites, context.graph, context.thread
        self._cuts, self._repeats = Cuts(context), Repeats(context)
        self._hits = 0  # repeats with no graph outside no_grad, since the last pass or update

    def on_backward(self, backward: BackwardPass) -> None:
        self._forget()

    def on_step(self, update: Update) -> None:
        self._forget()

    def _forget(self) -> None:
        """Each stretch between two passes or updates has cuts of its own."""
        self._cuts.forget()
        self._hits = 0
        self._repeats.of_this_pass.clear()

    def on_glance(self, call: Call) -> None:
        """Pass on only the cuts, so that what is cached between steady steps keeps its sources."""
        result, registry = call.result, self._registry
        if type(result) is not Tensor or result.requires_grad or call.written():
            return
        inputs = [t for t in call.inputs() if not t.requires_grad or registry.params.get(t)]
        if not any(tensor is result for tensor in inputs):
            site = self._sites.here()
            if cuts := self._cuts.behind(inputs, call.cut_kind(result), site):
                registry.marks.set(result, Marks(site, registry.clock.now, cuts, unchecked=True))

    def before_call(self, call: Call) -> None:
        if call.name != "detach_":
            self._cuts.set_grad_enabled(call.args[0])
        elif grad_fn(tensor := call.args[0]) is not None:  # which it is about to erase
            cuts = self._cuts.behind([tensor], "detach", self._sites.here())
            self._registry.marks_of(tensor).cuts = cuts

    def after_call(self, call: Call) -> None:
        """Look the call up, and work it out if it is no repeat."""
        loop, result, name = self._thread.loop, call.result, call.name
        if loop.open_step is not None and loop.open_step.caller() is not None:
            return
        makes_one = type(result) is Tensor and name not in _NEVER_REPEATS
        if not makes_one or works_in_place(name) or (call.kwargs and call.written()):
            self._work_out(call, None)
            return
        if call.args and result is call.args[0]:  # such as a cast to the dtype that it has
            return
        live, block, sampling = grad_fn(result), self._cuts.here.block, loop.sampling
        module = site = None
        # Under no_grad, and late in a long loop, a result with no graph is given the line of an
        # earlier call, and its values go unchecked.
        rough = live is None and (block is not None or self._hits > _MOST_REPEATS)
        if exact := not rough or sampling.thorough or not call.caller:
            site, frame = self._sites.locate(call.caller)
            if live is not None and frame is not None:
                module = self._registry.current_module(frame)
            known = self._repeats.look_up(call, (site, module, block), live is not None, 1)
        else:
            place = block, id(call.caller.f_code), call.caller.f_lasti
            known = self._repeats.look_up(call, place, False, _IN_FULL)
        if known is None or known.wanted or self._registry.marks.get(result) is not None:
            self._work_out(call, known if known and known.wanted else None)
            return
        marks = self._registry.marks.set(result, replace(known.marks))
        node = known.node and self._repeat_op(known.node, call, site, module)
        marks.time = self._registry.clock.now
        self._hits += live is None and block is None
        if exact and sampling.checks_values:
            operands = [(tensor, self._registry.marks.get(tensor)) for tensor in call.inputs()]
            shown = Output(result, marks, node, call, operands, site, False)
            for hook in self.context.hooks.on_values:
                hook(shown)

    def _repeat_op(
        self, like: Node, call: Call, site: SiteId | None, module: ModuleId | None
    ) -> Node:
        live = call.result.grad_fn
        node = self._record.nodes[self._graph.copy_result(call.result, site, module, call.name)]
        node.frozen, node.reduction = like.frozen, like.reduction
        if like.weights is not None:  # they may depend on a size or a number
            linear = coefficients(live, call.operands(), call.kwargs, call.result) or ()
            edges = zip(linear, live.next_functions, strict=False)
            node.weights = tuple([weight for (_, weight), (edge, _) in edges if edge is not None])
            note_factors(node, live, call.operands(), self.context.readings)
        return node

    def _work_out(self, call: Call, known: Earlier | None) -> None:
        """`known` is where to remember the result, for repeats."""
        loop = self._thread.loop
        if call.name in ("requires_grad", "requires_grad_") and self._is_prepared(call.args[0]):
            self._registry.marks_of(call.args[0]).cuts = NO_CUTS
        if call.access == "__set__" or (call.access and call.name == "grad"):
            loop.edits.attribute(call)
            computed = call.name == "data" and grad_fn(call.args[1]) is not None
            if computed and not self._is_prepared(call.args[0]):
                self._cut_into([call.args[0]], call.args[1], "data")
            return
        if call.gathers_in_place:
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
        site, _ = self._sites.locate(call.caller)
        inputs = call.inputs()
        if any(map(nn.parameter.is_lazy, (*inputs, *outputs))):
            return  # it has no values yet
        loop.edits.call(call, inputs, written, outputs, site)
        for tensor in written:
            for hook in self.context.hooks.on_write:
                hook(call, tensor, site)
        if call.name in ESCAPES:
            cuts = self._cuts.behind(inputs, ESCAPES[call.name], site)
            if cuts and site is not None:
                loop.escapes.leave(site, call.result).cuts |= self._cuts.asked_for(cuts)
            return
        marks_of, over_lists = self._registry.marks.get, call.is_over_lists
        operands = [(tensor, marks_of(tensor)) for tensor in inputs]
        shown = None
        for position, output in enumerate(outputs):
            if over_lists:
                operands = [(tensor, marks_of(tensor)) for tensor in call.inputs_at(position)]
            if not written and any(output is tensor for tensor, _ in operands):
                self._note_unchanged(call, output, site)
            elif shown and shown.node is None and not written and _are_rows(shown.tensor, output):
                self._registry.marks.set(output, replace(shown.marks))
            elif not (written and output.requires_grad and grad_fn(output) is None):
                shown = self._follow(call, operands, output, site, bool(written))
                if known is not None and shown.repeatable:
                    self._repeats.remember(known, shown.marks, shown.node)

    def _cut_into(self, targets: list[Tensor], source: Tensor, kind: str) -> None:
        """The targets have taken the source's numbers, and left its graph behind."""
        site = self._sites.here()
        cuts = self._cuts.behind([source], kind, site)
        if not cuts:
            return
        for target in targets:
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
    ) -> Output:
        inputs = [tensor for tensor, _ in operands]
        marks, node = self._registry.marks_of(output), None
        if grad_fn(output) is not None:
            node = self._record.nodes[self._add_op(call, inputs, output, site, in_place)]
            node.reduction = node.reduction or call.reduction()
        shown = Output(output, marks, node, call, operands, site, in_place)
        for hook in self.context.hooks.on_output:
            hook(shown)
        if self._thread.loop.sampling.checks_values:
            for hook in self.context.hooks.on_values:
                hook(shown)

        if node is not None or (
            isinstance(output, nn.Parameter) and self._copies_weights(inputs, in_place)
        ):
            marks.cuts = NO_CUTS
        else:
            cuts = self._cuts.inherited(inputs)
            for argument in call.arguments():
                cuts |= self._returning(argument, site)
            marks.cuts = self._cuts.behind(inputs, call.cut_kind(output), site, call.name, cuts)
            if call.name in ("detach", "data"):
                marks.cuts = self._cuts.asked_for(marks.cuts)
            if in_place and marks.cuts and (base := base_of(output)) is not None:
                self._registry.marks_of(base).cuts |= marks.cuts
        marks.site, marks.time, marks.node = site, self._registry.clock.now, None
        return shown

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
        module = self._registry.current_module(call.caller)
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
        note_factors(self._record.nodes[node], live, call.operands(), self.context.readings)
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

    def _returning(self, operand: object, site: SiteId | None) -> CutSet:
        """The cuts behind an operand that may have been outside torch."""
        escapes = self._thread.loop.escapes.entering(operand, site)
        return NO_CUTS.union(*(escape.cuts for escape in escapes))


def _are_rows(first: Tensor, second: Tensor) -> bool:
    """Whether they are views of one tensor, as `unbind` gives, and so have the same sources."""
    return (base := base_of(first)) is not None and base is base_of(second)
