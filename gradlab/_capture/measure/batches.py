"""Looks into a batch: its tensors, a digest of them, and the row that stands out."""

import itertools
import math
import zlib
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradlab._capture.measure.tensors import readable
from gradlab._trace.progress import Outlier

_ITEMS = 64
_DIGESTED = 1 << 20  # elements of one tensor
_STANDS_OUT = 10  # times the largest magnitude in a typical row
_FEWEST_ROWS = 3


def is_data(value: object) -> bool:
    """Whether it is an ordinary dense tensor with no graph."""
    if type(value) is not Tensor or value.requires_grad or value.is_quantized:
        return False
    return value.layout is torch.strided and readable(value)


def named_tensors(batch: Any, path: str = "batch", depth: int = 3) -> Iterator[tuple[str, Tensor]]:
    """Each tensor, with the expression that leads to it. It runs none of the batch's own code."""
    if is_data(batch):
        yield path, batch
        return
    for key, part in itertools.islice(parts_of(batch), _ITEMS if depth else 0):
        if type(key) in (str, int):
            yield from named_tensors(part, f"{path}[{key!r}]", depth - 1)


def parts_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and items of a dict, a list or a tuple, past any methods that a subclass has."""
    kind = type(value)
    if issubclass(kind, UserDict):  # as a tokenizer's output is
        return dict.items(vars(value).get("data", {}))
    if issubclass(kind, dict):
        return dict.items(value)
    if issubclass(kind, list | tuple):
        return enumerate((list if issubclass(kind, list) else tuple).__iter__(value))
    return ()


def digest(tensor: Tensor, start: int = 0) -> int:
    """A checksum of the values, which goes on from that of earlier tensors."""
    flat = tensor.reshape(-1)[:: tensor.numel() // _DIGESTED | 1]
    copy = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat)
    return zlib.crc32(copy.view(torch.uint8).numpy().tobytes(), start) if len(copy) else start


def outlier(tensors: Mapping[str, Tensor]) -> Outlier | None:
    """The first row with a NaN or Inf, or else the one that is largest for its tensor."""
    found, furthest = None, float(_STANDS_OUT)
    for name, tensor in tensors.items():
        # Integers are ids and labels, whose size means nothing.
        if not (tensor.is_floating_point() and tensor.dim() and tensor.numel()):
            continue
        rows = tensor.cpu().reshape(len(tensor), -1)
        rows = rows.float() if rows.itemsize < 4 else rows
        sizes = rows.abs().nan_to_num(math.inf, math.inf).amax(1)
        row, typical = int(sizes.argmax()), float(sizes.median())
        value = float(rows[row, rows[row].abs().nan_to_num(math.inf, math.inf).argmax()])
        if not math.isfinite(value):
            if math.isnan(value) or math.isfinite(typical):  # else it is a mask
                return Outlier(name, row, value)
        elif len(rows) >= _FEWEST_ROWS and typical and abs(value) / typical > furthest:
            found, furthest = Outlier(name, row, value, typical), abs(value) / typical
    return found
