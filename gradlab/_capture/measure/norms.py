"""The cheapest look at gradients that still tells zero, ordinary and non-finite apart."""

from operator import attrgetter

import torch
from torch import Tensor

from gradlab._capture.torch_internals import foreach_norm

SMALLEST = 1e-15  # below this, float32 squares may have underflowed
# Each norm is a tensor. A few at a time reuse the same memory, which stays in the CPU's cache;
# thousands at once scatter over the heap, and set off garbage collections.
_AT_ONCE = 32
_KIND = attrgetter("is_cpu", "dtype")
_DIRECT = {(True, torch.float32), (True, torch.float64)}  # no transfer, and no wider dtype


def norms(grads: list[Tensor]) -> list[float]:
    """Norms of dense real tensors, with one transfer from each device.

    One that is tiny or not finite may only have left its dtype's range.
    """
    found: list[float] = []
    if {*map(_KIND, grads)} <= _DIRECT:
        for start in range(0, len(grads), _AT_ONCE):
            found += map(Tensor.item, foreach_norm(grads[start : start + _AT_ONCE]))
        return found
    batches: dict[tuple[torch.device, torch.dtype | None], list[int]] = {}
    for index, grad in enumerate(grads):
        wide = torch.float32 if grad.itemsize < 4 else None
        batches.setdefault((grad.device, wide), []).append(index)
    found = [0.0] * len(grads)
    for (_, wide), indexes in batches.items():
        batch = foreach_norm([grads[index] for index in indexes], 2, wide)
        for index, norm in zip(indexes, torch.stack(batch).tolist(), strict=True):
            found[index] = norm
    return found
