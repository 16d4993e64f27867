"""Tells the closure that an optimizer was given from the optimizer's own code."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from gradlab._capture.source.namespace import arguments
from gradlab._capture.torch_internals import STEP_WRAPPER


def closure_codes(args: Sequence[Any], kwargs: dict[str, Any]) -> frozenset[CodeType | None]:
    """For the arguments of `step`, the code that runs first when each is called."""
    return frozenset(map(_code_of, filter(callable, (*args[1:], *kwargs.values()))))


def _code_of(closure: Any) -> CodeType | None:
    while isinstance(closure, functools.partial):
        closure = closure.func
    function = closure if inspect.isroutine(closure) else type(closure).__call__
    return getattr(inspect.unwrap(function), "__code__", None)  # `step` may share its decorator


def leading_to_a_closure(frames: Sequence[FrameType]) -> Iterator[int]:
    """The places, in a stack with its innermost frame first, between a `step` and its closure.

    A line search calls one closure from many lines, and each call computes the same loss.
    """
    for step, frame in enumerate(frames):
        if frame.f_code is STEP_WRAPPER:
            codes = closure_codes(*arguments(frame))
            inside = (index for index in reversed(range(step)) if frames[index].f_code in codes)
            yield from range(next(inside, step) + 1, step)
