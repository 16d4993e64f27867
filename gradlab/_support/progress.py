"""Shows what a command is doing once it takes long, and lets Ctrl-C skip what is left of it."""

import gc
import math
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import TextIO, TypeVar

from gradlab._support.stderr import write

Result = TypeVar("Result")

EXIT_CODE = 128 + signal.SIGINT
_QUIET_SECONDS = 2.0
_TICK_SECONDS = 0.2
_LOG_SECONDS = 10.0  # between two lines, where they cannot replace one another
_ECHO_SECONDS = 0.5  # a launcher passes on the signal that the terminal has just sent


class _Abandoned(BaseException):
    """Ctrl-C during a stage. It is not an Exception, which would pass for a rule's fault."""


class _Work:
    """One command's stages. Its ticker thread writes only while one of them runs."""

    def __init__(self, stream: TextIO) -> None:
        self.interrupted_at: float | None = None
        self.done = threading.Event()
        self._stream, self._began = stream, time.monotonic()
        self._label: str | None = None
        self._lock = threading.Lock()
        self._width, self._logged_at = 0, -math.inf
        self._terminal = False
        with suppress(AttributeError, ValueError):  # replaced, or closed
            self._terminal = stream.isatty()

    def run(self, label: str, action: Callable[[], Result]) -> Result | None:
        try:
            self._label = label
            result = action() if self.interrupted_at is None else None
            self._label = None
        except _Abandoned:
            result = None
        finally:
            self._label = None
            self._erase()
        return result

    def on_interrupt(self, number: int, frame: object) -> None:
        if self.interrupted_at is None:
            self.interrupted_at = time.monotonic()
            if self._label is not None:
                raise _Abandoned
        elif time.monotonic() > self.interrupted_at + _ECHO_SECONDS:
            raise KeyboardInterrupt

    def tick(self) -> None:
        pause = _QUIET_SECONDS
        while not self.done.wait(pause):
            pause = _TICK_SECONDS
            with self._lock:
                if label := self._label:
                    self._show(label, time.monotonic())

    def _show(self, label: str, now: float) -> None:
        line = f"gradlab: {label} ({now - self._began:.0f} s so far)"
        if self._terminal:
            line = line[: shutil.get_terminal_size().columns - 1].ljust(self._width)
            self._width = len(line)
            write(self._stream, f"\r{line}")
        elif now >= self._logged_at + _LOG_SECONDS:
            self._logged_at = now
            write(self._stream, f"{line}\n")

    def _erase(self) -> None:
        with self._lock:
            if self._width:
                write(self._stream, f"\r{' ' * self._width}\r")
                self._width = 0


_work: ContextVar[_Work | None] = ContextVar("work", default=None)


@contextmanager
def working() -> Iterator[None]:
    """The part of a command that has stages. A second Ctrl-C in it raises KeyboardInterrupt."""
    work = _Work(sys.stderr)
    with ExitStack() as stack:
        stack.callback(_work.reset, _work.set(work))
        if gc.isenabled():  # each full collection would go through torch and the record, in vain
            gc.disable()
            stack.callback(gc.enable)
        handled = signal.getsignal(signal.SIGINT) not in (signal.SIG_IGN, None)
        if handled and threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGINT, work.on_interrupt)
            stack.callback(signal.signal, signal.SIGINT, before)
        ticker = threading.Thread(target=work.tick, name="gradlab-progress", daemon=True)
        with suppress(RuntimeError):  # the script has used up the threads
            ticker.start()
            stack.callback(ticker.join)
        stack.callback(work.done.set)
        yield


def stage(label: str, action: Callable[[], Result]) -> Result | None:
    """The action's result, or None if Ctrl-C came first. Outside `working` it is a plain call."""
    work = _work.get()
    return action() if work is None else work.run(label, action)


def interrupted() -> bool:
    work = _work.get()
    return work is not None and work.interrupted_at is not None
