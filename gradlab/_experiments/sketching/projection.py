"""Projects tensors of any size onto a few numbers, a piece at a time and so without a copy.

Each element is multiplied by a fixed random factor, and element `i` is added to bucket
`i % BUCKETS`. The factors repeat from block to block, so each block also gets a random sign. Small
tensors cost only their calls, so they go to the host together.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from zlib import crc32

import numpy as np
import torch
from torch import Tensor

from gradlab._capture.measure.tensors import widen
from gradlab._capture.torch_internals import flatten_together, no_autocast
from gradlab._trace.sketches import BUCKETS

_ROW = BUCKETS * 64  # a block is first summed in rows of this length, which is faster
BLOCK = _ROW * 64  # fits a CPU's cache
_BLOCKS_ON_A_DEVICE = 128  # at once, since there each call launches a kernel
_SMALL = 1 << 13
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COLUMNS = 4096  # that a large tensor's bits are added up in
_ROW_BUCKETS = 16


@functools.cache
def _table() -> np.ndarray:
    """The factors, of mean 0 and variance 1. Their sizes vary, so that equal changes cannot cancel.

    A RandomState is private, and gives the same numbers in every version of NumPy.
    """
    source = np.random.RandomState(0)
    table = source.uniform(0.5, 1.5, BLOCK) * source.choice([-1, 1], BLOCK) / math.sqrt(13 / 12)
    return table.astype(np.float32)


@functools.cache
def _factors_on(device: torch.device) -> Tensor:
    return torch.from_numpy(_table()).to(device)


def real_values(tensor: Tensor) -> Tensor:
    """Dense and real: a complex number gives two."""
    if tensor.layout is not torch.strided:
        tensor = tensor.detach().to_dense()
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def sketches(
    tensors: Sequence[Tensor], starts: Sequence[int], times: Sequence[Tensor] | None = None
) -> np.ndarray:
    """A row for each tensor, or for its product with one of `times`.

    A shard's start is its place in the whole. If there is a NaN or an Inf, the first number is NaN,
    and the others are those of the finite values.
    """
    found = _sketches(tensors, starts, times)
    for i in np.flatnonzero(~np.isfinite(found).all(1)).tolist():
        finite = [[own[i].detach().nan_to_num(0, 0, 0)] for own in (tensors, times) if own]
        found[i] = _sketches(finite[0], starts[i : i + 1], finite[1] if times else None)
        found[i, 0] = math.nan
    return found


def _sketches(
    tensors: Sequence[Tensor], starts: Sequence[int], times: Sequence[Tensor] | None
) -> np.ndarray:
    found = np.zeros((len(tensors), BUCKETS))
    sizes = [tensor.numel() for tensor in tensors]
    with torch.no_grad(), no_autocast(), np.errstate(all="ignore"):
        small = [i for i, size in enumerate(sizes) if 0 < size <= _SMALL]
        for group in _alike(tensors, small):
            factors, buckets = _layout(tuple((starts[i], sizes[i]) for i in group))
            values = _together(tensors, group).double().numpy() * factors
            if times is not None:
                values *= _together(times, group).double().numpy()
            found[group] = np.bincount(buckets, values, len(group) * BUCKETS).reshape(-1, BUCKETS)
        large = [i for i, size in enumerate(sizes) if size > _SMALL]
        sums = [_sketch(tensors[i], starts[i], None if times is None else times[i]) for i in large]
        for group in _alike(sums, range(len(sums))):
            found[[large[i] for i in group]] = _together(sums, group).view(-1, BUCKETS).numpy()
    return found


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """They show a change that is too small for a sketch to show. None of them is 0."""
    found = [0] * len(tensors)
    with torch.no_grad(), no_autocast():
        tensors = [t if t.numel() <= _SMALL else _folded_bits(t) for t in tensors]
        for group in _alike(tensors, range(len(tensors))):
            raw, end = _bytes(_together(tensors, group)), 0
            for i in group:
                start, end = end, end + tensors[i].nbytes
                found[i] = 1 + crc32(raw[start:end])
    return found


def sum_of_bits(tensor: Tensor) -> int:
    """A checksum that is the same for any order of the values, and adds up over their parts."""
    with torch.no_grad():
        return int(tensor.reshape(-1).view(_BITS[tensor.element_size()]).sum())


def _alike(tensors: Sequence[Tensor], indexes: Sequence[int]) -> Iterator[list[int]]:
    """The indexes in groups of one dtype and device, none of which is large."""
    groups: dict[object, list[int]] = {}
    for i in indexes:
        groups.setdefault((tensors[i].dtype, tensors[i].device), []).append(i)
    for group in groups.values():
        yield from (group[first : first + 128] for first in range(0, len(group), 128))


def _together(tensors: Sequence[Tensor], group: list[int]) -> Tensor:
    flat: Tensor = flatten_together([tensors[i] for i in group])
    return flat.detach().cpu()


def _bytes(flat: Tensor) -> memoryview:
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")


@functools.lru_cache(maxsize=32)
def _layout(pieces: tuple[tuple[int, int], ...]) -> tuple[np.ndarray, np.ndarray]:
    """For tensors that lie end to end, with these starts and sizes: the factors and the buckets."""
    places = np.concatenate([np.arange(start, start + size) for start, size in pieces])
    rows = np.repeat(np.arange(len(pieces)), [size for _, size in pieces])
    signs = np.sign(_table()[places // BLOCK % BLOCK])
    return _table()[places % BLOCK] * signs, rows * BUCKETS + places % BUCKETS


def _sketch(tensor: Tensor, start: int, times: Tensor | None) -> Tensor:
    """No matrix product is used, as TF32 would round it."""
    flat, factors = tensor.reshape(-1), _factors_on(tensor.device)
    others = None if times is None else times.reshape(-1)
    most = 1 if tensor.is_cpu else _BLOCKS_ON_A_DEVICE
    done, sums = 0, []
    while done < len(flat):
        offset = (start + done) % BLOCK
        blocks = 1 if offset else max(1, min(most, (len(flat) - done) // BLOCK))
        size = min(blocks * BLOCK - offset, len(flat) - done)
        part = flat[done : done + size].view(blocks, -1) * factors[offset : offset + size // blocks]
        if others is not None:
            part *= others[done : done + size].view(blocks, -1)
        first, length = offset % _ROW, part.shape[1]
        if first or length % _ROW:
            part = torch.constant_pad_nd(part, (first, -(first + length) % _ROW))
        sums.append(part.view(blocks, -1, _ROW).sum(1))
        done += size
    by_block = widen(torch.cat(sums)).view(-1, _ROW // BUCKETS, BUCKETS).sum(1)
    return (by_block * factors[start // BLOCK :][: len(by_block), None].sign()).sum(0)


def _folded_bits(tensor: Tensor) -> Tensor:
    """Its columns' sums of bits show a last digit, and its rows' sums a sign or a move."""
    flat, kind = tensor.detach().reshape(-1), _BITS[tensor.element_size()]
    whole = len(flat) // _COLUMNS * _COLUMNS
    table = flat[:whole].view(-1, _COLUMNS)
    rows = table.sum(1) if flat.is_floating_point() else table.view(kind).sum(1, dtype=kind)
    return torch.cat(
        [table.view(kind).sum(0, dtype=kind), rows.view(kind), flat[whole:].view(kind)]
    )


def width_of(tensor: Tensor) -> int:
    """The length of the last axis, or 1 for a vector, whose only axis may be the batch."""
    return tensor.shape[-1] if tensor.dim() > 1 else 1


def row_sketches(tensor: Tensor, apart: bool) -> np.ndarray:
    """A short sketch of each row and then its squared norm, or unless `apart` only their sums."""
    with torch.no_grad(), no_autocast(), np.errstate(all="ignore"):
        rows = real_values(tensor).reshape(-1, width_of(tensor) * (1 + tensor.is_complex()))
        width, found = rows.shape[1], []
        dtype = torch.promote_types(rows.dtype, torch.float32)
        factors = _row_factors(width, rows.device, dtype)
        is_plain = rows.dtype is dtype
        for block in (rows,) if is_plain else rows.split(1 + _BLOCKS_ON_A_DEVICE * BLOCK // width):
            block = block if is_plain else block.to(dtype)
            norms = torch.linalg.vector_norm(block, dim=1, keepdim=True)
            if not apart:
                block, norms = block.sum(0, keepdim=True), widen(norms).norm(dim=0, keepdim=True)
            found.append(torch.cat([block @ factors, norms.to(dtype)], 1).cpu().numpy())
        joined = np.concatenate(found, dtype=np.float64)
        joined[:, -1] **= 2
        return joined


def token_sketches(tensor: Tensor) -> np.ndarray:
    """The same with a row for each integer, whose size says nothing of how much it matters."""
    phases = tensor.cpu().numpy().reshape(-1, 1) * _table()[:_ROW_BUCKETS].astype(np.float64)
    return np.column_stack([np.sin(phases + 1) * (2 / _ROW_BUCKETS) ** 0.5, np.ones(len(phases))])


@functools.lru_cache(maxsize=64)
def _row_factors(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    factors = np.random.RandomState(width).standard_normal((width, _ROW_BUCKETS))
    return torch.from_numpy(factors / _ROW_BUCKETS**0.5).to(dtype).to(device)
