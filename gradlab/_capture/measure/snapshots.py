"""Turns many gradients into their snapshots, with one transfer from each device."""

import itertools
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gradlab._capture.measure.norms import SMALLEST, batch_norms, by_device, norms
from gradlab._capture.measure.readings import Readings
from gradlab._capture.measure.tensors import (
    HEAD,
    PART,
    fits_float32,
    head_of,
    is_summable,
    summarize,
    unscaled,
)
from gradlab._trace.model import Stats

_SMALL = 1 << 14


class Scaled(Protocol):
    """Has the loss scale that a gradient carries. That may itself be an awaited reading."""

    @property
    def scale(self) -> float: ...


def brief(readings: Readings, owners: Sequence[Scaled], grads: list[Tensor]) -> list[Stats | None]:
    """Only the norms of dense real gradients. None for one that is zero, tiny or not finite."""
    return [
        Stats(0.0, size := norm / owner.scale, size, True) if SMALLEST < norm < math.inf else None
        for owner, norm in zip(owners, norms(readings, grads), strict=True)
    ]


def whole(
    readings: Readings, owners: Sequence[Scaled], grads: list[Tensor], keep_values: bool = False
) -> list[Stats]:
    """On a device the sums have float32's accuracy, unless the gradient is of float64."""
    plain = [] if keep_values else [i for i, grad in enumerate(grads) if _is_batchable(grad)]
    batches = [[plain[i] for i in batch] for batch in by_device([grads[i] for i in plain])]
    tables = readings.read([_table([grads[i].detach() for i in batch]) for batch in batches])
    found = {} if keep_values else _small_together(owners, grads)
    for batch, table in zip(batches, tables, strict=True):
        count, end = len(batch), 3 * len(batch)
        for place, index in enumerate(batch):
            total, norm, absmax = table[place : 3 * count : count]
            head = table[end : (end := end + min(HEAD, grads[index].numel()))]
            if fits_float32(absmax) or not 0 < absmax < math.inf:
                found[index] = unscaled(total, norm, absmax, head, owners[index].scale)
    return [
        found.get(index) or summarize(grad, keep_values, owners[index].scale)
        for index, grad in enumerate(grads)
    ]


def _small_together(owners: Sequence[Scaled], grads: list[Tensor]) -> dict[int, Stats]:
    """Those on the CPU that take less time to add up than a call into torch does, by index."""
    small = [i for i, grad in enumerate(grads) if _is_small(grad)]
    found = {}
    for start in range(0, len(small), PART // _SMALL):
        batch = small[start : start + PART // _SMALL]
        parts = [grads[index].detach().flatten() for index in batch]
        ends = [*itertools.accumulate(map(Tensor.numel, parts))]
        values, starts = torch.cat(parts).double().numpy(), [0, *ends[:-1]]
        with np.errstate(all="ignore"):
            sums = (np.add.reduceat(values, starts) + 0.0).tolist()  # never -0.0
            sizes = np.sqrt(np.add.reduceat(values * values, starts)).tolist()
            largest = np.maximum.reduceat(np.abs(values), starts).tolist()
        for at, index in enumerate(batch):
            head = values[starts[at] : ends[at]][:HEAD].tolist()
            found[index] = unscaled(sums[at], sizes[at], largest[at], head, owners[index].scale)
    return found


def _is_small(grad: Tensor) -> bool:
    """The squares of float64 values may need rescaling."""
    plain = grad.is_cpu and is_summable(grad) and grad.dtype is not torch.float64
    return plain and 0 < grad.numel() <= _SMALL


def _is_batchable(grad: Tensor) -> bool:
    return not grad.is_cpu and is_summable(grad) and grad.numel() > 0


def _table(alike: list[Tensor]) -> Tensor:
    """All the sums, then the norms, the largest magnitudes and the first values."""
    wide = torch.promote_types(alike[0].dtype, torch.float32)
    sums = torch.stack([grad.sum(dtype=wide) for grad in alike])
    heads = torch.cat([*map(head_of, alike)]).to(wide)
    return torch.cat([sums, batch_norms(alike), batch_norms(alike, math.inf), heads])
