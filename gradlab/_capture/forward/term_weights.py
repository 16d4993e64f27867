"""The coefficients of operations that only add up or rescale their operands."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradlab._capture.measure.readings import Readings
from gradlab._capture.measure.tensors import number, readable
from gradlab._capture.torch_internals import operation_name
from gradlab._trace.model import Node

_UNCHANGED = {"Sum", "View", "UnsafeView", "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Alias"}
_MAX_FACTORS = 1024


def coefficients(
    node: Any, args: Sequence[Any], kwargs: dict[str, Any], output: Tensor
) -> list[tuple[object, float]] | None:
    """(operand, coefficient) in the order of the node's edges; None if it is not linear.

    A factor has the coefficient NaN, and so does what it multiplies until `note_factors` knows it.
    """
    kind = _kind(node)
    if not args or output.is_nested:
        return None
    if kind in _UNCHANGED:
        return [(args[0], 1.0)]
    if kind == "Neg":
        return [(args[0], -1.0)]
    if kind == "Mean" and isinstance(args[0], Tensor):
        return [(args[0], output.numel() / max(1, args[0].numel()))]
    if kind in ("Stack", "Cat") and isinstance(args[0], list | tuple):
        return [(part, 1.0) for part in args[0]]
    if len(args) != 2:
        return None
    left, right = args
    alpha = number(kwargs.get("alpha", 1)) or 0.0
    signs = {"Add": (1.0, alpha), "Sub": (1.0, -alpha), "Rsub": (-alpha, 1.0)}.get(kind)
    if signs is not None:
        return [(left, signs[0]), (right, signs[1])]
    live = [edge is not None for edge, _ in node.next_functions]
    if kind == "Dot" and sum(live) == 1:
        return [(left, math.nan), (right, math.nan)] if _leads_to_stack(node) else None
    if (kind == "Mul" and sum(live) == 1) or (kind == "Div" and live in ([True], [True, False])):
        return [(left, math.nan), (right, math.nan)]
    return None


def note_factors(info: Node, node: Any, args: Sequence[Any], readings: Readings) -> None:
    """For a node with coefficients: its factor, and what weighs each loss in a stack by itself.

    A factor on a device, such as a loss scale, arrives with the next fetch.
    """
    kind = _kind(node)
    if kind in ("Stack", "Cat"):
        info.gaps = tuple(i for i, (edge, _) in enumerate(node.next_functions) if edge is None)
    elif kind in ("Mul", "Div", "Dot"):
        stack, factor = args if node.next_functions[0][0] is not None else args[::-1]
        if kind != "Dot":
            readings.number(factor, partial(_store_factor, info, kind))
        vector = isinstance(factor, Tensor) and not factor.is_nested and factor.dim() == 1
        if vector and factor.shape == stack.shape and _is_weights(factor) and _leads_to_stack(node):
            info.factors = tuple(_coefficient(kind, value) for value in factor.tolist())


def _store_factor(info: Node, kind: str, factor: float | None) -> None:
    if info.weights and factor is not None:
        info.weights = (_coefficient(kind, factor), *info.weights[1:])


def _coefficient(kind: str, factor: float) -> float:
    if kind == "Div":
        return 1 / factor if factor else math.nan
    return float(factor)


def _kind(node: Any) -> str:
    kind: type = type(node)
    return operation_name(kind).partition("Backward")[0]


def _is_weights(factor: Tensor) -> bool:
    plain = type(factor) in (Tensor, nn.Parameter) and factor.layout == torch.strided
    return plain and len(factor) <= _MAX_FACTORS and not factor.is_complex() and readable(factor)


def _leads_to_stack(node: Any) -> bool:
    while _kind(node) in ("Mul", "Div", "Dot", "Neg", *_UNCHANGED):
        edges = [edge for edge, _ in node.next_functions if edge is not None]
        if len(edges) != 1:
            return False
        node = edges[0]
    return _kind(node) in ("Stack", "Cat")
