"""Temporary changes to torch and to other libraries, and their undoing."""

import inspect
import threading
import types
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NamedTuple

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


class _Layer(NamedTuple):
    """One change, which can be taken back only while no other lies on top of it."""

    is_on_top: Callable[[], bool]
    remove: Callable[[], object]


# Watches in different threads need not end in the order that they began.
_unwanted: list[_Layer] = []
_lock = threading.RLock()


class Patches:
    """The functions that one watch has replaced, and what it takes to put them back.

    A replacement calls the original itself, and runs its observer under the guard on either side,
    so no observer can skip the call, change its result or raise. It pickles, and has the original's
    signature. Once the watch is off, it only calls `when_off` and the original.
    """

    def __init__(
        self, guard: Guard, attending: Callable[[], bool], when_off: Callable[[], object] = bool
    ) -> None:
        self._guard, self._attending, self._when_off = guard, attending, when_off
        self._layers: list[_Layer] = []

    def around(self, owner: Any, name: str, observer: Observer, compiles: bool = False) -> None:
        """Show each call of `owner.name` to the observer. See `wrap` for `compiles`."""
        with _lock:
            own = vars(owner).get(name)
            is_public = inspect.ismodule(owner) and name[0] != "_"
            if is_public and inspect.isfunction(own) and not own.__closure__:
                self._in_place(own, observer)
                return
            wrapper: Any = self.wrap(getattr(owner, name), observer, compiles)
            # pickle looks a function up by these.
            if isinstance(owner, type):
                wrapper.__module__ = owner.__module__
                wrapper.__qualname__ = f"{owner.__qualname__}.{name}"
            else:
                wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
            wrapper = staticmethod(wrapper) if isinstance(own, staticmethod) else wrapper
            setattr(owner, name, wrapper)
        restore = (
            partial(delattr, owner, name) if own is None else partial(setattr, owner, name, own)
        )
        self._layers.append(_Layer(lambda: vars(owner).get(name) is wrapper, restore))

    def _in_place(self, function: Any, observer: Observer) -> None:
        """Observe a function by swapping its code, so that it stays the object that others hold.

        Those who imported it by name are then watched too, and can still pickle it.
        """
        code, keywords, attributes = function.__code__, function.__kwdefaults__, function.__dict__
        original = types.FunctionType(code, function.__globals__, argdefs=function.__defaults__)
        original.__kwdefaults__ = keywords
        patched = (keywords or {}) | {"_gradlab_patch": self.wrap(original, observer)}
        looks = {"__signature__": inspect.signature(function), "__wrapped__": original}
        function.__dict__, function.__kwdefaults__ = looks | attributes, patched
        function.__code__ = _skipped_by_warnings(_forward.__code__)
        never_compile(function)

        def restore() -> None:
            function.__code__, function.__kwdefaults__ = code, keywords
            function.__dict__ = attributes

        self._layers.append(_Layer(lambda: function.__kwdefaults__ is patched, restore))

    def inside(self, decorated: Any, observer: Observer) -> None:
        """Observe the function that a decorator closed over, which by-name imports share."""
        cell = decorated_function(decorated)
        with _lock:
            restore = partial(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = wrapper = self.wrap(cell.cell_contents, observer)
        self._layers.append(_Layer(lambda: cell.cell_contents is wrapper, restore))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._layers.append(_Layer(lambda: True, action))

    def undo(self) -> None:
        """A patch that lies under someone else's stays, idle, until a later watch can remove it."""
        with _lock:
            _unwanted.extend(self._layers)
            self._layers.clear()
            while layer := next((one for one in reversed(_unwanted) if one.is_on_top()), None):
                _unwanted.remove(layer)
                layer.remove()

    def _begin(self, observer: Observer, call: PatchedCall) -> Around | None:
        rest = observer(call) if self._attending() else None
        if rest is not None:
            next(rest, None)
        return rest

    def wrap(self, original: Any, observer: Observer, compiles: bool = False) -> Callable[..., Any]:
        """A replacement for the original, for the caller to put in its place.

        `compiles` is for a `forward`: torch.compile may start from its frame, and must not skip it.
        """
        # It runs with the original's globals, so it takes all that it needs from this scope.
        is_compiling, guard, begin = torch.compiler.is_compiling, self._guard, self._begin
        describe, resume, any_error, when_off = PatchedCall, next, BaseException, self._when_off

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            if not guard.on:
                when_off()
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

        # TorchScript compiles the unwrapped source against the wrapper's globals.
        scope = getattr(inspect.unwrap(original), "__globals__", wrapper.__globals__)
        code = _skipped_by_warnings(wrapper.__code__)
        twin: Any = wraps(original)(types.FunctionType(code, scope, closure=wrapper.__closure__))
        if not compiles:
            never_compile(twin)
        # `getfullargspec` does not follow `__wrapped__`.
        if inspect.isfunction(original) and not hasattr(original, "__wrapped__"):
            twin.__signature__ = inspect.signature(original)
        return twin


def _forward(*args: Any, _gradlab_patch: Callable[..., Any], **kwargs: Any) -> Any:
    return _gradlab_patch(*args, **kwargs)


def _skipped_by_warnings(code: types.CodeType) -> types.CodeType:
    """`warnings` passes over the frames of files that are named like the import machinery's.

    So a warning that a patched function addresses to its caller still reaches that line.
    """
    return code.replace(co_filename=f"{__file__} (unseen by warnings, like importlib._bootstrap)")
