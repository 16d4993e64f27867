"""Looks at the gradient leaving each node, to find where it becomes zero or non-finite."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.measure.readings import AwaitedCondition
from gradlab._capture.measure.tensors import is_ordinary, is_summable, quick_sum
from gradlab._capture.patches import Around
from gradlab._capture.state.graph import AutogradNode, edges_of
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId

# These hand the gradient on as it is.
_TRANSPARENT = frozenset(
    f"{name}Backward0"
    for name in (
        *("View", "UnsafeView", "T", "Transpose", "Permute", "Unsqueeze"),
        *("Clone", "Alias", "ReshapeAlias", "Neg", "Add", "Sum", "Mean"),
    )
)

# These only pick among the values that they receive: they can make zeros, but no NaN.
_SELECTING = ("Relu", "Threshold", "MaxPool", "Slice", "Select", "MaskedFill", "Where", "Cat")
_FIRST_PASSES = 2
_FIRST_VALUES = 4096
_NON_FINITE = {"NaN", "Inf"}


class EdgeGradients(Evidence):
    """Stores a traced pass's `zero_edges` and `poisoning`, from hooks that last for that pass.

    They only explain a gradient that is zero or not finite. So after its first passes, a line has
    them only once such a gradient or loss has been seen.
    """

    name = "edge_gradients"
    traced_only = True

    def install(self, module: Any) -> None:
        self._passes: Counter[Hashable] = Counter()  # by line and outline

    def on_backward(self, backward: BackwardPass) -> Around | None:
        event, sampling = backward.event, self.context.thread.loop.sampling
        if not (event.accumulates and sampling.checks_values):
            return None
        self._passes[kind := (event.site, event.outline)] += 1
        is_wanted = sampling.thorough or event.site in sampling.odd_passes
        if self._passes[kind] > _FIRST_PASSES and not is_wanted:
            self.context.readings.fetch()
            if event.value and math.isfinite(event.value):
                return None
        backward.checks_edges = True
        return self._listen(backward) if self.context.can_hook_nodes(self.name) else None

    def _listen(self, backward: BackwardPass) -> Around:
        graph, guard, nodes = self.context.graph, self.context.guard, self.context.record.nodes
        zero_edges: list[tuple[NodeId, NodeId]] = []
        look, handles = partial(self._look, backward.event, zero_edges), []
        try:
            for live in backward.nodes:
                node, kind = graph.id_of(live), type(live).__name__
                if node and (kind not in _TRANSPARENT or 0 in (nodes[node].weights or ())):
                    handles.append(live.register_hook(partial(guard.run, look, node, live)))
            yield
        finally:
            for handle in handles:
                handle.remove()
        backward.event.zero_edges = tuple(zero_edges)

    def _look(
        self,
        event: Backward,
        zero_edges: list[tuple[NodeId, NodeId]],
        node: NodeId,
        live: AutogradNode,
        sent: Sequence[Tensor | None],
        received: Sequence[Tensor | None],
    ) -> None:
        graph, readings = self.context.graph, self.context.readings
        if type(live).__name__.startswith(_SELECTING) and all(map(_begins_non_zero, sent)):
            return
        edges = zip(live.next_functions, sent, strict=False)
        known = [grad for (edge, _), grad in edges if edge is not None]
        if not readings.waiting and all(map(is_ordinary, known)):
            return
        inputs = [None if edge is None else graph.id_of(edge) for edge in edges_of(live)]
        known = [grad for source, grad in zip(inputs, sent, strict=False) if source]
        looks = readings.conditions([*known, *received])
        count = len(known)
        readings.then(_note, event, zero_edges, node, inputs, looks[:count], looks[count:])


def _note(
    event: Backward,
    zero_edges: list[tuple[NodeId, NodeId]],
    node: NodeId,
    inputs: list[NodeId | None],
    sent: list[AwaitedCondition],
    received: list[AwaitedCondition],
) -> None:
    states = [look() for look in sent]
    if states.count("ordinary") == len(states):
        return
    incoming = {look() for look in received}
    if "unknown" in incoming:
        return
    if incoming.isdisjoint(_NON_FINITE) and _NON_FINITE.intersection(states):
        event.poisoning += (node,)
    # A loss that ignores every label makes zeros even of the Inf from a division by their count.
    if incoming - {"zero"}:
        edges = [*zip(filter(None, inputs), states, strict=False)]
        fed = {source for source, state in edges if state != "zero"}
        zero_edges += [(node, source) for source in dict(edges) if source not in fed]


def _begins_non_zero(grad: Tensor | None) -> bool:
    if grad is None or not is_summable(grad):
        return False
    return grad.is_cpu and grad.is_contiguous() and bool(quick_sum(grad.view(-1)[:_FIRST_VALUES]))
