"""Looks at the gradient leaving each node, to find where it becomes zero or non-finite."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.measure.readings import Glance, Readings
from gradlab._capture.measure.tensors import is_ordinary, is_summable, quick_sum
from gradlab._capture.patches import Around
from gradlab._capture.state.graph import edges_of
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
_GLANCE = 4096
_NON_FINITE = {"NaN", "Inf"}


class EdgeGradients(Evidence):
    """Stores a traced pass's `zero_edges` and `poisoning`, from hooks that last for that pass."""

    name = "edge_gradients"
    traced_only = True

    def on_backward(self, backward: BackwardPass) -> Around:
        graph, guard, nodes = self.context.graph, self.context.guard, self.context.record.nodes
        zero_edges: list[tuple[NodeId, NodeId]] = []
        event, readings, handles = backward.event, self.context.readings, []
        hooks_nodes = event.accumulates and self.context.can_hook_nodes(self.name)
        try:
            for live in backward.nodes if hooks_nodes else ():
                node, kind = graph.id_of(live), type(live).__name__
                if node and (kind not in _TRANSPARENT or 0 in (nodes[node].weights or ())):
                    inputs = [
                        None if edge is None else graph.id_of(edge) for edge in edges_of(live)
                    ]
                    note = partial(_note, event, zero_edges, node, inputs)
                    look = partial(guard.run, _look, readings, note, inputs, kind)
                    handles.append(live.register_hook(look))
            yield
        finally:
            for handle in handles:
                handle.remove()
        event.zero_edges = tuple(zero_edges)


def _look(
    readings: Readings,
    note: Callable[[list[Glance], list[Glance]], None],
    inputs: list[NodeId | None],
    kind: str,
    sent: Sequence[Tensor | None],
    received: Sequence[Tensor | None],
) -> None:
    if kind.startswith(_SELECTING) and all(map(_begins_non_zero, sent)):
        return
    known = [grad for source, grad in zip(inputs, sent, strict=False) if source]
    if readings.is_immediate(known) and all(map(is_ordinary, known)):
        return
    glances = readings.glances([*known, *received])
    readings.then(partial(note, glances[: len(known)], glances[len(known) :]))


def _note(
    event: Backward,
    zero_edges: list[tuple[NodeId, NodeId]],
    node: NodeId,
    inputs: list[NodeId | None],
    sent: list[Glance],
    received: list[Glance],
) -> None:
    states = [glance() for glance in sent]
    if states.count("ordinary") == len(states):
        return
    incoming = {glance() for glance in received}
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
    return grad.is_cpu and grad.is_contiguous() and bool(quick_sum(grad.view(-1)[:_GLANCE]))
