"""Frames that pass for a torch function's real callers, so that its warnings find their line.

Under a mode, a torch function is called again by the mode. Its warnings would name that call, and
escape the user's filters, since `warnings` takes file, line and module from the calling frames.
"""

import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

from torch.overrides import handle_torch_function

STAND_IN = "<gradlab stand-in>"  # their function name
_DEEPEST_LEVEL = 4  # of the callers that torch's Python functions address a warning to
_PASS_ON = (lambda function, args, kwargs: function(*args, **kwargs)).__code__

Invocation = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def through_stand_ins(frame: FrameType | None, invocation: Invocation) -> Invocation:
    """The same call, made from stand-ins for `frame`, which called the mode, and its callers."""
    if sys.gettrace():
        return invocation  # a debugger would stop at each stand-in's line a second time
    levels = 1
    if frame and frame.f_back and frame.f_code is handle_torch_function.__code__:
        frame, levels = frame.f_back.f_back, _DEEPEST_LEVEL  # above the function's first call
    while frame and levels:
        code = _code_at(frame.f_code.co_filename, frame.f_lineno or 1)
        invocation = FunctionType(code, frame.f_globals), invocation, {}
        frame, levels = frame.f_back, levels - 1
    return invocation


def drop_stand_ins(entry: TracebackType | None) -> None:
    """Unlink those that follow this entry of a traceback."""
    while entry and entry.tb_next and entry.tb_next.tb_frame.f_code.co_name == STAND_IN:
        entry.tb_next = entry.tb_next.tb_next


@lru_cache(maxsize=4096)
def _code_at(file: str, line: int) -> CodeType:
    return _PASS_ON.replace(co_filename=file, co_firstlineno=line, co_name=STAND_IN)
