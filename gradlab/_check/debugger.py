"""pdb, opened on one of the user's frames from inside gradlab's own."""

import pdb
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import Any

from gradlab._support.user_files import is_users


class Quit(BaseException):
    """The user left the debugger. Not an Exception, so that the script lets it out."""


class Debugger(pdb.Pdb):
    """It opens on the innermost frame of the user's, and has a `why` command.

    With `on_quit` the script still runs: it can be stepped through, and quitting ends it.
    """

    def __init__(self, roots: Iterable[Path], on_quit: Callable[[], None] | None = None) -> None:
        super().__init__(skip=["gradlab", "gradlab.*"], nosigint=True)
        self._roots, self._on_quit = tuple(roots), on_quit

    def do_why(self, argument: str) -> None:
        """why expression[, loss=expression]

        Say why the .grad of a parameter, module or tensor is None, zero or stale.
        """
        text = argument.strip()
        whole = text.startswith("(") and text.endswith(")")
        self.default(f"__import__('gradlab').why{text if whole else f'({text})'}")

    def stop_in(self, frame: FrameType) -> None:
        """Unlike `set_trace`, it prompts now: a library may not return to the frame for hours."""
        self.reset()
        for outer, _ in self.get_stack(frame, None)[0] if self._on_quit else ():
            outer.f_trace = self.trace_dispatch
        self.interaction(frame, None)
        if self._on_quit and (self.breaks or self.stoplineno != -1 or self.returnframe):
            sys.settrace(self.trace_dispatch)

    def post_mortem(self, traceback: TracebackType | None) -> None:
        """A script that did not compile has no frame to look at."""
        self.reset()
        if any(self._is_users(frame) for frame, _ in walk_tb(traceback)):
            self.interaction(None, traceback)

    def get_stack(self, f: Any, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        """Without the frames that started the script."""
        stack, index = super().get_stack(f, t)
        own = [i for i, (frame, _) in enumerate(stack) if self._is_users(frame)]
        if not own:
            return stack, index
        self.botframe = stack[own[0]][0]
        return stack[own[0] :], (own[-1] if f is None else max(index, own[0])) - own[0]

    def set_quit(self) -> None:
        super().set_quit()
        if self._on_quit:
            self._on_quit()
            raise Quit

    def _is_users(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        return not file.startswith("<") and is_users(file, self._roots)
