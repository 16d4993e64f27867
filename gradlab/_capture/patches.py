"""Temporary changes to torch and to other libraries, and their undoing."""

import functools
import inspect
import types
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import torch

from gradlab._capture.guard import Guard
from gradlab._capture.torch_internals import decorated_function, never_compile

# A generator that yields once: what precedes the yield runs before the watched code, and the rest
# after it. If the watched code raises, the generator is closed, so that only its clean-up runs.
Around = Generator[None, None, None]


@dataclass(slots=True)
class PatchedCall:
    """One call of a patched function. `result` and `error` are set once it has ended."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None
    error: BaseException | None = None

    def argument(self, position: int, name: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name)

    def replace_argument(self, position: int, name: str, value: object) -> None:
        if position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs[name] = value


Observer = Callable[[PatchedCall], Around | None]  # a plain function runs before the call


class Patches:
    """The functions that one watch has replaced, and what it takes to put them back.

    A replacement calls the original itself, and runs its observer under the guard on either side,
    so no observer can skip the call, change its result or raise. Once the watch is off, one that
    someone still holds only calls the original.
    """

    def __init__(self, guard: Guard, attending: Callable[[], bool]) -> None:
        self._guard = guard
        self._attending = attending
        self._undo: list[Callable[[], object]] = []

    def around(self, owner: Any, name: str, observer: Observer) -> None:
        """Show each call of `owner.name` to the observer."""
        own = vars(owner).get(name)
        wrapper: Any = self._wrap(getattr(owner, name), observer)
        if isinstance(own, staticmethod):
            wrapper = staticmethod(wrapper)
        setattr(owner, name, wrapper)

        def undo() -> None:
            if vars(owner).get(name) is not wrapper:
                return  # someone patched over it, and their patch must survive
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)

        self._undo.append(undo)

    def inside(self, decorated: Any, observer: Observer) -> None:
        """Observe the function that a decorator closed over, which by-name imports share."""
        cell = decorated_function(decorated)
        original = cell.cell_contents
        cell.cell_contents = self._wrap(original, observer)
        self._undo.append(lambda: setattr(cell, "cell_contents", original))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _begin(self, observer: Observer, call: PatchedCall) -> Around | None:
        rest = observer(call) if self._attending() else None
        if rest is not None:
            next(rest, None)
        return rest

    def _wrap(self, original: Any, observer: Observer) -> Callable[..., Any]:
        # It runs with the original's globals, so it takes all that it needs from this scope.
        is_compiling, guard, begin = torch.compiler.is_compiling, self._guard, self._begin
        describe, resume, any_error = PatchedCall, next, BaseException

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not guard.on:
                return original(*args, **kwargs)
            call = describe(args, kwargs)
            rest = guard.run(begin, observer, call)
            if rest is None:
                return original(*call.args, **kwargs)
            try:
                call.result = original(*call.args, **kwargs)
            except any_error as error:
                call.error = error
                guard.run(rest.close)
                call.error = None  # its traceback leads back to this frame
                raise
            guard.run(resume, rest, None)
            return call.result

        never_compile(wrapper)
        # TorchScript compiles the unwrapped source against the wrapper's globals.
        scope = getattr(inspect.unwrap(original), "__globals__", wrapper.__globals__)
        twin = types.FunctionType(wrapper.__code__, scope, closure=wrapper.__closure__)
        return functools.wraps(original)(twin)
