"""Projects a tensor of any size onto a few numbers, a block at a time and so without a copy.

Each element is multiplied by a fixed random factor, and element `i` is added to bucket
`i % BUCKETS`. The factors repeat from block to block, so each block also gets a random sign.
"""

import functools
import math
from collections.abc import Sequence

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


def rows_of(tensors: Sequence[Tensor]) -> Tensor:
    """The values of tensors of one kind and shape, a row for each. A complex number gives two.

    Small tensors cost only their calls, so they are copied together. One alone is not copied.
    """
    first = tensors[0].detach()
    if len(tensors) > 1:
        with torch.no_grad():  # `out` keeps autocast away
            first = torch.stack([*tensors], out=first.new_empty((len(tensors), *first.shape)))
    elif first.layout is not torch.strided:
        first = first.to_dense()
    if first.is_complex():
        first = torch.view_as_real(first.resolve_conj())
    return first.reshape(len(tensors), first.numel() // len(tensors))


def sketch(rows: Tensor, start: int = 0, times: Tensor | None = None) -> Tensor:
    """Sketch each row, or its product with that of `times`.

    A shard's `start` is its place in the whole. No matrix product is used, as autocast and TF32
    would round it.
    """
    count, done, total = rows.shape[1], 0, None
    while done < count:
        block, offset = divmod(start + done, BLOCK)
        size = min(BLOCK - offset, count - done)
        part = _piece(rows, done, size) * _factors_between(rows.device, offset, offset + size)
        if times is not None:
            part *= _piece(times, done, size)
        sums = _bucket_sums(part, offset % BUCKETS)
        if block > 0 and _table()[-block % BLOCK] < 0:
            sums = -sums
        total = sums if total is None else total + sums
        done += size
    return torch.zeros(len(rows), BUCKETS, device="cpu") if total is None else total


def listed(sketches: Tensor, scale: float = 1.0) -> list[Sketch]:
    """As plain numbers. `scale` is a loss scale to divide out."""
    return [*map(tuple, (sketches if scale == 1 else sketches / scale).tolist())]


def _piece(rows: Tensor, start: int, size: int) -> Tensor:
    return rows if size == rows.shape[1] else rows[:, start : start + size]


def _bucket_sums(part: Tensor, first_bucket: int) -> Tensor:
    """Add each element to its bucket, in float64 but for the first sum over a long part."""
    count, length = part.shape[0], first_bucket + part.shape[1]
    row = _ROW if length > _ROW else BUCKETS
    if first_bucket or length % row:
        part = torch.constant_pad_nd(part, (first_bucket, -length % row))
    if row == _ROW:
        part = part.view(count, -1, _ROW).sum(1)
    return widen(part).view(count, -1, BUCKETS).sum(1)


def checksums(rows: Tensor) -> list[int]:
    """A sum of each row's bits, which shows a change that is too small for a sketch to show."""
    bits = rows.view(_BITS[rows.element_size()])
    return bits.sum(1, dtype=bits.dtype).tolist()


def width_of(tensor: Tensor) -> int:
    """The length of the last axis, or 1 for a vector, whose only axis may be the batch."""
    return tensor.shape[-1] if tensor.dim() > 1 else 1


def flow(tensor: Tensor, scale: float = 1.0) -> Flow:
    """Sketch the sum of the rows, which is the same for any order and any split of a batch.

    `scale` is a loss scale to divide out.
    """
    width = 2 * width_of(tensor) if tensor.is_complex() else width_of(tensor)
    rows = rows_of([tensor]).view(-1, width)
    blocks = rows.split(max(1, BLOCK // width)) if rows.numel() > BLOCK else (rows,)
    first = widen(blocks[0])
    sums, norm = first.sum(0, keepdim=True), torch.linalg.vector_norm(first)
    for block in map(widen, blocks[1:]):
        sums += block.sum(0)
        norm = torch.hypot(norm, torch.linalg.vector_norm(block))
    size = norm.item() / scale
    return Flow(listed(sketch(sums), scale)[0], size * size, tensor.numel())
