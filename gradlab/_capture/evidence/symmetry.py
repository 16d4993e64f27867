"""Whether a layer's units are copies of one another."""

from typing import Any

import torch
from torch import Tensor

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.measure.tensors import readable
from gradlab._capture.patches import Around
from gradlab._trace.model import ParamId


class Symmetry(Evidence):
    """Stores each parameter's `symmetric`, at the first traced pass that gives it some gradient."""

    name = "symmetry"
    traced_only = True

    def install(self, module: Any) -> None:
        self._known: set[ParamId] = set()

    def on_backward(self, backward: BackwardPass) -> Around:
        yield
        for tensor, tracked in self.context.loops.params(self.context.thread.loop):
            has_gradient = tracked.passes and tracked.stats and not tracked.stats.zero
            if has_gradient and tracked.id not in self._known:
                self._known.add(tracked.id)
                tracked.info.symmetric = _rows_equal(tensor) and _rows_equal(tensor.grad)


def _rows_equal(tensor: Tensor | None) -> bool:
    if tensor is None or not readable(tensor) or tensor.layout != torch.strided:
        return False
    if tensor.dim() < 2 or len(tensor) < 2 or not tensor.numel():
        return False
    rows = tensor.detach()
    # Kernels treat edge rows differently, so equal rows can differ in the last bits.
    return all(torch.allclose(rest, rows[0], rtol=1e-3, atol=0) for rest in (rows[1], rows))
