"""The torch function mode that shows each call of a traced step, and keeps out of the way."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradlab._capture import torch_internals as internals
from gradlab._capture.guard import Guard
from gradlab._capture.hooks import HookTable
from gradlab._capture.loops import ThreadState
from gradlab._capture.source.stand_ins import drop_stand_ins, through_stand_ins
from gradlab._capture.state.calls import ESCAPES, GATHERS, LOOKS, Call

_BUILD_NO_GRAPH = frozenset({"shape", "dtype", "device", "requires_grad", "grad_fn", "size", "dim"})
_RESULTS = (Tensor, tuple, list)
_SHOWN_ANYWAY = frozenset({*ESCAPES, *GATHERS, *LOOKS, "register_hook"})
AroundCall = Callable[[Any, Call], Callable[[Any], object] | None]
_SHOWN_FIRST = (internals.SET_GRAD_ENABLED, "detach_")


class _Placement:
    """Says that a thread has the mode. Only that thread holds it, so it dies as the thread ends."""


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
        self.threads: dict[int, weakref.ref[_Placement]] = {}  # those that have it
        self._when_gone: list[Callable[[], None]] = []
        # Is shown each traced call before it runs, and may give a function to show the result to.
        self.around_call: AroundCall | None = None
        self.around_look: AroundCall | None = None  # the same for the calls of a look

    @property
    def placed(self) -> bool:
        """Whether this thread has it, if only beneath a call or a region that has taken it off."""
        return self._here.placement is not None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name, access = getattr(func, "__name__", "call"), ""
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "fget", func.__self__)
            name, access = attribute.__name__, name
        if name in _BUILD_NO_GRAPH and access != "__set__":
            return func(*args, **kwargs)
        caller, sampling = sys._getframe(1), self._thread.loop.sampling
        if caller.f_code.co_filename == internals.CLIPPING_FILE:  # its work is a `Clip` event
            return func(*args, **kwargs)
        traced = sampling.traced
        if name in _SHOWN_FIRST and (traced or sampling.glancing):
            self._guard.run(self._show, self._hooks.before_call, Call(name, args, kwargs, None))
        after = None
        around = self.around_look if sampling.looking else None
        if around := around or (self.around_call if traced else None):
            after = self._guard.run(around, func, Call(name, args, kwargs, None, access, caller))
        if name == internals.SET_GRAD_ENABLED:  # it has no result, and gives no warning
            return func(*args, **kwargs)
        function, positional, keywords = through_stand_ins(caller, (func, args, kwargs))
        try:
            result = function(*positional, **keywords)
        except BaseException as error:
            drop_stand_ins(error.__traceback__)
            raise
        if after is not None:
            self._guard.run(after, result)
        if traced and (isinstance(result, _RESULTS) or result is None or name in _SHOWN_ANYWAY):
            self._guard.run(self._show, None, Call(name, args, kwargs, result, access, caller))
        elif not traced and (sampling := self._thread.loop.sampling).glancing:
            sampling.glancing -= 1
            call = Call(name, args, kwargs, result, access, caller)
            self._guard.run(self._show, self._hooks.on_glance(name), call)
        return result

    def _show(self, hooks: list[Callable[[Call], None]] | None, call: Call) -> None:
        """None stands for the `after_call` hooks that want such a call."""
        self._thread.loop.sampling.count_call()
        if self._attending():
            for hook in self._hooks.after_call(call.name) if hooks is None else hooks:
                hook(call)

    def is_not_wanted(self, args: Any, kwargs: Any) -> bool:
        """The shortcut for a patch that only announces a call of the forward pass."""
        return not self.placed or internals.running_backward_id() != -1

    def announce(self, call: Call, function: Any = None) -> None:
        """Show the hooks, as one ordinary call, what has just run out of the mode's sight.

        With a `function` that would give the same result, the call can also be replayed.
        """
        sampling = self._thread.loop.sampling
        around = self.around_look if sampling.looking else None
        if function and (around := around or (self.around_call if sampling.traced else None)):
            call.caller = sys._getframe(1)
            if after := around(function, call):
                after(call.result)
        if sampling.traced or sampling.glancing:
            self._show(None if sampling.traced else self._hooks.on_glance(call.name), call)

    def follow_depth(self) -> None:
        """Join this thread's stack if its loop is traced or glanced at, and leave it if not."""
        here, sampling = self._here, self._thread.loop.sampling
        traced = sampling.traced or sampling.glancing > 0
        # Inside a backward pass the stack is a copy, perhaps on one of autograd's own threads.
        if traced == (here.placement is not None) or internals.running_backward_id() != -1:
            return
        if traced:
            thread, here.placement = threading.get_ident(), _Placement()
            self.threads[thread] = weakref.ref(here.placement, partial(self._thread_ended, thread))
            self.enter()
        else:
            self.withdraw()

    def withdraw(self, surely: bool = False) -> None:
        """Leave this thread, unless a call or a region that has taken it off will put it back."""
        if self.placed and (self.leave() or surely):
            # First, so that no callback runs: Python would ignore an interrupt that lands in one.
            self.forget_thread(threading.get_ident())
            self._here.placement = None

    def _thread_ended(
        self, thread: int, _: object, current_thread: Callable[[], int] = threading.get_ident
    ) -> None:
        """torch would release the mode after Python has left the thread, and crash the process."""
        if thread == current_thread():
            self.leave()
        self.forget_thread(thread)

    def when_gone(self, action: Callable[[], None]) -> None:
        """Run the action once no thread has the mode.

        A thread can change only its own stack, so the mode may idle there until that thread ends.
        """
        self._when_gone.append(action)
        self.forget_thread(threading.get_ident())

    def forget_thread(self, thread: int) -> None:
        self.threads.pop(thread, None)
        while self._when_gone and not self.threads:
            self._when_gone.pop()()

    def enter(self) -> None:
        """Go under the user's modes, so that they leave the stack as they would without it."""
        if self.placed and self._guard.on:
            _put_stack([self, *(mode for mode in _take_stack() if mode is not self)])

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


def _take_stack() -> list[TorchFunctionMode]:
    return [internals.pop_mode() for _ in range(internals.mode_count())][::-1]


def _put_stack(stack: list[TorchFunctionMode]) -> None:
    for mode in stack:
        internals.push_mode(mode)
