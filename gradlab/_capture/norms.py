"""The cheapest look at gradients that still tells zero, ordinary and non-finite apart."""

import math

import torch
from torch import Tensor

_LARGE = 1 << 14
_CHUNK = 1 << 20  # longer float32 sums lose digits


def batched_norms(grads: list[Tensor]) -> list[float]:
    """Of dense real tensors, with one transfer from each device.

    A norm that is zero or not finite may only have left its dtype's range.
    """
    norms = [0.0] * len(grads)
    batches: dict[tuple[int, torch.dtype], list[int]] = {}
    for index, grad in enumerate(grads):
        if (
            grad.numel() > _LARGE
            and grad.is_cpu
            and grad.dtype == torch.float32
            and grad.is_contiguous()
        ):
            # On a CPU, BLAS reads memory several times faster than the norm kernel.
            parts = grad.detach().view(-1).split(_CHUNK)
            norms[index] = math.sqrt(sum(torch.dot(part, part).item() for part in parts))
        else:
            batches.setdefault((grad.get_device(), grad.dtype), []).append(index)
    for (_, dtype), indexes in batches.items():
        wide = torch.float32 if dtype.itemsize < 4 else None
        found = torch._foreach_norm([grads[index] for index in indexes], 2, wide)
        for index, norm in zip(indexes, torch.stack(found).tolist(), strict=True):
            norms[index] = norm
    return norms
