"""Follows labels that are all the ignored index back to the line that made them so."""

import torch
from torch import Tensor

from gradlab._capture.context import Observer
from gradlab._capture.hooks import Output
from gradlab._capture.measure.tensors import readable
from gradlab._trace.model import SiteId

_IGNORING = ("cross_entropy", "nll_loss")


class IgnoredLabels(Observer):
    """Stores the `ignored_labels` of a loss that was given nothing else, in traced steps.

    It only gives findings a better line, so it is no kind of evidence that a rule needs.
    """

    def on_output(self, output: Output) -> None:
        if output.tensor.dtype is torch.int64:
            value = _only_value(output.tensor)
            output.marks.uniform = None if value is None else (value, _source(output, value))
        elif output.node is not None and output.call.name in _IGNORING:
            index = output.call.kwargs.get("ignore_index")
            if index is not None and any(_only_value(t) == index for t, _ in output.operands):
                output.node.ignored_labels = int(index), _source(output, index)


def _only_value(tensor: Tensor) -> int | None:
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not (plain and tensor.dtype is torch.int64 and readable(tensor) and tensor.numel()):
        return None
    low, high = torch.aminmax(tensor)
    return int(low) if low == high else None


def _source(output: Output, value: int) -> SiteId | None:
    """Where its first operand of integers came to hold only this value; or else, here."""
    marks = next((m for tensor, m in output.operands if tensor.dtype is torch.int64), None)
    if marks is not None and marks.uniform is not None and marks.uniform[0] == value:
        return marks.uniform[1]
    return output.site
