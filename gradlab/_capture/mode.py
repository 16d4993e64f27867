"""The torch function mode that shows each call of a traced step, and keeps out of the way."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradlab._capture import torch_internals as internals
from gradlab._capture.guard import Guard
from gradlab._capture.hooks import HookTable
from gradlab._capture.loops import ThreadState
from gradlab._capture.state.calls import ESCAPES, Call

_BUILD_NO_GRAPH = frozenset({"shape", "dtype", "device", "requires_grad", "grad_fn", "size", "dim"})
_SHOWN_FIRST = (internals.SET_GRAD_ENABLED, "detach_")


class _Placement:
    """Says that a thread has the mode, and takes it off that thread's stack as the thread ends.

    torch would otherwise release it after Python has left the thread, which crashes the process.
    """

    def __init__(self, mode: "TracingMode") -> None:
        self._mode, self._thread = mode, threading.get_ident()

    def __del__(self, current_thread: Callable[[], int] = threading.get_ident) -> None:
        if self._thread == current_thread():
            self._mode.leave()


class _PerThread(threading.local):
    """Whether this thread has the mode."""

    placement: _Placement | None = None


class TracingMode(TorchFunctionMode):
    """Shows torch calls to the hooks. It owns its place on each thread's stack of modes.

    In steady steps it is off the stack, so that torch calls cost nothing.
    """

    def __init__(
        self, guard: Guard, attending: Callable[[], bool], hooks: HookTable, thread: ThreadState
    ) -> None:
        super().__init__()
        self._guard, self._attending, self._hooks, self._thread = guard, attending, hooks, thread
        self._here = _PerThread()

    @property
    def placed(self) -> bool:
        """Whether this thread has it, if only beneath a call or a region that has taken it off."""
        return self._here.placement is not None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self._thread.loop.sampling.traced:
            return func(*args, **kwargs)
        name, access = getattr(func, "__name__", "call"), ""
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "fget", func.__self__)
            name, access = attribute.__name__, name
        if name in _BUILD_NO_GRAPH:
            return func(*args, **kwargs)
        if name in _SHOWN_FIRST:
            self._guard.run(self._show, self._hooks.before_call, name, args, kwargs, None, access)
        result = func(*args, **kwargs)
        if result is None or isinstance(result, Tensor | tuple | list) or name in ESCAPES:
            self._guard.run(self._show, self._hooks.after_call, name, args, kwargs, result, access)
        return result

    def _show(self, hooks: list[Callable[[Call], None]], *fields: Any) -> None:
        self._thread.loop.sampling.count_call()
        if self._attending():
            call = Call(*fields)
            for hook in hooks:
                hook(call)

    def follow_depth(self) -> None:
        """Join this thread's stack if its loop is traced, and leave it if not."""
        here, traced = self._here, self._thread.loop.sampling.traced
        # Inside a backward pass the stack is a copy, perhaps on one of autograd's own threads.
        if traced == (here.placement is not None) or internals.running_backward_id() != -1:
            return
        if traced:
            here.placement = _Placement(self)
            self.enter()
        elif self.leave():
            here.placement = None

    def withdraw(self) -> None:
        """The watch is over. Another thread that has it keeps it, idle, until that thread ends."""
        self.leave()
        self._here.placement = None

    def enter(self) -> None:
        """Go under the user's modes, so that they leave the stack as they would without it."""
        stack = _take_stack()
        if self not in stack and self._guard.on:
            stack.insert(sum(map(_is_default_device, stack)), self)
        _put_stack(stack)

    def leave(self) -> bool:
        """Get off this thread's stack. False if it was not on it."""
        stack = _take_stack()
        _put_stack([mode for mode in stack if mode is not self])
        return self in stack

    @contextmanager
    def absent(self) -> Iterator[bool]:
        """Leave a stretch of code untraced. Gives whether it would have been traced."""
        was_present = self.placed and self.leave()
        try:
            yield was_present
        finally:
            if was_present:
                self.enter()


def _is_default_device(mode: TorchFunctionMode) -> bool:
    """That of `set_default_device` must stay at the bottom, unlike a `with torch.device` block."""
    return isinstance(mode, internals.DeviceContext) and hasattr(mode, "old_device")


def _take_stack() -> list[TorchFunctionMode]:
    return [internals.pop_mode() for _ in range(internals.mode_count())][::-1]


def _put_stack(stack: list[TorchFunctionMode]) -> None:
    for mode in stack:
        internals.push_mode(mode)
