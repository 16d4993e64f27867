"""The coefficients of operations that only add up or rescale their operands."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradlab._capture.tensors import quick_sum

_UNCHANGED = {"Sum", "View", "UnsafeView", "Squeeze", "Unsqueeze", "ToCopy", "Clone", "Alias"}


def number(operand: object) -> float | None:
    """The operand's value if it is one real number."""
    if isinstance(operand, Tensor):
        return quick_sum(operand) if not operand.is_nested and operand.numel() == 1 else None
    return float(operand) if isinstance(operand, int | float) else None


def coefficients(
    node: Any, args: Sequence[Any], kwargs: dict[str, Any], output: Tensor
) -> list[tuple[object, float]] | None:
    """(operand, coefficient) in the order of the node's edges; None if it is not linear.

    A factor has the coefficient NaN, and so does what it multiplies unless it is one number.
    """
    kind = type(node).__name__.partition("Backward")[0]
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
    if kind in ("Mul", "Div") and live in ([True], [True, False]):
        factor = number(right)
        if factor is not None and kind == "Div":
            factor = 1 / factor if factor else None
        return [(left, math.nan if factor is None else factor), (right, math.nan)]
    if kind == "Mul" and live == [False, True]:
        factor = number(left)
        return [(left, math.nan), (right, math.nan if factor is None else factor)]
    return None
