"""Temporary changes to torch, and their undoing."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

Observer = Callable[..., Any]  # called as observer(original, *args, **kwargs)


def never_compile(function: Any, nor_its_calls: bool = False) -> None:
    """Keep torch.compile from taking gradlab's frames for the user's, after a graph break."""
    dynamo = torch._C._dynamo.eval_frame
    skip, default = dynamo._FrameAction.SKIP, dynamo._FrameAction.DEFAULT
    strategy = dynamo._FrameExecStrategy(skip, skip if nor_its_calls else default)
    dynamo.set_code_exec_strategy(function.__code__, strategy)


class Patches:
    """Once undone, a wrapper that someone still holds only calls the original."""

    def __init__(self) -> None:
        self.enabled = True
        self._undo: list[Callable[[], object]] = []

    def around(self, owner: Any, name: str, observer: Observer) -> None:
        """Route `owner.name` through the observer."""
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
        cell = decorated.__closure__[decorated.__code__.co_freevars.index("func")]
        original = cell.cell_contents
        cell.cell_contents = self._wrap(original, observer)
        self._undo.append(lambda: setattr(cell, "cell_contents", original))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self.enabled = False
        while self._undo:
            self._undo.pop()()

    def _wrap(self, original: Any, observer: Observer) -> Callable[..., Any]:
        is_compiling = torch.compiler.is_compiling

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not self.enabled:
                return original(*args, **kwargs)
            return observer(original, *args, **kwargs)

        never_compile(wrapper)
        never_compile(observer)
        # TorchScript compiles the unwrapped source against the wrapper's globals.
        scope = getattr(inspect.unwrap(original), "__globals__", wrapper.__globals__)
        twin = types.FunctionType(wrapper.__code__, scope, closure=wrapper.__closure__)
        return functools.wraps(original)(twin)
