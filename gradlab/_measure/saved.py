"""Weighs the tensors that a graph has saved for its backward pass."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.autograd.graph import Node

from gradlab._measure.memory import storages


def saved_bytes(losses: Iterable[Tensor], parameters: Iterable[Tensor]) -> dict[Node, int]:
    """The bytes of each node that still holds saved tensors, in the order of the forward pass.

    A storage counts once, and a parameter's not at all: it would be in memory anyway.
    """
    counted = storages(parameters)
    held: dict[Node, int] = {}
    for node in _nodes(losses):
        if saved := storages(_saved_by(node)):
            held[node] = sum(saved[key].nbytes() for key in saved.keys() - counted.keys())
            counted |= saved
    return held


def label(node: Node, **owners: nn.Module | Tensor) -> str:
    """The node's name, with the layer or the loss that it computes."""
    leaves = {id(getattr(source, "variable", None)) for source, _ in node.next_functions}
    for name, owner in owners.items():
        if isinstance(owner, nn.Module):
            for path, parameter in owner.named_parameters(name):
                if id(parameter) in leaves:
                    return f"{node.name()} ({path.rpartition('.')[0]})"
        elif owner.grad_fn is node:
            return f"{node.name()} ({name})"
    return node.name()


def _nodes(losses: Iterable[Tensor]) -> list[Node]:
    pending = [loss.grad_fn for loss in losses]
    found = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += [source for source, _ in node.next_functions]
    return sorted(found, key=lambda node: node._sequence_nr())


def _saved_by(node: Node) -> list[Tensor]:
    try:
        values = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
    except RuntimeError:  # reading a freed tensor raises, just as a second backward does
        return []
    return [value for value in values if isinstance(value, Tensor)]
