"""Measures tensors without changing them."""

import math
from typing import Literal

import torch
from torch import Tensor

from gradlab._capture.torch_internals import dispatches_to_python, is_batched
from gradlab._trace.model import RawTensor, Stats

HEAD = 5
_BLOCK = 1024
_SUMMABLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def readable(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor with values in it."""
    subclass = type(tensor) not in (Tensor, torch.nn.Parameter)
    wrapped = subclass and dispatches_to_python(tensor)
    return not (wrapped or is_batched(tensor) or tensor.is_meta or tensor.is_nested)


def summarize(grad: Tensor, keep_values: bool = False, scale: float = 1.0) -> Stats:
    """`scale` is a loss scale to divide out."""
    grad = grad.detach()
    if scale != 1:
        grad = grad.to(torch.promote_types(grad.dtype, torch.float32)) / scale
    raw = _to_raw(grad) if keep_values else None
    if grad.layout != torch.strided:
        grad = grad.to_sparse_coo().coalesce()
        values, head = grad.values().reshape(-1), _sparse_head(grad)
    else:
        values = grad.reshape(-1)
        head = values[:HEAD].tolist()
    if not values.is_complex():
        return Stats(*_reduce(values), head=tuple(head), raw=raw)
    values = values.cpu().to(torch.complex128)
    total = values.sum().item()
    _, norm, absmax = _reduce(values.abs())
    real, imaginary = tuple(z.real for z in head), tuple(z.imag for z in head)
    return Stats(total.real, norm, absmax, False, real, total.imag, imaginary, raw)


def _reduce(values: Tensor) -> tuple[float, float, float]:
    """Sum, norm and largest magnitude, with the range and accuracy of float64."""
    if not values.numel():
        return 0.0, 0.0, 0.0
    if values.dtype not in _SUMMABLE:
        values = values.float()
    low, high = (bound.item() for bound in values.aminmax())
    absmax = max(abs(low), abs(high))
    if absmax == 0:
        return 0.0, 0.0, 0.0
    whole = values.numel() // _BLOCK * _BLOCK
    if values.dtype == torch.float32 and whole >= 16 * _BLOCK and 1e-12 < absmax < 1e12:
        # Short float32 runs are accurate enough, and spare a float64 copy of the tensor.
        blocks, rest = values[:whole].view(-1, _BLOCK), values[whole:]
        sums = torch.cat([blocks.sum(1), rest])
        values = torch.cat([torch.linalg.vector_norm(blocks, dim=1), rest])
    else:
        sums = values = widen(values)
    total, values = widen(sums).sum().item(), widen(values)
    unit = absmax if math.isfinite(absmax) and not 1e-100 < absmax < 1e100 else 1.0
    norm = torch.linalg.vector_norm(values if unit == 1 else values / unit).item() * unit
    return total, norm, absmax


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
    return str(tensor.dtype).removeprefix("torch.")


def quick_sum(tensor: Tensor) -> float | None:
    """One cheap pass that is finite and non-zero for an ordinary tensor; None if it can't tell."""
    if tensor.dtype not in _SUMMABLE or tensor.layout != torch.strided or not readable(tensor):
        return None
    return tensor.item() if tensor.numel() == 1 else tensor.detach().sum().item()


def number(operand: object) -> float | None:
    """The operand's value if it is one real number."""
    if isinstance(operand, (float, int)):
        return float(operand)
    single = isinstance(operand, Tensor) and not operand.is_nested and operand.numel() == 1
    return quick_sum(operand) if single else None  # type: ignore[arg-type]


def non_finite(tensor: Tensor) -> Literal["NaN", "Inf"] | None:
    total = quick_sum(tensor)
    if total is None or math.isfinite(total):
        return None
    return "NaN" if tensor.isnan().any() else "Inf" if tensor.isinf().any() else None
