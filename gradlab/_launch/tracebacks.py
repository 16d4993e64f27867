"""Makes a traceback read as it would without gradlab, and finds the user's line in a stack."""

import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

from gradlab._launch.inheritance import wrap
from gradlab._launch.program import Program

_PACKAGE = Path(__file__).parent.parent
# What stands between Python and the user's code, or between that code and torch. The rest of
# gradlab is there only if the user called it, and so would show under plain `python` too.
_OWN = ("_capture", "_check", "_cli", "_launch", "_teaching", "_support")


def remove_own_frames(error: BaseException) -> None:
    """Take gradlab's frames out of an error, and out of those that it chains or groups."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        current = pending.pop()
        if current is None or id(current) in seen:
            continue
        seen.add(id(current))
        current.__traceback__ = _without_own_frames(current.__traceback__)
        pending += [current.__cause__, current.__context__]
        if isinstance(current, BaseExceptionGroup):
            pending += current.exceptions


def hide_own_frames() -> None:
    """Remove gradlab's frames wherever an error is printed, for a child of the script."""

    def without(show: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) > 2 and isinstance(error := args[1], BaseException):
            args = (args[0], error, _without_own_frames(args[2]), *args[3:])
        for error in args[:2]:
            if isinstance(error, BaseException):
                remove_own_frames(error)
        return show(*args, **kwargs)

    wrap(sys, "excepthook", without)
    wrap(traceback, "format_exception", without)
    wrap(traceback, "print_exception", without)


def user_place(stack: Iterable[tuple[FrameType, int]], program: Program) -> str:
    """The first line in the stack that is the program's own, as `file:line`."""
    for frame, line in stack:
        file = Path(frame.f_code.co_filename)
        beside = file.is_relative_to(program.folder)
        if any(map(file.is_relative_to, program.roots)) or (
            beside and "site-packages" not in file.parts and not file.is_relative_to(_PACKAGE)
        ):
            return f"{file.relative_to(program.folder) if beside else file}:{line}"
    return ""


def _without_own_frames(entry: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while entry is not None:
        file = entry.tb_frame.f_code.co_filename
        if any(Path(file).is_relative_to(_PACKAGE / name) for name in _OWN):
            # A torch function hands itself to the mode, which calls it again: show it once.
            if kept and kept[-1].tb_frame.f_code.co_name == "handle_torch_function":
                del kept[-2:]
        elif not file.startswith("<frozen importlib"):
            kept.append(entry)
        entry = entry.tb_next
    result = None
    for entry in reversed(kept):
        result = TracebackType(result, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return result
