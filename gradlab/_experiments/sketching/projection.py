"""Projects a tensor of any size onto a few numbers, a block at a time and so without a copy.

Each element is multiplied by a fixed random factor, and element `i` is added to bucket
`i % BUCKETS`. The factors repeat from block to block, so each block also gets a random sign.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from gradlab._capture.measure.tensors import widen
from gradlab._trace.sketches import BUCKETS, Flow, Sketch

_ROW = BUCKETS * 64  # a block is first summed in rows of this length, which is faster
BLOCK = _ROW * 64  # fits a CPU's cache
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.cache
def _table() -> np.ndarray:
    """The factors, of mean 0 and variance 1. Their sizes vary, so that equal changes cannot cancel.

    A RandomState is private, and gives the same numbers in every version of NumPy.
    """
    source = np.random.RandomState(0)
    table = source.uniform(0.5, 1.5, BLOCK) * source.choice([-1, 1], BLOCK) / math.sqrt(13 / 12)
    return table.astype(np.float32)


@functools.cache
def factors_on(device: torch.device) -> Tensor:
    return torch.from_numpy(_table()).to(device)


@functools.lru_cache(maxsize=1024)
def _factors_between(device: torch.device, start: int, stop: int) -> Tensor:
    """Remembered, since taking the slice costs as much as using a small one."""
    return factors_on(device)[start:stop]


def _flat(tensor: Tensor) -> Tensor:
    """The values as a real vector with no graph. A complex number gives two."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.flatten()


def sketch(tensor: Tensor, start: int = 0, times: Tensor | None = None) -> Sketch:
    """Sketch the tensor, or its product with `times`. A shard's `start` is its place in the whole.

    It uses no matrix product, which autocast and TF32 would round.
    """
    values, other = _flat(tensor), None if times is None else _flat(times)
    if tensor.is_complex():
        start *= 2
    count, done, total = values.numel(), 0, None
    while done < count:
        block, offset = divmod(start + done, BLOCK)
        size = min(BLOCK - offset, count - done)
        part = _piece(values, done, size) * _factors_between(values.device, offset, offset + size)
        if other is not None:
            part *= _piece(other, done, size)
        sums = _bucket_sums(part, offset % BUCKETS)
        if block > 0 and _table()[-block % BLOCK] < 0:
            sums = -sums
        total = sums if total is None else total + sums
        done += size
    return (0.0,) * BUCKETS if total is None else tuple(total.tolist())


def _piece(values: Tensor, start: int, size: int) -> Tensor:
    return values if size == values.numel() else values[start : start + size]


def _bucket_sums(part: Tensor, first_bucket: int) -> Tensor:
    """Add each element to its bucket, in float64 but for the first sum over a long part's rows."""
    length = first_bucket + part.numel()
    row = _ROW if length > _ROW else BUCKETS
    if first_bucket or length % row:
        part = torch.constant_pad_nd(part, (first_bucket, -length % row))
    if row == _ROW:
        part = part.view(-1, _ROW).sum(0)
    return widen(part).view(-1, BUCKETS).sum(0)


def checksum(tensor: Tensor) -> int:
    """A sum of the bits, which shows a change that is too small for a sketch to show."""
    values = _flat(tensor)
    bits = values.view(_BITS[values.element_size()])
    return int(bits.sum(dtype=bits.dtype))


def width_of(tensor: Tensor) -> int:
    """The length of the last axis, or 1 for a vector, whose only axis may be the batch."""
    return tensor.shape[-1] if tensor.dim() > 1 else 1


def flow(tensor: Tensor, scale: float = 1.0) -> Flow:
    """Sketch the sum of the rows, which is the same for any order and any split of a batch.

    `scale` is a loss scale to divide out.
    """
    width = 2 * width_of(tensor) if tensor.is_complex() else width_of(tensor)
    rows = _flat(tensor).view(-1, width)
    blocks = rows.split(max(1, BLOCK // width)) if rows.numel() > BLOCK else (rows,)
    first = widen(blocks[0])
    sums, norm = first.sum(0), torch.linalg.vector_norm(first)
    for block in map(widen, blocks[1:]):
        sums += block.sum(0)
        norm = torch.hypot(norm, torch.linalg.vector_norm(block))
    if scale != 1:
        sums /= scale
    size = norm.item() / scale
    return Flow(sketch(sums), size * size, tensor.numel())
