"""Turns many gradients into their snapshots, with one transfer from each device."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import accumulate, repeat
from operator import attrgetter, truediv
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gradlab._capture.measure.norms import SMALLEST, batch_norms, by_device, cpu_norms
from gradlab._capture.measure.readings import Readings
from gradlab._capture.measure.tensors import (
    HEAD,
    PART,
    REAL,
    fits_float32,
    head_of,
    summarize,
    unscaled,
)
from gradlab._capture.torch_internals import flatten_together
from gradlab._trace.events import Backward
from gradlab._trace.model import Stats

_SMALL = 1 << 14
_IS_CPU, _SCALE, _ABSMAX, _NORM = map(attrgetter, ("is_cpu", "scale", "absmax", "norm"))


class Scaled(Protocol):
    """Has the loss scale that a gradient carries. That may itself be an awaited reading."""

    @property
    def scale(self) -> float: ...


def known_norm(grads: Collection[Stats | None]) -> float:
    """The joint norm of those that could be read."""
    norm = math.hypot(*map(_NORM, filter(None, grads)))
    return norm if norm < math.inf else math.hypot(*(s.norm for s in grads if s and not s.unread))


def has_odd_gradient(backward: Backward) -> bool:
    """Whether one may be zero or not finite. One that was zero and stays so has no snapshot."""
    if len(backward.grads) < len(backward.reached):
        return True
    sizes = [*map(_ABSMAX, filter(None, backward.grads.values()))]
    return not (all(sizes) and sum(sizes) < math.inf)


def awaited_norms(readings: Readings, grads: list[Tensor]) -> list[float]:
    """The norms of dense real gradients. Those on a device are in by the next `fetch`.

    Until then they read 1. By then it is too late for a closer look, so there the largest
    magnitude stands in for a norm that is beyond the range of float32's squares.
    """
    if all(map(_IS_CPU, grads)):
        return cpu_norms(grads)
    sizes = [cpu_norms([grad])[0] if grad.is_cpu else 1.0 for grad in grads]

    def fill(batch: list[int], values: list[float]) -> None:
        for index, norm, largest in zip(batch, values, values[len(batch) :], strict=False):
            sizes[index] = norm if SMALLEST < norm < math.inf else largest

    for batch in by_device(grads):
        alike = [grads[index] for index in batch]
        both = torch.cat([batch_norms(alike), batch_norms(alike, math.inf)])
        readings.later(both, partial(fill, batch))
    return sizes


def are_ordinary(sizes: list[float]) -> bool:
    """If not, one is zero, tiny or not finite, and its gradient needs a closer look."""
    return not sizes or (min(sizes) > SMALLEST and sum(sizes) < math.inf)


def brief(owners: Sequence[Scaled], sizes: list[float]) -> Iterator[Stats]:
    sizes = [*map(truediv, sizes, map(_SCALE, owners))]
    return map(Stats, repeat(0.0), sizes, sizes, repeat(True))


def whole(
    readings: Readings, owners: Sequence[Scaled], grads: list[Tensor], keep_values: bool = False
) -> list[Stats]:
    """On a device the sums have float32's accuracy, unless the gradient is of float64."""
    # These have been found readable. Others than dense real ones are summarized one by one.
    plain = [i for i, g in enumerate(grads) if g.dtype in REAL and g.layout is torch.strided]
    plain = [] if keep_values else [index for index in plain if grads[index].numel()]
    batches = [[plain[i] for i in batch] for batch in by_device([grads[i] for i in plain])]
    tables = readings.read([_table([grads[i].detach() for i in batch]) for batch in batches])
    found = _small_together(owners, grads, [index for index in plain if _is_small(grads[index])])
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


def _small_together(
    owners: Sequence[Scaled], grads: list[Tensor], small: list[int]
) -> dict[int, Stats]:
    """Those on the CPU that take less time to add up than a call into torch does, by index."""
    found = {}
    for start in range(0, len(small), PART // _SMALL):
        batch = small[start : start + PART // _SMALL]
        parts = [grads[index] for index in batch]
        ends = [*accumulate(map(Tensor.numel, parts))]
        values, starts = flatten_together(parts).detach().double().numpy(), [0, *ends[:-1]]
        with np.errstate(all="ignore"):
            sums = (np.add.reduceat(values, starts) + 0.0).tolist()  # never -0.0
            sizes = np.sqrt(np.add.reduceat(values * values, starts)).tolist()
            largest = np.maximum.reduceat(np.abs(values), starts).tolist()
        for at, index in enumerate(batch):
            head = values[starts[at] : min(starts[at] + HEAD, ends[at])].tolist()
            found[index] = unscaled(sums[at], sizes[at], largest[at], head, owners[index].scale)
    return found


def _is_small(grad: Tensor) -> bool:
    """The squares of float64 values may need rescaling."""
    return grad.is_cpu and grad.dtype is not torch.float64 and grad.numel() <= _SMALL


def _table(alike: list[Tensor]) -> Tensor:
    """All the sums, then the norms, the largest magnitudes and the first values."""
    wide = torch.promote_types(alike[0].dtype, torch.float32)
    sums = torch.stack([grad.sum(dtype=wide) for grad in alike])
    heads = torch.cat([*map(head_of, alike)]).to(wide)
    return torch.cat([sums, batch_norms(alike), batch_norms(alike, math.inf), heads])
