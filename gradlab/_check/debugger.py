"""`--pdb`: decides when to stop, says why, and opens pdb on one of the user's frames."""

import pdb
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gradlab._check.request import Request
from gradlab._diagnosis.selection import judge
from gradlab._launch.in_process import flush
from gradlab._rules.finding import ENOUGH_STEPS, Finding
from gradlab._support.user_files import is_users
from gradlab._support.wording import counted
from gradlab._trace.events import Backward
from gradlab._trace.record import Record
from gradlab._views.finding import finding_text
from gradlab._views.terminal import hanging, rendered, takes_colour

if TYPE_CHECKING:
    from gradlab._capture.context import Context, Observer

_SHARE = 0.1  # of the run's time, at most, for judging steady steps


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
        """Prompt now. `set_trace` would wait for the frame's next line, perhaps for hours."""
        self.reset()
        if self._on_quit:
            for outer, _ in self.get_stack(frame, None)[0]:
                outer.f_trace = self.trace_dispatch
        self.interaction(frame, None)
        if self._on_quit and (self.breaks or self.stoplineno != -1 or self.returnframe):
            sys.settrace(self.trace_dispatch)

    def post_mortem(self, traceback: TracebackType | None) -> None:
        """Prompt in the frame that raised, unless none is the user's, as after a SyntaxError."""
        self.reset()
        if any(self._is_users(frame) for frame, _ in walk_tb(traceback)):
            self.interaction(None, traceback)

    def get_stack(self, f: Any, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        """The stack, without gradlab's frames that started the script."""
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


class DebuggerStops:
    """Opens the debugger once, at the first error or warning, and again after a crash."""

    def __init__(
        self,
        request: Request,
        roots: Iterable[Path],
        say: Callable[[str], None],
        on_quit: Callable[[], None],
    ) -> None:
        self._request, self._roots, self._say, self._on_quit = request, roots, say, on_quit
        self._context: Context | None = None
        self._frame: FrameType | None = None  # the user's, at the latest backward pass
        self._began, self._spent = time.monotonic(), 0.0
        self.done = False

    def observer(self) -> type["Observer"]:
        """An observer that notes the user's frame. It is made on demand, as it needs torch."""
        from gradlab._capture.context import Observer

        stops = self

        class Frames(Observer):
            def install(self, module: object) -> None:
                stops._context = self.context

            def on_backward(self, backward: object) -> None:
                stops._frame = None if stops.done else stops._users_frame()

        return Frames

    def after_step(self, record: Record) -> None:
        """A warning waits for a few steps, as some losses and optimizers act only in turns."""
        now, frame = time.monotonic(), self._users_frame()
        passes = (event for event in reversed(record.events) if isinstance(event, Backward))
        traced = next((bool(backward.roots) for backward in passes), False)
        if frame is None or not (traced or self._spent < _SHARE * (now - self._began)):
            return
        faults = self._faults(replace(record, stopped_early=True))
        self._spent += time.monotonic() - now
        if faults and (record.steps >= ENOUGH_STEPS or faults[0].severity == "error"):
            self.done, self._frame = True, None
            steps = counted(record.steps, "step")
            self._tell(record, faults, f"stopped after {steps}; later steps may overturn it")
            self._prompt(lambda: Debugger(self._roots, self._on_quit).stop_in(frame))

    def script_ended(self, record: Record, error: BaseException | None) -> None:
        """Stop after a crash, or in the frame that trained if a fault shows only at the end."""
        if isinstance(getattr(sys.gettrace(), "__self__", None), Debugger):
            sys.settrace(None)
        frame, self._frame, self.done = self._frame, None, True
        faults = self._faults(record) if error or frame else []
        if error is not None:
            self._tell(record, faults, f"the script raised {type(error).__name__}")
            self._prompt(lambda: Debugger(self._roots).post_mortem(error.__traceback__))
        elif faults and frame:
            self._tell(
                record, faults, "the script has ended, and its variables are as it left them"
            )
            self._prompt(lambda: Debugger(self._roots).stop_in(frame))

    def was_quit(self, error: BaseException | None) -> bool:
        return isinstance(error, Quit)

    def _faults(self, record: Record) -> list[Finding]:
        with suppress(Exception):  # must not end the watching; the report meets the same fault
            return judge(record, self._request.rules).faults
        return []

    def _users_frame(self) -> FrameType | None:
        assert self._context is not None
        sites = self._context.sites
        return next((frame for frame in sites.user_frames() if not sites.in_library(frame)), None)

    def _tell(self, record: Record, faults: list[Finding], what: str) -> None:
        blocks = [finding_text(record, fault, self._request.base) for fault in faults]
        hint = f"{what}. `why x` explains the `.grad` of a parameter, module or tensor"
        blocks.append(hanging("gradlab: ", hint, "bold", 2))
        flush(sys.stdout)
        self._say("".join(f"\n{rendered(block, takes_colour(sys.stderr))}\n" for block in blocks))

    def _prompt(self, interact: Callable[[], None]) -> None:
        """Run the debugger with the watch paused, since what the user types is not training."""
        if self._context is None:
            return interact()
        thread = self._context.thread
        was_hidden, thread.hidden = thread.hidden, True
        try:
            interact()
        finally:
            thread.hidden = was_hidden
