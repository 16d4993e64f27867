"""Computes in a finer precision, in a further run of a comparison.

Rounding shrinks there, and a fault does not. Only this code of sketching casts the user's tensors.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradlab._capture.context import Context
from gradlab._capture.measure.tensors import REAL, readable
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.state.calls import tensors_in
from gradlab._capture.state.registry import held_by
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import (
    CALL_IMPL,
    DispatchMode,
    buffers_of,
    parameters_of,
    running_backward_id,
    schema_of,
)
from gradlab._trace.sketches import Variant

_aten = torch.ops.aten
_DRAWS = {_aten.normal_, _aten.uniform_, _aten.randn_like, _aten.rand_like}


class FinerPrecision(DispatchMode):
    """Casts the models up, and keeps all that is computed from them from being cast down.

    Tensors are still made in the script's own dtype, so that they get the same random numbers.
    It acts below autocast, whose casts it undoes like any other.
    """

    supports_higher_order_operators = True

    def __init__(self, context: Context, variant: Variant) -> None:
        super().__init__()
        self._context, self._dtype = context, getattr(torch, str(variant.precision))
        self._stored = variant.stored and getattr(torch, variant.stored)
        self._called: WeakTable[bool] = WeakTable()  # modules
        self._coarser = {dtype for dtype in REAL if dtype.itemsize < self._dtype.itemsize}
        self._own_data: WeakTable[Tensor] = WeakTable()  # which others may be views of
        self._without_tf32 = False
        patches = context.patches
        patches.around(nn.Module, CALL_IMPL, self._cast_model)
        # These two lay out buffers of their own by the parameters' dtype.
        patches.around(nn.parallel.DistributedDataParallel, "__init__", self._cast_wrapped)
        patches.around(Optimizer, "add_param_group", self._cast_held)
        self.__enter__()
        patches.on_undo(self._undo)

    def _undo(self) -> None:
        self.__exit__(None, None, None)
        for tensor, data in self._own_data.items():
            now = tensor.data.to(data.device, data.dtype)
            if now.shape == data.shape and not torch.equal(now, data):
                data.copy_(now)
            _set_data(tensor, data if now.shape == data.shape else now)

    def _cast_model(self, call: PatchedCall) -> None:
        if torch.cuda.is_initialized() and not self._without_tf32:
            self._turn_tf32_off()
        if parameters_of(module := call.args[0]):  # some layers check dtypes above the dispatcher
            call.args = module, *_converted(call.args[1:], self._coarser, self._dtype)
        self.cast(module)

    def cast(self, module: nn.Module) -> None:
        """Only the first time, when its weights have been loaded and not yet trained."""
        if self._called.get(module):
            return
        self._cast_all(module)
        for part in nn.Module.modules(module):
            if not self._called.get(part) and self._called.set(part, True) and self._stored:
                for held in (*parameters_of(part).values(), *buffers_of(part).values()):
                    if held is not None and held.dtype in REAL and readable(held):
                        held.data.copy_(held.data.to(self._stored))

    def _cast_wrapped(self, call: PatchedCall) -> None:
        self._cast_all(call.argument(1, "module"))

    def _cast_held(self, call: PatchedCall) -> Around:
        yield
        self._cast(held_by(call.args[0]))

    def _cast_all(self, module: nn.Module) -> None:
        self._cast((*nn.Module.parameters(module), *nn.Module.buffers(module)))

    def _cast(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.dtype in self._coarser and readable(tensor) and tensor.is_leaf:
                _set_data(tensor, self._own_data.set(tensor, tensor.data).to(self._dtype))

    def _turn_tf32_off(self) -> None:
        """torch 2.9 has new switches, and raises if the old ones are read after those were set."""
        self._without_tf32 = True
        cudnn: Any = torch.backends.cudnn
        convolutions = (cudnn.conv, cudnn.rnn) if hasattr(cudnn, "conv") else (cudnn,)
        name, off = ("fp32_precision", "ieee") if hasattr(cudnn, "conv") else ("allow_tf32", False)
        for switches in (torch.backends.cuda.matmul, *convolutions):
            self._context.patches.on_undo(partial(setattr, switches, name, getattr(switches, name)))
            setattr(switches, name, off)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        reals = [t for t in tensors_in((*args, *kwargs.values())) if t.dtype in REAL]
        is_float32 = all(tensor.dtype is torch.float32 for tensor in reals)
        if not reals or (is_float32 and self._dtype is not torch.float32):
            return func(*args, **kwargs)  # the data on its way, or a scaler's own numbers
        if not hasattr(func, "overloadpacket") or func.is_view:
            return func(*args, **kwargs)
        if func.overloadpacket in _DRAWS and args[0].dtype is torch.float64:
            drawn = func(args[0].float(), *args[1:], **kwargs)
            return args[0].copy_(drawn) if schema_of(func).is_mutable else drawn.double()
        if schema_of(func).is_mutable:
            return self._write(func, args, kwargs, reals)
        if kwargs.get("dtype") in self._coarser and not self._may_cast_down(args[0], kwargs):
            kwargs = kwargs | {"dtype": self._dtype}
        cast = partial(_converted, dtypes=self._coarser, to=self._dtype)
        return func(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})

    def _may_cast_down(self, given: Any, kwargs: dict[str, Any]) -> bool:
        """Autograd casts the gradient of a leaf that is in no model, and a scaler its scale."""
        if kwargs["dtype"] is not torch.float32 or not isinstance(given, Tensor):
            return False
        is_gradient = running_backward_id() != -1 and not torch.is_grad_enabled()
        return is_gradient or not (given.dim() or given.requires_grad)

    def _write(self, func: Any, args: Any, kwargs: dict[str, Any], reals: list[Tensor]) -> Any:
        """The target keeps its dtype, and the other operands get it, but for single numbers."""
        if kwargs.get("out") is not None or not (targets := tensors_in(args[:1])):
            return func(*args, **kwargs)
        if (dtype := targets[0].dtype) in REAL and any(t.dtype is not dtype for t in reals):
            cast = partial(_converted, dtypes={*REAL}, to=dtype, axes=1)
            args = (args[0], *map(cast, args[1:]))
        return func(*args, **kwargs)


def _converted(value: Any, dtypes: set[torch.dtype], to: torch.dtype, axes: int = 0) -> Any:
    if type(value) in (list, tuple) and not dtypes.isdisjoint(t.dtype for t in tensors_in(value)):
        return type(value)(_converted(item, dtypes, to, axes) for item in value)
    is_one = isinstance(value, Tensor) and value.dtype in dtypes and value.dim() >= axes
    return value.to(to) if is_one else value


def _set_data(tensor: Tensor, data: Tensor) -> None:
    grad, tensor.grad = tensor.grad, None
    tensor.data = data
    tensor.grad = grad if grad is None else grad.to(data.device, data.dtype)
