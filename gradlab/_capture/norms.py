"""The cheapest look at gradients that still tells zero, ordinary and non-finite apart."""

import torch
from torch import Tensor

SMALLEST = 1e-15  # below this, float32 squares may have underflowed
# Each norm is a tensor. A few at a time reuse the same memory, which stays in the CPU's cache;
# thousands at once scatter over the heap, and set off garbage collections.
_AT_ONCE = 32


class Norms:
    """Norms of dense real tensors like the given ones, with one transfer from each device.

    One that is tiny or not finite may only have left its dtype's range.
    """

    def __init__(self, like: list[Tensor]) -> None:
        self._batches: dict[tuple[bool, int, torch.dtype | None], list[int]] = {}
        for index, grad in enumerate(like):
            wide = torch.float32 if grad.dtype.itemsize < 4 else None
            self._batches.setdefault((grad.is_cpu, grad.get_device(), wide), []).append(index)
        self._plain = list(self._batches) == [(True, -1, None)]

    def __call__(self, grads: list[Tensor]) -> list[float]:
        if self._plain and len(grads) <= _AT_ONCE:
            return list(map(Tensor.item, torch._foreach_norm(grads)))
        if self._plain:
            norms: list[float] = []
            for start in range(0, len(grads), _AT_ONCE):
                norms += map(Tensor.item, torch._foreach_norm(grads[start : start + _AT_ONCE]))
            return norms
        norms = [0.0] * len(grads)
        for (_, _, wide), indexes in self._batches.items():
            found = torch._foreach_norm([grads[index] for index in indexes], 2, wide)
            for index, norm in zip(indexes, torch.stack(found).tolist(), strict=True):
                norms[index] = norm
        return norms
