"""Frames that pass for a torch function's real callers, so that its warnings find their line.

Under a mode, a torch function is called again by the mode. Its warnings would name that call, and
escape the user's filters, since `warnings` takes file, line and module from the calling frames.
"""

import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

from torch.overrides import handle_torch_function

STAND_IN = "<gradlab stand-in>"  # their function name
_DEEPEST_LEVEL = 4  # of the callers that torch's Python functions address a warning to
_PASS_ON = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
_MOST_PLACES = 4096
# By place: its code, which keeps that id taken, and its stand-in's.
_codes: dict[tuple[int, int], tuple[CodeType, CodeType]] = {}

Invocation = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def through_stand_ins(frame: FrameType | None, invocation: Invocation) -> Invocation:
    """The same call, made from stand-ins for `frame`, which called the mode, and its callers."""
    if sys.gettrace():
        return invocation  # a debugger would stop at each stand-in's line a second time
    levels = 1
    if frame and frame.f_back and frame.f_code is handle_torch_function.__code__:
        frame, levels = frame.f_back.f_back, _DEEPEST_LEVEL  # above the function's first call
    while frame and levels:
        # A frame's line is found by a search through its code, so it is asked for once.
        _, code = _codes.get(place := (id(frame.f_code), frame.f_lasti)) or _code_at(place, frame)
        invocation = FunctionType(code, frame.f_globals), invocation, {}
        frame, levels = frame.f_back, levels - 1
    return invocation


def drop_stand_ins(entry: TracebackType | None) -> None:
    """Unlink those that follow this entry of a traceback."""
    while entry and entry.tb_next and entry.tb_next.tb_frame.f_code.co_name == STAND_IN:
        entry.tb_next = entry.tb_next.tb_next


def _code_at(place: tuple[int, int], frame: FrameType) -> tuple[CodeType, CodeType]:
    if len(_codes) >= _MOST_PLACES:
        _codes.clear()
    file, line = frame.f_code.co_filename, frame.f_lineno or 1
    stand_in = _PASS_ON.replace(co_filename=file, co_firstlineno=line, co_name=STAND_IN)
    return _codes.setdefault(place, (frame.f_code, stand_in))
