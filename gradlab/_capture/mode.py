"""The torch function mode that shows each call to the tracer, and keeps out of the way."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from gradlab._capture.calls import ESCAPES, Call
from gradlab._capture.patches import never_compile
from gradlab._capture.probe import Probe

_BUILD_NO_GRAPH = frozenset({"shape", "dtype", "device", "requires_grad", "grad_fn", "size", "dim"})


class TracingMode(TorchFunctionMode):
    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self._probe = probe
        self.placed = False  # on the stack, but for a call or a region that has taken it off
        self.calls_left = math.inf  # before tracing gives up on this step
        self._thread = threading.get_ident()

    def present_here(self) -> bool:
        """Modes belong to a thread."""
        return threading.get_ident() == self._thread

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self._probe.deep:
            return func(*args, **kwargs)
        name, access = getattr(func, "__name__", "call"), ""
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "fget", func.__self__)
            name, access = attribute.__name__, name
        if name in _BUILD_NO_GRAPH:
            return func(*args, **kwargs)
        probe = self._probe
        self.calls_left -= 1
        if self.calls_left < 0:
            probe.deep = False
        elif name == "_set_grad_enabled":
            probe.safely(probe.tracer.switch_grad, *args)
        elif name == "detach_":
            probe.safely(probe.tracer.before_detach_, *args)
        result = func(*args, **kwargs)
        if result is None or isinstance(result, Tensor | tuple | list) or name in ESCAPES:
            probe.safely(probe.tracer.observe, Call(name, args, kwargs, result, access))
        return result

    def install(self) -> None:
        self._probe.patches.on_undo(self.leave)
        for owner, name, label in (
            (nn.Parameter, "__new__", "Parameter"),
            (type(torch.autograd.Variable), "__call__", "Variable"),
        ):
            self._probe.patches.around(owner, name, self._constructor(label))
        for attention in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention):
            self._probe.patches.around(attention, "forward", self._attention)
        self.follow_depth()

    def follow_depth(self) -> None:
        """Between traced steps the mode leaves the stack, so that torch calls cost nothing."""
        if not self.present_here():
            return
        if self._probe.deep and not self.placed:
            self.enter()
            self.placed = True
        elif not self._probe.deep and self.placed and self.leave():
            self.placed = False

    def enter(self) -> None:
        """Go under the user's modes, so that they leave the stack as they would without it."""
        stack = _take_stack()
        if self not in stack and self._probe.patches.enabled:
            stack.insert(sum(isinstance(mode, DeviceContext) for mode in stack), self)
        _put_stack(stack)

    def leave(self) -> bool:
        stack = _take_stack()
        _put_stack([mode for mode in stack if mode is not self])
        return self in stack

    @contextmanager
    def absent(self) -> Iterator[bool]:
        was_present = self.placed and self.leave()
        try:
            yield was_present
        finally:
            if was_present:
                self.enter()

    def _constructor(self, label: str) -> Callable[..., Any]:
        """These wrap a tensor without calling any mode."""

        def observer(original: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
            result = original(cls, *args, **kwargs)
            # A Parameter's line is worth having at any depth.
            if self in _stack() or (label == "Parameter" and not self.placed):
                self._probe.safely(self._probe.tracer.observe, Call(label, args, kwargs, result))
            return result

        return observer

    def _attention(self, forward: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """In eval, a mode turns off a fused path with other numbers, so trace it as one call."""
        if module.training or not self.placed:
            return forward(module, *args, **kwargs)
        with self.absent() as tracing:
            result = forward(module, *args, **kwargs)
        if tracing and self._probe.deep:
            call = Call(type(module).__name__, (*args, list(module.parameters())), kwargs, result)
            self._probe.safely(self._probe.tracer.observe, call)
        return result


for _method in (TracingMode.enter, TracingMode.leave):
    never_compile(_method, nor_its_calls=True)


def _stack() -> list[TorchFunctionMode]:
    return torch.overrides._get_current_function_mode_stack()


def _take_stack() -> list[TorchFunctionMode]:
    depth = torch._C._len_torch_function_stack()
    return [torch._C._pop_torch_function_stack() for _ in range(depth)][::-1]


def _put_stack(stack: list[TorchFunctionMode]) -> None:
    for mode in stack:
        torch._C._push_on_torch_function_stack(mode)
