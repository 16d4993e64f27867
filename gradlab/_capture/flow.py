"""Looks at the gradient leaving each node, to find where it becomes zero or non-finite."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from gradlab._capture.graph import AutogradNode, Graph, live_nodes
from gradlab._capture.patches import never_compile
from gradlab._capture.tensors import non_finite, quick_sum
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


class FlowWatch:
    """Hooks on one graph for the length of one backward pass."""

    def __init__(self, graph: Graph, tops: Sequence[AutogradNode]) -> None:
        self.zero_edges: list[tuple[NodeId, NodeId]] = []
        self.poisoning: list[NodeId] = []
        self._handles = []
        for live in live_nodes(tops):
            node = graph.id_of(live)
            if node is not None and type(live).__name__ not in _TRANSPARENT:
                inputs = [None if e is None else graph.id_of(e) for e, _ in live.next_functions]
                selects = type(live).__name__.startswith(_SELECTING)
                self._handles.append(live.register_hook(partial(self._look, node, inputs, selects)))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _look(
        self,
        node: NodeId,
        inputs: list[NodeId | None],
        selects: bool,
        sent: Sequence[Tensor | None],
        received: Sequence[Tensor | None],
    ) -> None:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if selects and all(map(_begins_non_zero, sent)):
                return
            states = [(i, _state(grad)) for i, grad in zip(inputs, sent, strict=False) if i]
            if all(state == "ordinary" for _, state in states):
                return
            incoming = {_state(grad) for grad in received}
        if "non-finite" in incoming:
            return
        if any(state == "non-finite" for _, state in states):
            self.poisoning.append(node)
        if "ordinary" in incoming:
            fed = {source for source, state in states if state != "zero"}
            self.zero_edges += [(node, source) for source in dict(states) if source not in fed]


never_compile(FlowWatch._look, nor_its_calls=True)


def _begins_non_zero(grad: Tensor | None) -> bool:
    if type(grad) is not Tensor or grad.layout is not torch.strided or grad.is_nested:
        return False
    return grad.is_contiguous() and bool(quick_sum(grad.view(-1)[:_GLANCE]))


def _state(grad: Tensor | None) -> Literal["ordinary", "zero", "non-finite"]:
    if grad is None:
        return "zero"
    total = quick_sum(grad)
    if total is not None and not math.isfinite(total) and non_finite(grad):
        return "non-finite"
    return "zero" if total == 0 and grad.numel() and not grad.any() else "ordinary"
