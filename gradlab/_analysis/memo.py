"""Lets the rules and the views of one report share what they derive from its records."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from msgspec import Struct

from gradlab._analysis.evidence import Cache, cached

Arguments = ParamSpec("Arguments")
Fact = TypeVar("Fact")

_known: ContextVar[Cache | None] = ContextVar("known", default=None)


@contextmanager
def reading() -> Iterator[None]:
    """A block, or a function, during which no record changes. An inner one joins the outer one.

    A record grows for as long as its watch runs, so nothing is remembered beyond the block.
    """
    outer = _known.get()
    token = _known.set({} if outer is None else outer)
    try:
        yield
    finally:
        _known.reset(token)


def once(derive: Callable[Arguments, Fact]) -> Callable[Arguments, Fact]:
    """Derive a fact only once in a `reading`. Callers share it, so none may change it.

    Records and events are told apart by identity, and other arguments by value.
    """

    @functools.wraps(derive)
    def remembered(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Fact:
        if (known := _known.get()) is None:
            with reading():
                return derive(*args, **kwargs)
        given = (*args, *kwargs.values())  # kept, so that no other object takes their addresses
        key = (derive, *kwargs, *(id(arg) if isinstance(arg, Struct) else arg for arg in given))
        return cached(known, key, lambda: (derive(*args, **kwargs), given))[0]

    return remembered
