"""Runs a program under watch, through to its exit handlers, however it ends."""

import atexit
import gc
import io
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from typing import Any, NoReturn

from gradlab._cli.ending import Ending
from gradlab._cli.processes import program as programs
from gradlab._cli.processes.late_watch import LateWatch
from gradlab._cli.tracebacks import remove_own_frames, user_place
from gradlab._trace.record import Record

_STOPPING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)  # from torch.distributed's excepthook


class Terminated(BaseException):
    """SIGTERM or SIGHUP. Not an Exception, so that the script's `except Exception` lets it out."""


def supervised(
    program: programs.Program,
    watch: LateWatch,
    report: Callable[[Record, Ending], int],
    on_failure: Callable[[Record, Ending], None] | None = None,
) -> int:
    """Run the program, then `report`, whose result is the exit code. Once in a process.

    With `on_failure`, a traceback goes into the ending instead of stderr. It is called ahead of the
    exit handlers, which may not survive a broken process group.
    """
    pid, stderr = os.getpid(), sys.stderr
    run = _Run(program, watch, hold_traceback=on_failure is not None)
    _catch_signals()
    watch.arm()
    run.attempt(lambda: programs.run(program))
    if os.getpid() != pid:  # a child that the script forked ends as it would have
        print(run.ending.traceback, end="", file=sys.stderr)
        sys.exit(run.status)
    if on_failure and run.ending.kind == "failed":
        watch.record.stopped_early = True
        run.attempt(lambda: on_failure(watch.record, run.ending))
    # The interpreter's own last steps, taken early so that they are watched and the report is last.
    if not run.cut_short:
        run.attempt(threading._shutdown)  # type: ignore[attr-defined]
    if run.cut_short:
        _stop_children()
    run.attempt(atexit._run_exitfuncs)
    _release_signals()
    watch.stop()
    watch.record.stopped_early = run.ending.kind != "finished"

    _flush(sys.stdout, sys.stderr, sys.__stdout__)
    sys.stderr = stderr  # the script may have sent its own to a log
    status = report(watch.record, run.ending)
    if any(not t.daemon and t is not threading.main_thread() for t in threading.enumerate()):
        exit_now(status)
    return status


class _Run:
    def __init__(self, program: programs.Program, watch: LateWatch, hold_traceback: bool) -> None:
        self.ending = Ending()
        self.status = 0  # the exit code that `python` would give
        self._program = program
        self._watch = watch
        self._hold_traceback = hold_traceback
        self._thread_hook = threading.excepthook
        threading.excepthook = self._thread_ended

    @property
    def cut_short(self) -> bool:
        """If so, the script never told its threads and children to end, and they may not."""
        return self.ending.kind in ("limit", "signal")

    def attempt(self, action: Callable[[], object]) -> None:
        error = None
        try:
            action()
        except BaseException as raised:
            error = raised
        if error is not None:  # outside `except`, so that an error in a hook is not chained to it
            self._end(error)

    def _end(self, error: BaseException) -> None:
        if isinstance(error, Terminated) and self.ending.traceback:
            return  # a failed rank, stopped on its way out: the error is what matters
        if self._watch.is_limit(error):
            self.ending = Ending("limit", "at the --steps limit")
        elif isinstance(error, Terminated):
            number = signal.Signals(error.args[0])
            self.ending = Ending("signal", f"by {number.name}", number)
        elif isinstance(error, SystemExit):
            if error.code is not None and not isinstance(error.code, int):
                print(error.code, file=sys.stderr)
            self.status = error.code if isinstance(error.code, int) else int(error.code is not None)
            if self.status:
                self.ending = Ending("failed", f"the script exited with status {self.status}")
        else:
            self.status = 1
            if isinstance(error, KeyboardInterrupt):
                self.ending = Ending("signal", "by Ctrl-C", signal.SIGINT)
            else:
                self.ending = Ending("failed", f"the script raised {type(error).__name__}")
            if self._hold_traceback:
                self._keep_traceback(error)
            else:
                _print_traceback(error)

    def _keep_traceback(self, error: BaseException) -> None:
        where = user_place(reversed([*traceback.walk_tb(error.__traceback__)]), self._program)
        with redirect_stderr(io.StringIO()) as printed:
            _print_traceback(error)
        # The script's own hook may have sent it elsewhere.
        text = printed.getvalue() or "".join(traceback.format_exception(error))
        text = _RANK_PREFIX.sub("", text).encode(errors="backslashreplace").decode()
        self.ending = replace(self.ending, traceback=text, where=where)

    def _thread_ended(self, args: threading.ExceptHookArgs) -> None:
        if args.exc_value is not None and self._watch.is_limit(args.exc_value):
            self._end(args.exc_value)
            return
        if args.exc_value is not None:
            remove_own_frames(args.exc_value)
            fields = (args.exc_type, args.exc_value, args.exc_value.__traceback__, args.thread)
            args = threading.ExceptHookArgs(fields)
        self._thread_hook(args)


def _print_traceback(error: BaseException) -> None:
    _flush(sys.stdout)
    remove_own_frames(error)
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except BaseException:  # the script's own hook failed, or called sys.exit
        sys.__excepthook__(type(error), error, error.__traceback__)


def _catch_signals() -> None:
    for number in _STOPPING:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _terminate)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_release_signals)


def _release_signals() -> None:
    for number in _STOPPING:
        if signal.getsignal(number) is _terminate:
            signal.signal(number, signal.SIG_DFL)


def _terminate(number: int, frame: object) -> NoReturn:
    _release_signals()  # a second signal kills, even if the script swallows this one
    raise Terminated(number)


def _stop_children() -> None:
    """multiprocessing's exit handler would wait for them. It stops daemons itself."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            if not child.daemon:
                child.terminate()


def exit_now(status: int) -> NoReturn:
    """Leave without waiting for threads, but with what the script wrote to its files."""
    files = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    _flush(*(item for item in gc.get_objects() if type(item) in files and _writable(item)))
    os._exit(status)


def _writable(stream: Any) -> bool:
    with suppress(ValueError):  # closed or detached
        return bool(stream.writable())
    return False


def _flush(*streams: Any) -> None:
    for stream in streams:
        with suppress(AttributeError, OSError, ValueError):  # replaced, broken or closed
            stream.flush()
