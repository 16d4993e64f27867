"""Measures tensors without changing them."""

import functools
import math
from collections.abc import Sequence
from operator import attrgetter, ge
from typing import Any, Literal, TypeGuard

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from gradlab._capture.torch_internals import dispatches_to_python
from gradlab._trace.model import RawTensor, Stats

HEAD = 5
PART = 1 << 20  # the most values that are ever widened at once
Condition = Literal["ordinary", "zero", "NaN", "Inf", "unknown"]
_BLOCK = 1024
REAL = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
_WHOLE = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_COMPUTABLE = frozenset((*REAL, *_COMPLEX, *_WHOLE))  # most kernels refuse the others
_ONLY_TENSORS = {Tensor}
_FORM = attrgetter("dtype", "layout", "is_nested", "is_meta")
_DENSE = {(dtype, torch.strided, False, False) for dtype in REAL}
_NBYTES, _OFFSET = attrgetter("nbytes"), Tensor.storage_offset
_PLAIN = (Tensor, torch.nn.Parameter)


def readable(tensor: Tensor) -> bool:
    """Whether gradlab may compute with its values. All else is unknown, and is left alone."""
    return tensor.dtype in _COMPUTABLE and is_in_memory(tensor)


def has_values(tensor: object) -> TypeGuard[Tensor]:
    """Whether it is a dense tensor of real numbers that can be read, and not empty."""
    if not (isinstance(tensor, Tensor) and tensor.layout is torch.strided and readable(tensor)):
        return False
    return tensor.numel() > 0 and not tensor.is_complex()


def is_in_memory(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor, whose memory is there. Offloading resizes that to 0."""
    if type(tensor) not in _PLAIN and (dispatches_to_python(tensor) or is_lazy(tensor)):
        return False
    if tensor.is_meta or tensor.is_nested:
        return False
    if tensor.layout is not torch.strided:
        return not tensor.is_mkldnn
    if not tensor.is_cpu and tensor.device.type == "xla":  # its values are computed on demand
        return True
    try:
        (storage := tensor.untyped_storage()).data_ptr()  # which raises for a view of a stale one
        room = storage.nbytes() // tensor.itemsize - tensor.storage_offset()
    except RuntimeError:  # one inside `vmap` has no storage, and a stale CUDA graph's output raises
        return False
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel() <= max(room, 0)
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return sum((size - 1) * stride for size, stride in axes) < room


def summarize(grad: Tensor, keep_values: bool = False, scale: float = 1.0) -> Stats:
    """One gradient of any kind, with a sync for each number. `scale` is a loss scale."""
    grad = grad.detach()
    if keep_values and scale != 1:
        grad, scale = grad.to(torch.promote_types(grad.dtype, torch.float32)) / scale, 1.0
    raw = _to_raw(grad) if keep_values else None
    if grad.layout != torch.strided:
        grad = grad.to_sparse_coo().coalesce()
        values, head = grad.values().reshape(-1), _sparse_head(grad)
    else:
        values, head = in_memory_order(grad), head_of(grad).tolist()
    if not values.is_complex():
        return unscaled(*_reduce(values), head, scale, raw)
    values = values.cpu().to(torch.complex128) / scale
    total = values.sum().item()
    _, norm, absmax = _reduce(values.abs())
    real, imaginary = tuple(z.real / scale for z in head), tuple(z.imag / scale for z in head)
    return Stats(total.real, norm, absmax, False, real, total.imag, imaginary, raw)


def unscaled(
    total: float,
    norm: float,
    absmax: float,
    head: list[float],
    scale: float,
    raw: RawTensor | None = None,
) -> Stats:
    first = tuple(head) if scale == 1 else tuple(value / scale for value in head)
    return Stats(total / scale, norm / scale, absmax / scale, head=first, raw=raw)


def in_memory_order(tensor: Tensor) -> Tensor:
    """Flat, and without a copy also of a transposed or channels-last tensor."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.flatten()


def head_of(tensor: Tensor) -> Tensor:
    """Its first values, in the order of its indexes."""
    if not tensor.is_contiguous():  # so that `reshape` has little to copy
        for axis in range(tensor.dim()):
            rows = -(-HEAD // math.prod(tensor.shape[axis + 1 :]))
            tensor = tensor.narrow(axis, 0, min(rows, tensor.shape[axis]))
    return tensor.reshape(-1)[:HEAD]


def _reduce(values: Tensor) -> tuple[float, float, float]:
    """Sum, norm and largest magnitude, with the range and accuracy of float64."""
    count = values.numel()
    if count > PART:
        totals, norms, sizes = zip(*map(_reduce, values.split(PART)), strict=True)
        if any(map(math.isnan, sizes)):
            return math.nan, math.nan, math.nan
        return sum(totals), math.hypot(*norms), max(sizes)
    if not count:
        return 0.0, 0.0, 0.0
    if values.dtype is not torch.float64:
        values = values.float()
    low, high = values.aminmax()
    absmax = max(abs(low.item()), abs(high.item()))
    if absmax == 0:
        return 0.0, 0.0, 0.0
    whole = count // _BLOCK * _BLOCK
    if values.dtype is torch.float32 and whole >= 16 * _BLOCK and fits_float32(absmax):
        # Short float32 runs are accurate enough, and spare a float64 copy.
        rest = values[whole:] if whole < count else None
        blocks = (values if rest is None else values[:whole]).view(-1, _BLOCK)
        sums, values = blocks.sum(1), torch.linalg.vector_norm(blocks, dim=1)
        if rest is not None:
            sums, values = torch.cat([sums, rest]), torch.cat([values, rest])
    else:
        sums = values = widen(values)
    total, values = widen(sums).sum().item(), widen(values)
    unit = absmax if math.isfinite(absmax) and not 1e-100 < absmax < 1e100 else 1.0
    norm = torch.linalg.vector_norm(values if unit == 1 else values / unit).item() * unit
    return total, norm, absmax


def fits_float32(absmax: float) -> bool:
    """Whether the squares of such values add up without overflow or underflow."""
    return 1e-12 < absmax < 1e12


def widen(values: Tensor) -> Tensor:
    if values.dtype is torch.float64:
        return values
    try:
        return values.double()
    except TypeError:  # the device has no float64, as MPS has none
        return values.cpu().double()


def _sparse_head(grad: Tensor) -> list:
    head = torch.zeros(min(HEAD, grad.numel()), dtype=grad.dtype)
    rows = grad.values().reshape(len(grad.values()), math.prod(grad.shape[grad.sparse_dim() :]))
    # Coalesced entries are sorted, so only the first few can fall in the head.
    for index, row in zip(grad.indices().T[:HEAD].tolist(), rows, strict=False):
        start = sum(i * math.prod(grad.shape[axis + 1 :]) for axis, i in enumerate(index))
        part = row[: max(0, len(head) - start)]
        head[start : start + len(part)] = part.cpu()
    return head.tolist()


def _to_raw(tensor: Tensor) -> RawTensor:
    flat = tensor.to_dense().cpu().resolve_conj().resolve_neg().reshape(-1)
    data = torch.empty(flat.shape, dtype=flat.dtype, device="cpu").copy_(flat).view(torch.uint8)
    return RawTensor(dtype_name(tensor), tuple(tensor.shape), data.numpy().tobytes())


def from_raw(raw: RawTensor) -> Tensor:
    dtype = vars(torch).get(raw.dtype)
    if not isinstance(dtype, torch.dtype) or len(raw.data) != math.prod(raw.shape) * dtype.itemsize:
        raise ValueError(f"the saved gradient is damaged: it is no {raw.dtype} tensor {raw.shape}")
    if not raw.data:
        return torch.empty(raw.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(raw.data), dtype=dtype).reshape(raw.shape)


def dtype_name(tensor: Tensor) -> str:
    return _name_of(tensor.dtype)


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_summable(tensor: Tensor) -> bool:
    return tensor.dtype in REAL and tensor.layout is torch.strided and is_in_memory(tensor)


def all_summable(tensors: Sequence[Any]) -> bool:
    """A quick yes for many tensors that are ordinary and not empty. A no may be wrong."""
    if not (
        _ONLY_TENSORS.issuperset(map(type, tensors)) and _DENSE.issuperset(map(_FORM, tensors))
    ):
        return False
    try:
        rooms = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
        sizes = [*map(_NBYTES, tensors)]
        return all(sizes) and all(map(ge, rooms, sizes)) and not any(map(_OFFSET, tensors))
    except RuntimeError:
        return False


def quick_sum(tensor: Tensor) -> float | None:
    """One cheap pass that is finite and non-zero for an ordinary tensor; None if it can't tell."""
    if not is_summable(tensor):
        return None
    if tensor.numel() == 1:
        return tensor.item()
    return (tensor.detach() if tensor.requires_grad else tensor).sum().item()


def is_ordinary(tensor: Tensor | None) -> bool:
    """True for most CPU tensors that are neither zero nor non-finite, and for no other."""
    total = quick_sum(tensor) if tensor is not None and tensor.is_cpu else None
    return total is not None and 0 < abs(total) < math.inf


def number(operand: object) -> float | None:
    """The operand's value if it is one real number."""
    if isinstance(operand, (float, int)):
        return float(operand)
    if isinstance(operand, Tensor) and is_summable(operand) and operand.numel() == 1:
        return operand.item()
    return None


def condition(tensor: Tensor | None) -> Condition:
    total = 0.0 if tensor is None else quick_sum(tensor)
    if total is None:
        return "ordinary" if tensor is not None and readable(tensor) else "unknown"
    if total and math.isfinite(total):
        return "ordinary"
    if tensor is None or not tensor.numel():
        return "zero" if tensor is None else "ordinary"
    low, high = (bound.item() for bound in tensor.detach().aminmax())
    if math.isfinite(low) and math.isfinite(high):
        return "ordinary" if low or high else "zero"
    return "NaN" if math.isnan(low) else "Inf"
