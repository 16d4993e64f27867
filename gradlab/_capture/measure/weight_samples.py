"""Tells whether weights moved, and by about how much, without a copy of them."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from gradlab._capture.measure.tensors import in_memory_order, readable
from gradlab._capture.torch_internals import version_of

_SAMPLE = 512
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_AT_ONCE = 2048  # pairs, which bounds the memory that a comparison takes


class WeightSample(Struct):
    """An evenly spaced sample of a tensor's values, and perhaps a checksum of them all.

    Both stay on the tensor's device.
    """

    sample: Tensor
    checksum: Tensor | None  # of the bits, in case the sample misses a change
    version: int = 0  # counts most writes in place
    readable: bool = True  # if not, the sample is empty
    most_moved: bool = False  # set by `changes`

    @classmethod
    def of(cls, weight: Tensor, checksum: bool = True) -> "WeightSample":
        version = 0 if weight.is_inference() else version_of(weight)
        if not readable(weight):
            return cls(torch.empty(0, device="cpu"), None, version, readable=False)
        flat = weight.data
        if flat.layout is not torch.strided or not flat.is_contiguous() or flat.is_complex():
            flat = in_memory_order(flat.to_dense())
            flat = torch.view_as_real(flat.resolve_conj()) if flat.is_complex() else flat
            flat = flat.contiguous()
        # An odd stride visits every column of the usual even-width matrix.
        count = flat.numel()
        stride = count // _SAMPLE | 1
        sample = flat.as_strided((-(-count // stride),), (stride,)).clone()
        if count <= _SAMPLE or not checksum:
            return cls(sample, None, version)
        bits = flat.view(-1).view(_BITS[flat.element_size()])
        return cls(sample, bits.sum(dtype=bits.dtype), version)


def changes(pairs: Sequence[tuple[WeightSample, WeightSample]]) -> list[float | None]:
    """For each (before, now), |change| / |weight| over the sample, or None if nothing moved.

    Both must be readable.
    """
    found: list[float | None] = [None] * len(pairs)
    for batch in _batches([now for _, now in pairs]):
        comparable = []
        for index in batch:
            before, now = pairs[index]
            if before.sample.shape != now.sample.shape:
                found[index] = math.nan
            elif now.sample.numel():
                comparable.append(index)
        ratios = _compare([pairs[index] for index in comparable]) if comparable else []
        for index, ratio in zip(comparable, ratios, strict=True):
            found[index] = ratio
    return found


def samples(taken: Sequence[WeightSample]) -> list[np.ndarray]:
    """Their samples, on the host."""
    found: dict[int, np.ndarray] = {}
    for batch in _batches(taken):
        parts = [taken[index].sample for index in batch]
        ends = np.cumsum([part.numel() for part in parts])
        found.update(zip(batch, np.split(_to_host(parts), ends[:-1]), strict=True))
    return [found[index] for index in range(len(taken))]


def _batches(taken: Sequence[WeightSample]) -> list[list[int]]:
    alike = defaultdict(list)
    for index, sample in enumerate(taken):
        alike[sample.sample.device].append(index)
    return [own[i : i + _AT_ONCE] for own in alike.values() for i in range(0, len(own), _AT_ONCE)]


def _to_host(parts: list[Tensor]) -> np.ndarray:
    if len({part.dtype for part in parts}) > 1:  # not every pair of dtypes can be joined
        parts = [part if part.dtype is torch.float64 else part.float() for part in parts]
    return torch.cat(parts).cpu().double().numpy()


def _compare(pairs: list[tuple[WeightSample, WeightSample]]) -> list[float | None]:
    new_parts = [now.sample for _, now in pairs]
    device, counts = new_parts[0].device, np.array([part.numel() for part in new_parts])
    summed = [(a.checksum, b.checksum) for a, b in pairs]
    differ = [a.to(device) != b for a, b in summed if a is not None and b is not None]
    flags = [torch.stack(differ).to(new_parts[0].dtype)] if differ else []
    values = _to_host([*(before.sample.to(device) for before, _ in pairs), *new_parts, *flags])
    old, new, hidden = np.split(values, [counts.sum(), 2 * counts.sum()])
    starts, elsewhere = counts.cumsum() - counts, iter(hidden)
    with np.errstate(all="ignore"):
        moved = (new != old) & ~(np.isnan(new) & np.isnan(old))
        sizes = np.sqrt(np.add.reduceat(old * old, starts)).tolist()
        distances = np.sqrt(np.add.reduceat((new - old) ** 2, starts)).tolist()
    shares = (np.add.reduceat(moved, starts, dtype=int) / counts).tolist()
    found: list[float | None] = []
    for (before, now), share, distance, size in zip(pairs, shares, distances, sizes, strict=True):
        unsampled = before.checksum is not None and now.checksum is not None and next(elsewhere)
        if not share:
            found.append(0.0 if unsampled else None)
        else:
            now.most_moved = now.checksum is None or share > 0.5
            ratio = distance / size if size else math.inf
            found.append(ratio if math.isfinite(size) else math.nan)
    return found
