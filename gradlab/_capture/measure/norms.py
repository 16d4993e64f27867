"""The cheapest look at gradients that still tells zero, ordinary and non-finite apart."""

import math
from collections import defaultdict
from operator import attrgetter

import torch
from torch import Tensor

from gradlab._capture.measure.readings import Readings
from gradlab._capture.measure.tensors import PART, in_memory_order
from gradlab._capture.torch_internals import foreach_norm

SMALLEST = 1e-15  # below this, float32 squares may have underflowed
# Each norm is a tensor. A few at a time reuse the same memory, which stays in the CPU's cache;
# thousands at once scatter over the heap, and set off garbage collections.
_AT_ONCE = 32
_DTYPE = attrgetter("dtype")
_WIDE_ENOUGH = {torch.float32, torch.float64}


def norms(readings: Readings, grads: list[Tensor]) -> list[float]:
    """Norms of dense real tensors, now, with one transfer from each device.

    One that is tiny or not finite may only have left its dtype's range.
    """
    on_cpu = [index for index, grad in enumerate(grads) if grad.is_cpu]
    found = dict(zip(on_cpu, cpu_norms([grads[index] for index in on_cpu]), strict=True))
    batches = by_device(grads)
    asked = [batch_norms([grads[index] for index in indexes]) for indexes in batches]
    for indexes, values in zip(batches, readings.read(asked), strict=True):
        found.update(zip(indexes, values, strict=True))
    return [found[index] for index in range(len(grads))]


def cpu_norms(grads: list[Tensor]) -> list[float]:
    if not _WIDE_ENOUGH.issuperset(map(_DTYPE, grads)):
        return [*map(_in_parts, grads)]
    found: list[float] = []
    for start in range(0, len(grads), _AT_ONCE):
        found += map(Tensor.item, foreach_norm(grads[start : start + _AT_ONCE]))
    return found


def by_device(tensors: list[Tensor]) -> list[list[int]]:
    """The indexes of those that are not on the CPU, in groups that one kernel can serve."""
    batches = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            batches[tensor.device, tensor.dtype].append(index)
    return [*batches.values()]


def batch_norms(alike: list[Tensor], order: float = 2) -> Tensor:
    """A device's kernels widen as they read, and make no copy."""
    return torch.stack(foreach_norm(alike, order, torch.float32 if alike[0].itemsize < 4 else None))


def _in_parts(grad: Tensor) -> float:
    """The CPU widens a whole tensor first."""
    wide = torch.promote_types(grad.dtype, torch.float32)
    parts = in_memory_order(grad.detach()).split(PART)
    return math.hypot(*(torch.linalg.vector_norm(part, dtype=wide).item() for part in parts))
