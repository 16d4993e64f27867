"""Follows labels that are all the ignored index back to the line that made them so."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradlab._capture.context import Observer
from gradlab._capture.hooks import Output
from gradlab._capture.measure.tensors import readable
from gradlab._capture.state.marks import Marks
from gradlab._trace.model import Node, SiteId

_IGNORING = ("cross_entropy", "nll_loss")


class IgnoredLabels(Observer):
    """Stores the `ignored_labels` of a loss that was given nothing else, in traced steps.

    It only gives findings a better line, so it is no kind of evidence that a rule needs.
    """

    def on_values(self, output: Output) -> None:
        node, site = output.node, output.site
        if output.tensor.dtype is torch.int64:
            store = partial(_note_uniform, output.marks, _integer_marks(output), site)
            self._only_value(output.tensor, store)
        elif node is not None and output.call.name in _IGNORING:
            if (index := output.call.kwargs.get("ignore_index")) is None:
                return
            for operand, _ in output.operands:
                store = partial(_note_ignored, node, index, _integer_marks(output), site)
                self._only_value(operand, store)

    def _only_value(self, tensor: Tensor, store: Callable[[int | None], None]) -> None:
        """Give `store` the one integer that fills the tensor, or None."""
        plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
        if plain and tensor.dtype is torch.int64 and readable(tensor) and tensor.numel():
            ends = torch.stack(torch.aminmax(tensor))
            self.context.readings.later(ends, lambda v: store(int(v[0]) if v[0] == v[1] else None))
        else:
            store(None)


def _integer_marks(output: Output) -> Marks | None:
    return next((marks for tensor, marks in output.operands if tensor.dtype is torch.int64), None)


def _note_uniform(
    marks: Marks, given: Marks | None, site: SiteId | None, value: int | None
) -> None:
    marks.uniform = None if value is None else (value, _source(given, site, value))


def _note_ignored(
    node: Node, index: Any, given: Marks | None, site: SiteId | None, value: int | None
) -> None:
    if value is not None and value == index:
        node.ignored_labels = value, _source(given, site, value)


def _source(given: Marks | None, site: SiteId | None, value: int) -> SiteId | None:
    """Where the first operand of integers came to hold only this value; or else, here."""
    if given is not None and given.uniform is not None and given.uniform[0] == value:
        return given.uniform[1]
    return site
