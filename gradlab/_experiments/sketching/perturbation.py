"""Changes a model's weights a little, to measure how far its training amplifies rounding.

This is the only code of sketching that writes to a tensor of the user's. It runs only in the extra
run that a comparison starts for the purpose.
"""

import math
from dataclasses import dataclass, field

from torch import Tensor, nn

from gradlab._capture.distributed.dtensors import local_part
from gradlab._capture.measure.tensors import readable
from gradlab._experiments.sketching.projection import BLOCK, factors_on

_SHIFT = 7919  # a prime, by which the noise is rotated from one weight to the next


@dataclass
class Perturbation:
    """Changes each element of each weight by about `size` times itself, alike on every rank."""

    step: int  # a model is changed just before its first call in or after this step
    size: float
    _changed: set[int] = field(default_factory=set)  # the ids of the weights

    def apply(self, model: nn.Module, step: int) -> None:
        """Change the model's weights if the step has come, and each of them only once."""
        if step < self.step:
            return
        for weight in nn.Module.parameters(model):
            local = local_part(weight)
            if id(weight) not in self._changed and readable(local) and local.is_floating_point():
                self._changed.add(id(weight))
                self._add_noise(local.data)

    def _add_noise(self, values: Tensor) -> None:
        factors = factors_on(values.device).roll(_SHIFT * len(self._changed))
        parts = values.view(-1).split(BLOCK) if values.is_contiguous() else (values,)
        for part in parts:
            noise = factors.repeat(math.ceil(part.numel() / BLOCK))[: part.numel()]
            part.copy_(part + part * (self.size * noise.view(part.shape)))
