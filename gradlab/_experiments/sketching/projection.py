"""Projects a tensor of any size onto a few numbers, a block at a time and so without a copy."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from gradlab._capture.measure.tensors import widen
from gradlab._trace.sketches import BUCKETS, Flow, Sketch

_ROWS = 64
_BLOCK = BUCKETS * _ROWS * 64  # fits a CPU's cache
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@functools.cache
def _table() -> np.ndarray:
    """Of mean 0 and variance 1. Sizes vary, so that equal changes cannot cancel.

    A RandomState is private, and gives the same numbers in every version of NumPy.
    """
    source = np.random.RandomState(0)
    table = source.uniform(0.5, 1.5, _BLOCK) * source.choice([-1, 1], _BLOCK) / math.sqrt(13 / 12)
    return table.astype(np.float32)


@functools.cache
def _factors(device: torch.device) -> Tensor:
    return torch.from_numpy(_table()).to(device)


def _flat(tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.layout is torch.strided else tensor.detach().to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.reshape(-1)


def sketch(tensor: Tensor, start: int = 0, times: Tensor | None = None) -> Sketch:
    """Of the tensor, or of its product with `times`. A shard's `start` is its place in the whole.

    It uses no matrix product, which autocast and TF32 would round.
    """
    values, other = _flat(tensor), None if times is None else _flat(times)
    start *= 1 + tensor.is_complex()
    factors, done = _factors(values.device), 0
    total = widen(factors.new_zeros(BUCKETS))
    while done < len(values):
        block, offset = divmod(start + done, _BLOCK)
        size = min(_BLOCK - offset, len(values) - done)
        part = values[done : done + size] * factors[offset : offset + size]
        if other is not None:
            part *= other[done : done + size]
        if size < _BLOCK:
            before = offset % BUCKETS
            part = torch.nn.functional.pad(part, (before, -(before + size) % (BUCKETS * _ROWS)))
        sums = widen(part.view(-1, BUCKETS * _ROWS).sum(0)).view(-1, BUCKETS).sum(0)
        total.add_(sums, alpha=math.copysign(1, _table()[-1 - block % _BLOCK]))
        done += size
    return tuple(total.tolist())


def checksum(tensor: Tensor) -> int:
    """Of the bits, for a change that is too small for a sketch to show."""
    values = _flat(tensor)
    bits = values.view(_BITS[values.element_size()])
    return int(bits.sum(dtype=bits.dtype))


def width_of(tensor: Tensor) -> int:
    """A vector's only axis may be the batch."""
    return tensor.shape[-1] if tensor.dim() > 1 else 1


def flow(tensor: Tensor, scale: float = 1.0) -> Flow:
    """The same for any order and any split of the rows. `scale` is a loss scale to divide out."""
    width = width_of(tensor) * (1 + tensor.is_complex())
    rows = _flat(tensor).view(-1, width)
    sums, squares = widen(rows.new_zeros(width)), widen(rows.new_zeros(()))
    for block in map(widen, rows.split(max(1, _BLOCK // width))):
        sums += block.sum(0)
        squares += torch.linalg.vector_norm(block) ** 2
    return Flow(sketch(sums / scale), squares.item() / scale**2, tensor.numel())


def perturb(weight: Tensor, size: float, seed: int) -> None:
    """Change each element by about this share of itself, in the same way on every rank."""
    values = weight.data
    factors = _factors(values.device).roll(7919 * seed)
    for part in values.view(-1).split(_BLOCK) if values.is_contiguous() else (values,):
        noise = factors.repeat(math.ceil(part.numel() / _BLOCK))[: part.numel()]
        part.copy_(part + part * (size * noise.view(part.shape)))
