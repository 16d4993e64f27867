"""Projects tensors of any size onto a few numbers, a piece at a time and so without a copy.

Each element is multiplied by a fixed random factor, and element `i` is added to bucket
`i % BUCKETS`. The factors repeat from block to block, so each block also gets a random sign. Small
tensors cost only their calls, so they go to the host together.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple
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
_SMALL, _SHORT_ROW = 1 << 15, BUCKETS * 4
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


class Pack:
    """Some tensors as they are now. The small ones are copied, end to end, and the others are not.

    A shard's start is its place in the whole.
    """

    def __init__(self, tensors: Sequence[Tensor], starts: Sequence[int] | None = None) -> None:
        self._tensors, self._starts = tensors, starts or [0] * len(tensors)
        sizes = [*map(Tensor.numel, tensors)]
        self._large = [i for i, size in enumerate(sizes) if size > _SMALL]
        self._groups: list[tuple[list[int], _Layout, Tensor]] = []
        with torch.no_grad(), no_autocast():
            for group in _alike(tensors, [i for i, size in enumerate(sizes) if size <= _SMALL]):
                pieces, first = (
                    tuple([(self._starts[i], sizes[i]) for i in group]),
                    tensors[group[0]],
                )
                layout = _layout(pieces, first.dtype, first.device)
                parts = layout.padding.copy()
                parts[1::2] = [tensors[i] for i in group]
                self._groups.append((group, layout, flatten_together(parts).cpu()))

    def checksums(self) -> list[int]:
        """They show a change that is too small for a sketch to show. None of them is 0."""
        found = [0] * len(self._tensors)
        for group, layout, flat in self._groups:
            raw = _bytes(flat)
            for i, place in zip(group, layout.bytes_of, strict=True):
                found[i] = 1 + crc32(raw[place])
        with torch.no_grad(), no_autocast():
            folded = _on_the_host([_folded_bits(self._tensors[i]) for i in self._large])
        for i, bits in zip(self._large, folded, strict=True):
            found[i] = 1 + crc32(_bytes(bits))
        return found

    def sketches(self, times: "Pack | None" = None) -> np.ndarray:
        """A row for each tensor, or for its product with the one in `times`, which is of its kind.

        With a NaN or an Inf, the first number is NaN, and the others are of the finite values.
        """
        found = self._sketches(times)
        for i in np.flatnonzero(~np.isfinite(found).all(1)).tolist():
            finite = self._finite(i)._sketches(times and times._finite(i))
            found[i], found[i, 0] = finite[0], math.nan
        return found

    def _finite(self, place: int) -> "Pack":
        return Pack([self._tensors[place].detach().nan_to_num(0, 0, 0)], [self._starts[place]])

    def _sketches(self, times: "Pack | None") -> np.ndarray:
        found = np.zeros((len(self._tensors), BUCKETS))
        with torch.no_grad(), no_autocast():
            for number, (group, layout, flat) in enumerate(self._groups):
                values = flat * layout.factors
                if times is not None:
                    values *= times._groups[number][2]
                sums = torch.embedding_bag(values.view(-1, _SHORT_ROW), layout.rows, layout.firsts)[
                    0
                ]
                found[group] = sums.numpy().reshape(len(group), -1, BUCKETS).sum(1, float)
            large = [
                _sketch(self._tensors[i], self._starts[i], times._tensors[i] if times else None)
                for i in self._large
            ]
            for i, sums in zip(self._large, _on_the_host(large), strict=True):
                found[i] = sums.numpy()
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
        yield from (group[first : first + 64] for first in range(0, len(group), 64))


def _on_the_host(vectors: list[Tensor]) -> list[Tensor]:
    """In one transfer for each kind."""
    found = [*vectors]
    for group in _alike(vectors, [i for i, vector in enumerate(vectors) if not vector.is_cpu]):
        flat = flatten_together([vectors[i] for i in group]).cpu()
        for i, part in zip(group, flat.split([len(vectors[i]) for i in group]), strict=True):
            found[i] = part
    return found


def _bytes(flat: Tensor) -> memoryview:
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")


class _Layout(NamedTuple):
    """Where small tensors lie when each is padded to whole rows, in line with its buckets."""

    padding: list[Tensor]  # what goes before and after each, with a place for the tensor between
    bytes_of: list[slice]
    factors: Tensor
    rows: Tensor  # counts them all
    firsts: Tensor  # each tensor's first row


@functools.lru_cache(maxsize=32)
def _layout(
    pieces: tuple[tuple[int, int], ...], dtype: torch.dtype, device: torch.device
) -> _Layout:
    """For tensors with these starts and sizes."""
    zeros = torch.zeros(2 * _SHORT_ROW, dtype=dtype, device=device)
    padding, bytes_of, places, firsts, after, end = [], [], [], [], 0, 0
    for start, size in pieces:
        before = start % _SHORT_ROW
        padding += [zeros[: after + before], zeros]
        after = -(before + size) % _SHORT_ROW
        firsts.append(end // _SHORT_ROW)
        bytes_of.append(
            slice((end + before) * dtype.itemsize, (end + before + size) * dtype.itemsize)
        )
        places.append(np.arange(start - before, start + size + after))
        end += before + size + after
    place = np.concatenate(places)
    factors = _table()[place % BLOCK] * np.sign(_table()[place // BLOCK % BLOCK])
    if end <= _SMALL or dtype is torch.float64:  # the sums of a tiny model are nearly exact
        factors = factors.astype(float)
    rows = map(torch.from_numpy, (factors, np.arange(end // _SHORT_ROW), np.array(firsts)))
    return _Layout([*padding, zeros[:after]], bytes_of, *rows)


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
