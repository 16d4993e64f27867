"""Whether a layer's units are copies of one another."""

from typing import Any

import torch
from torch import Tensor

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.measure.tensors import PART, readable
from gradlab._capture.patches import Around
from gradlab._capture.training.gradients import grad_of
from gradlab._trace.model import ParamId
from gradlab._trace.record import UNREADABLE


class Symmetry(Evidence):
    """Stores each parameter's `symmetric`, at the first traced pass that gives it some gradient."""

    name = "symmetry"
    traced_only = True

    def install(self, module: Any) -> None:
        self._known: set[ParamId] = set()

    def on_backward(self, backward: BackwardPass) -> Around:
        yield
        fed = [
            (tensor, tracked)
            for tensor, tracked in self.context.loops.params(self.context.thread.loop)
            if tracked.id not in self._known
            if tracked.passes and tracked.stats and not tracked.stats.zero
        ]
        self._known.update(tracked.id for _, tracked in fed)
        if not all(tracked.sharded or readable(tensor) for tensor, tracked in fed):
            self.context.miss(self.name, UNREADABLE)
        tables = [(tensor, tracked) for tensor, tracked in fed if _has_rows(tensor)]
        begin_alike = self.context.readings.read([_like_first(t, t.detach()[1]) for t, _ in tables])
        for (tensor, tracked), (alike,) in zip(tables, begin_alike, strict=True):
            tracked.info.symmetric = bool(alike) and all(
                map(_rows_equal, (tensor, grad_of(tensor)))
            )


def _has_rows(tensor: Tensor) -> bool:
    plain = readable(tensor) and tensor.layout == torch.strided
    return plain and tensor.dim() > 1 and len(tensor) > 1 and tensor.numel() > 0


def _like_first(tensor: Tensor, rows: Tensor) -> Tensor:
    """Kernels treat edge rows differently, so equal rows can differ in the last bits."""
    return torch.isclose(rows.detach(), tensor.detach()[0], rtol=1e-3, atol=0).all()


def _rows_equal(tensor: Tensor | None) -> bool:
    if tensor is None or not _has_rows(tensor):
        return False
    parts = tensor.detach().split(max(1, PART * len(tensor) // tensor.numel()))
    return all(_like_first(tensor, rows) for rows in parts)
