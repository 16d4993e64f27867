"""Temporary changes to torch and to other libraries, and their undoing."""

import inspect
import threading
import types
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct

from gradlab._capture.guard import Guard
from gradlab._capture.lookalikes import lookalike, lookalike_code, skipped_by_warnings
from gradlab._capture.torch_internals import decorated_function, never_compile

# A generator that yields once: what precedes the yield runs before the watched code, and the rest
# after it. If the watched code raises, the generator is closed, so that only its clean-up runs.
Around = Generator[None, None, None]


class PatchedCall(Struct):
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
# Is given a call's arguments. None sends the call to the observers, and True lets it pass unseen. A
# function is called afterwards in their place, with the call's error or None.
Shortcut = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class _Layer(NamedTuple):
    """One change, which can be taken back only while no other lies on top of it."""

    is_on_top: Callable[[], bool]
    remove: Callable[[], object]


# Watches in different threads need not end in the order that they began.
_unwanted: list[_Layer] = []
_lock = threading.RLock()


class _Observed:
    """What a patched function runs: the original, with its observers under the guard on each side.

    So no observer can skip the call, change its result or raise.
    """

    def __init__(self, patches: "Patches", original: Any, observer: Observer) -> None:
        self.patches, self.original, self.observers = patches, original, [observer]
        self.shortcut: Shortcut | None = None
        self.keeps_log = False  # it comes in every step, and makes no event

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies a script's class with its methods. The copy is not watched."""
        return partial, (self.original,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        guard, original = self.patches.guard, self.original
        if not guard.on:
            self.patches.when_off()
            return original(*args, **kwargs)
        if self.shortcut and (after := guard.run_logged(self.shortcut, args, kwargs)):
            if after is True:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                guard.run_logged(after, error)
                raise
            guard.run_logged(after, None)
            return result
        call = PatchedCall(args, kwargs)
        begun = guard.run(self._begin, call)
        if not begun:
            return original(*call.args, **kwargs)
        try:
            call.result = original(*call.args, **kwargs)
        except BaseException as error:
            call.error = error
            for rest in begun:
                guard.run(rest.close)
            call.error = None  # its traceback leads back to this frame
            raise
        for rest in begun:
            guard.run(next, rest, None)
        return call.result

    def _begin(self, call: PatchedCall) -> list[Around]:
        """The observer that came last is the outermost."""
        begun: list[Around] = []
        if self.patches.attending(self.keeps_log):
            for observer in self.observers[::-1]:
                if (rest := observer(call)) is not None:
                    next(rest, None)
                    begun.insert(0, rest)
        return begun


_Observed.__call__.__code__ = skipped_by_warnings(_Observed.__call__.__code__)
never_compile(_Observed.__call__)


class Patches:
    """The functions that one watch has replaced, and what it takes to put them back.

    Each is replaced once, by a lookalike, however many observers it has. Once the watch is off,
    that only calls `when_off` and the original.
    """

    def __init__(
        self, guard: Guard, attending: Callable[[bool], bool], when_off: Callable[[], object] = bool
    ) -> None:
        self.guard, self.attending, self.when_off = guard, attending, when_off
        self._layers: list[_Layer] = []
        self._observed: dict[tuple[object, str], _Observed] = {}

    def around(
        self,
        owner: Any,
        name: str,
        observer: Observer,
        compiles: bool = False,
        shortcut: Shortcut | None = None,
        keeps_log: bool = False,
    ) -> None:
        """Show each call of `owner.name` to the observer. Asking twice is as asking once.

        `compiles` is for a `forward`: torch.compile may start from its frame, and must not skip it.
        A call closes the step log, unless it takes the `shortcut` or is one that `keeps_log`.
        """
        if (known := self._observed.get((owner, name))) is not None:
            if observer not in known.observers:
                known.observers.append(observer)
            return
        with _lock:
            observed = self._observed[owner, name] = _Observed(self, getattr(owner, name), observer)
            observed.shortcut, observed.keeps_log = shortcut, keeps_log
            own = vars(owner).get(name)
            is_public = inspect.ismodule(owner) and name[0] != "_"
            if is_public and inspect.isfunction(own) and not own.__closure__:
                self._in_place(own, observed)
            else:
                self._replace(owner, name, observed, compiles)

    def _replace(self, owner: Any, name: str, observed: _Observed, compiles: bool) -> None:
        own, original = vars(owner).get(name), observed.original
        takes_class = isinstance(inspect.getattr_static(owner, name, None), classmethod)
        if takes_class:  # which may be a subclass, and is then the call's first argument
            original = observed.original = original.__func__
        function = lookalike(original, observed)
        if not compiles:
            never_compile(function)
        # pickle looks a function up by these.
        if isinstance(owner, type):
            function.__module__ = owner.__module__
            function.__qualname__ = f"{owner.__qualname__}.{name}"
        else:
            function.__module__, function.__qualname__ = owner.__name__, name
        placed: Any = staticmethod(function) if isinstance(own, staticmethod) else function
        placed = classmethod(function) if takes_class else placed
        setattr(owner, name, placed)

        def restore() -> None:
            if inspect.isfunction(original):  # the script may have assigned others
                original.__defaults__ = function.__defaults__
                original.__kwdefaults__ = function.__kwdefaults__
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)

        self._layers.append(_Layer(lambda: vars(owner).get(name) is placed, restore))

    def _in_place(self, function: Any, observed: _Observed) -> None:
        """Observe a function by swapping its code, so that it stays the object that others hold.

        Those who imported it by name are then watched too, and can still pickle it.
        """
        code, attributes = function.__code__, function.__dict__
        original = types.FunctionType(code, function.__globals__, argdefs=function.__defaults__)
        original.__kwdefaults__ = function.__kwdefaults__
        original.__annotations__, observed.original = function.__annotations__, original
        function.__dict__ = {"__wrapped__": original} | attributes  # for `inspect.getsource`
        function.__code__ = placed = lookalike_code(code, observed)
        never_compile(function)

        def restore() -> None:
            function.__code__, function.__dict__ = code, attributes

        self._layers.append(_Layer(lambda: function.__code__ is placed, restore))

    def inside(self, decorated: Any, observer: Observer, shortcut: Shortcut | None = None) -> None:
        """Observe the function that a decorator closed over, which by-name imports share."""
        cell = decorated_function(decorated)
        with _lock:
            restore = partial(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = wrapper = self.wrap(cell.cell_contents, observer, shortcut)
        self._layers.append(_Layer(lambda: cell.cell_contents is wrapper, restore))

    def wrap(
        self, original: Any, observer: Observer, shortcut: Shortcut | None = None
    ) -> Callable[..., Any]:
        """A replacement for the original, for the caller to put in its place."""
        observed = _Observed(self, original, observer)
        observed.shortcut = shortcut
        function = lookalike(original, observed)
        never_compile(function)
        return function

    def on_undo(self, action: Callable[[], object]) -> None:
        self._layers.append(_Layer(lambda: True, action))

    def undo(self) -> None:
        """A patch that lies under someone else's stays, idle, until a later watch can remove it."""
        with _lock:
            _unwanted.extend(self._layers)
            self._layers.clear()
            self._observed.clear()
            while layer := next((one for one in reversed(_unwanted) if one.is_on_top()), None):
                _unwanted.remove(layer)
                layer.remove()
