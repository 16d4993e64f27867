"""Backpropagates by calling autograd's nodes directly, without its engine.

The engine would fire tensor, module and DDP hooks a second time, and fill retained gradients. A
node called by itself only computes its derivative, and frees nothing.
"""

import threading
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from gradlab._capture.state.graph import AutogradNode
from gradlab._capture.torch_internals import PASS_THROUGH, WRITE_INTO_VIEW, outputs_of
from gradlab._experiments.attribution.functions import backward_of, copies_instead
from gradlab._experiments.attribution.hazards import declining_on_error

Incoming = dict[AutogradNode, dict[int, Tensor]]  # by node, then by its forward output


def seed(roots: Iterable[tuple[Any, Tensor]]) -> Incoming:
    """Where the given gradients of the given tensors, or gradient edges, enter the graph."""
    incoming: Incoming = {}
    for root, grad in roots:
        edge = get_gradient_edge(root) if isinstance(root, Tensor) else root
        _deliver(incoming, edge.node, edge.output_nr, grad)
    return incoming


def ordered(
    tops: Iterable[AutogradNode], ends: Collection[AutogradNode] = ()
) -> list[AutogradNode]:
    """The nodes behind `tops` and up to `ends`, each after all that it sends gradient to."""
    order, seen = [], set()
    pending = [(top, False) for top in tops]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            if node not in ends:
                pending += [(edge, False) for edge, _ in node.next_functions if edge is not None]
    return order


def sent_by(node: AutogradNode, grads: Iterable[Tensor | None]) -> Incoming:
    """Where the gradients that the node returned go next."""
    incoming: Incoming = {}
    for (edge, slot), grad in zip(node.next_functions, grads, strict=True):
        if grad is not None and edge is not None:
            _deliver(incoming, edge, slot, grad)
    return incoming


def leading_to(ends: Collection[AutogradNode], order: list[AutogradNode]) -> set[AutogradNode]:
    """`ends`, and those of the `ordered` nodes that send gradient to one of them."""
    useful = set(ends)
    for node in order:
        if any(edge in useful for edge, _ in node.next_functions):
            useful.add(node)
    return useful


def propagate(start: Incoming, ends: Collection[AutogradNode]) -> Incoming:
    """The gradient that arrives at each of `ends`. Nodes that lead to none of them do not run."""
    order = ordered(start, ends)
    useful = leading_to([node for node in order if node in ends], order)
    incoming = {node: dict(grads) for node, grads in start.items() if node in useful}
    with torch.no_grad(), declining_on_error():
        for node in reversed(order):
            if node in incoming and node not in ends:
                sent = _derivative(node, incoming.pop(node))
                for (edge, slot), grad in zip(node.next_functions, sent, strict=True):
                    if grad is not None and edge in useful:
                        _deliver(incoming, edge, slot, grad)
    return incoming


def _derivative(node: AutogradNode, received: dict[int, Tensor]) -> list[Tensor | None]:
    """The gradient that the node sends along each of its edges."""
    outputs = outputs_of(node)
    grads = [received.get(slot) for slot in range(len(outputs))]
    if not isinstance(node, BackwardCFunction):
        sent = _call_builtin(node, grads)
        return list(sent) if isinstance(sent, tuple) else [sent]
    # A custom Function expects zeros for unused outputs, and returns a value for each argument,
    # tensor or not.
    function: Any = node
    if type(node).__name__ not in PASS_THROUGH:
        grads = [
            torch.zeros(like.shape, dtype=like.dtype, device=like.device) if grad is None else grad
            for grad, like in zip(grads, outputs, strict=True)
        ]
    results = zip(backward_of(node, grads), function.needs_input_grad, strict=False)
    wanted = (grad for grad, needed in results if needed)
    return [None if edge is None else next(wanted) for edge, _ in function.next_functions]


def _call_builtin(node: AutogradNode, grads: list[Tensor | None]) -> Any:
    """The node of a write into a view runs another inside it, which may be a custom Function."""
    if type(node).__name__ != WRITE_INTO_VIEW:
        return node(*grads)
    thread = threading.get_ident()
    with copies_instead(lambda: threading.get_ident() == thread):
        return node(*grads)


def _deliver(incoming: Incoming, node: AutogradNode, slot: int, grad: Tensor) -> None:
    """Add to what the node has received, in the shape, dtype and device that it expects."""
    expected = outputs_of(node)[slot]
    if grad.shape != tuple(expected.shape):
        grad = grad.sum_to_size(expected.shape)
    if grad.is_complex() and not expected.dtype.is_complex:
        grad = grad.real
    if grad.dtype != expected.dtype:
        grad = grad.to(expected.dtype)
    if grad.dim() == 0:
        grad = grad.to(expected.device)
    received = incoming.setdefault(node, {})
    if (earlier := received.get(slot)) is not None:
        # sparse + dense is not defined
        grad = grad + earlier if earlier.is_sparse else earlier + grad
    received[slot] = grad
