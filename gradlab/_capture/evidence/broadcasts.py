"""Calls that broadcast two tensors against each other, such as (N, 1) and (N,) into (N, N)."""

import math
from collections.abc import Iterator

from msgspec.structs import replace
from torch import Tensor

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import Output
from gradlab._capture.torch_internals import base_of
from gradlab._trace.model import Broadcast

_ADDS_AXIS = {"unsqueeze", "view", "reshape", "__getitem__"}
_MOST_FOLLOWED = 4


class Broadcasts(Evidence):
    """Stores the `broadcasts` of the nodes that sum a broadcast's result up, in traced steps.

    It follows a result for as long as that keeps its shape or loses axes, and leaves a product with
    one number out of its `mapped_by`.
    Whether the broadcast was meant is for a rule to say.
    """

    name = "broadcasts"

    def on_output(self, output: Output) -> None:
        tensor, operands, marks = output.tensor, output.operands, output.marks
        if tensor.is_nested or any(operand.is_nested for operand, _ in operands):
            return
        marks.broadcasts = (*_passed_on(output), *_made(output))[:_MOST_FOLLOWED]
        marks.axis_added = output.call.name in _ADDS_AXIS and any(
            tensor.dim() > operand.dim() for operand, _ in operands[:1]
        )
        if output.node is not None and tensor.numel() == 1:
            output.node.broadcasts = marks.broadcasts


def _passed_on(output: Output) -> Iterator[Broadcast]:
    call, shape = output.call.name.strip("_"), output.tensor.shape
    for operand, marks in output.operands:
        # A number that has a graph already has them on its node.
        if not (marks and marks.broadcasts) or (operand.requires_grad and operand.numel() == 1):
            continue
        tables = [t.shape for t, other in output.operands if not (other and other.broadcasts)]
        for earlier in marks.broadcasts:
            later = replace(earlier, met_table=earlier.met_table or earlier.result in tables)
            if shape == operand.shape and _only_scales(output, call, operand):
                yield later
            elif shape == operand.shape:
                yield replace(later, mapped_by=tuple(dict.fromkeys((*earlier.mapped_by, call))))
            elif len(shape) < operand.dim() or output.call.reduction():
                yield replace(later, reduced_by=(*earlier.reduced_by, call))


def _only_scales(output: Output, call: str, operand: Tensor) -> bool:
    """Whether the call multiplies or divides the operand by one number."""
    divides = call in ("div", "truediv") and not output.call.kwargs.get("rounding_mode")
    if not (call in ("mul", "rmul") or (divides and output.operands[0][0] is operand)):
        return False
    return sum(tensor.numel() != 1 for tensor, _ in output.operands) == 1


def _made(output: Output) -> list[Broadcast]:
    """A call that repeats each of its two operands along some axis, or a loss on unlike shapes."""
    if len(output.operands) != 2:
        return []
    left, right = (tuple(tensor.shape) for tensor, _ in output.operands)
    if left == right:
        return []
    rank = max(len(left), len(right))
    result = tuple(map(max, *((1,) * (rank - len(shape)) + shape for shape in (left, right))))
    grows = math.prod(result) > max(map(math.prod, (left, right)))
    if not ((grows and output.tensor.shape == result) or output.call.name.endswith("_loss")):
        return []
    (column, marks), (row, _) = sorted(output.operands, key=lambda operand: -operand[0].dim())
    base = base_of(column)
    return [
        Broadcast(
            output.call.name.strip("_"),
            output.site,
            left,
            right,
            result,
            axis_added=marks is not None and marks.axis_added,
            one_source=base is not None and (base is row or base is base_of(row)),
            both_trained=column.requires_grad and row.requires_grad,
        )
    ]
