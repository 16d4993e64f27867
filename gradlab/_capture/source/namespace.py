"""Walks the user's variables to learn what they call things. It runs none of their code."""

import itertools
import sys
from collections import deque
from collections.abc import Container, Iterator
from contextlib import suppress
from inspect import CO_OPTIMIZED, CO_VARARGS, CO_VARKEYWORDS
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from gradlab._capture.source.ipython import shell_variables
from gradlab._capture.torch_internals import BUFFERS, CHILDREN

_MAX_ITEMS = 64
_MAX_OBJECTS = 20_000
_OPAQUE = (str, bytes, int, float, type, ModuleType, FunctionType, type(None))
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


class Variable(NamedTuple):
    """A value, with the expression that leads to it from a frame's variables."""

    path: str
    value: Any
    frame: FrameType
    depth: int
    root: str  # the frame's variable that the path begins with


def is_a(value: object, kinds: Any) -> bool:
    """Like isinstance, but it never asks a lazy proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def arguments(frame: FrameType) -> list[Any]:
    """The present values of the frame's parameters, in order."""
    values = dict(_locals(frame))
    return [values[name] for name in parameter_names(frame) if name in values]


def parameter_names(frame: FrameType) -> tuple[str, ...]:
    code = frame.f_code
    starred = bool(code.co_flags & CO_VARARGS) + bool(code.co_flags & CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def variables(
    frames: list[FrameType], depth: int, only: Container[str] | None = None
) -> Iterator[Variable]:
    """Values reachable from the frames' variables, or from those that `only` names.

    The shortest paths come first, and among those the outer frames'.
    """
    queue: deque[Variable] = deque()
    scopes = [(frame, _locals(frame)) for frame in reversed(frames)]
    scopes += [(f, [*f.f_globals.items()]) for f in {id(f.f_globals): f for f in frames}.values()]
    not_the_users = shell_variables()
    for frame, items in scopes:
        queue.extend(
            Variable(name, value, frame, 0, name)
            for name, value in items
            if only is None or name in only
            if not issubclass(type(value), _OPAQUE) and type(name) is str and name[:1] != "_"
            if not_the_users.get(name) is not value
        )
    seen: dict[int, object] = {}
    while queue and len(seen) < _MAX_OBJECTS:
        found = queue.popleft()
        if is_a(found.value, _OPAQUE):
            continue
        yield found
        if id(found.value) in seen:
            continue
        seen[id(found.value)] = found.value
        if is_a(found.value, torch.nn.Module) and depth > 1:
            queue.extend(_module_parts(found))
        elif found.depth < depth and not is_a(found.value, torch.Tensor):
            queue.extend(
                Variable(found.path + step, part, found.frame, found.depth + 1, found.root)
                for step, part in _parts(found.value)
                if not issubclass(type(part), _OPAQUE)
            )


def _locals(frame: FrameType) -> list[tuple[str, Any]]:
    scope = frame.f_locals
    items = list(scope.items())
    code = frame.f_code
    # Before Python 3.13 this is a snapshot that the frame keeps, so it would keep graphs alive.
    # Three references mean that only the frame and this function hold it.
    if type(scope) is dict and code.co_flags & CO_OPTIMIZED and sys.getrefcount(scope) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            scope.pop(name, None)
    return [(name, value) for name, value in items if isinstance(name, str) and name.isidentifier()]


def _module_parts(found: Variable) -> Iterator[Variable]:
    attributes = dict(vars(found.value))  # copies, since another thread may be changing them
    plain = {k: v for k, v in attributes.items() if k not in _MODULE_INTERNALS}
    for group in (attributes.get(CHILDREN, {}), attributes.get(BUFFERS, {}), plain):
        for name, part in [*group.items()]:
            # A module's own tree costs no depth, however deep it is.
            yield Variable(
                f"{found.path}.{name}", part, found.frame, min(found.depth, 1), found.root
            )


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if is_a(value, dict):
        # Keys alone: making pairs can start a collection, during which another thread may run.
        for key in list(itertools.islice(dict.keys(value), _MAX_ITEMS)):
            if type(key) in (str, int):
                yield f"[{key!r}]", dict.get(value, key)
    elif is_a(value, tuple) and type(fields := vars(type(value)).get("_fields")) is tuple:
        yield from zip((f".{name}" for name in fields), tuple.__iter__(value), strict=False)
    elif is_a(value, list | tuple | deque):
        base: Any = next(kind for kind in (list, tuple, deque) if is_a(value, kind))
        count = base.__len__(value)
        # Both ends, since a log's newest entries are the ones that were traced.
        for index in sorted({*range(min(count, _MAX_ITEMS)), *range(max(0, count - 16), count)}):
            with suppress(IndexError):  # another thread is emptying it
                yield f"[{index}]", base.__getitem__(value, index)
    elif not is_a(value, torch.optim.Optimizer):
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        for name, item in dict(attributes).items():
            yield f".{name}", item
