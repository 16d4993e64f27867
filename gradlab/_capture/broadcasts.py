"""Spots per-item tensors, such as (N, 1) and (N,), that an operation crosses into (N, N).

The crossing is followed until it is summed into a loss. It is dropped on the way if the code
treats it as a table of pairs: by indexing it, reducing it by row, or meeting a true table.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from gradlab._capture.marks import Operand
from gradlab._trace.model import Broadcast, SiteId
from gradlab._trace.record import Record

ADDS_AXIS = {"unsqueeze", "view", "reshape", "__getitem__"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "minimum", "maximum", "min", "max"}
_ELEMENTWISE_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"}
_TOTALS = {"sum", "mean", "nanmean", "norm", "linalg_norm", "linalg_vector_norm"}
_BY_ROW = {"softmax", "log_softmax", "triu", "tril", "cumsum", "sort", "fill_diagonal_"}


def crossing(
    record: Record, call: str, operands: Sequence[Operand], output: Tensor, site: SiteId | None
) -> Broadcast | None:
    """The accidental broadcast that this call makes or passes on, if any."""
    name = call.strip("_")
    for tensor, marks in operands:
        if marks is not None and marks.broadcast is not None:
            meets_table = any(
                other.shape == marks.broadcast.result and (m is None or m.broadcast is None)
                for other, m in operands
            )
            keeps_shape = output.shape == tensor.shape and call not in _BY_ROW
            goes_on = keeps_shape or name in _TOTALS or name in _ELEMENTWISE_LOSSES
            return marks.broadcast if goes_on and not meets_table else None
    is_loss = name in _ELEMENTWISE_LOSSES
    if len(operands) != 2 or not (is_loss or name in _ARITHMETIC):
        return None
    left, right = (tuple(tensor.shape) for tensor, _ in operands)
    if left == right:
        return None
    rank = max(len(left), len(right))
    padded = ((1,) * (rank - len(shape)) + shape for shape in (left, right))
    result = tuple(map(max, *padded))
    same_items = [n for n in left if n != 1] == [n for n in right if n != 1]
    crossed = same_items and math.prod(result) > math.prod(left)
    if is_loss:
        # With as many items as outputs, one label an item is read as one label an output.
        accidental = crossed or (len(right) == 1 and right[0] > 1 and left == right * 2)
    else:
        accidental = crossed and len(left) != len(right) and not _meant(record, operands, site)
    return Broadcast(name, site, left, right, result) if accidental else None


def _meant(record: Record, operands: Sequence[Operand], site: SiteId | None) -> bool:
    """Whether an axis was added for this very purpose, as in `x[:, None] - x`."""
    (column, marks), (row, _) = sorted(operands, key=lambda operand: -operand[0].dim())
    if marks is None or not marks.axis_added:
        return False
    one_source = column._base is not None and (column._base is row or column._base is row._base)
    if one_source or (column.requires_grad and row.requires_grad):
        return True
    if site is None or marks.site is None:
        return True
    here, there = record.sites[site], record.sites[marks.site]
    return (here.file, here.line) == (there.file, there.line)
