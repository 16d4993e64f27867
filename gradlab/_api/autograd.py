"""Reads PyTorch's live graph without changing or recording it."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def nodes_behind(tensors: Iterable[Tensor]) -> list[Any]:
    """Every autograd node that the tensors' gradients pass through, nearest first."""
    found = list(dict.fromkeys(t.grad_fn for t in tensors if t.grad_fn is not None))
    seen = set(found)
    for node in found:
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                found.append(source)
    return found


def leaves_behind(tensors: list[Tensor]) -> list[Tensor]:
    """The tensors whose `.grad` a backward pass from these would write."""
    leaves = [tensor for tensor in tensors if tensor.is_leaf and tensor.requires_grad]
    leaves += [node.variable for node in nodes_behind(tensors) if hasattr(node, "variable")]
    return list(dict.fromkeys(leaves))
