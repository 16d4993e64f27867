"""Runs a task in this process, through to its exit handlers, however it ends."""

import _thread
import atexit
import gc
import io
import os
import re
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from gradlab._launch.inheritance import wrap
from gradlab._launch.messages import AT_LIMIT, Ending
from gradlab._launch.task import Task
from gradlab._launch.tracebacks import remove_own_frames, user_place
from gradlab._support.stderr import say, write

_STOPPING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)  # from torch.distributed's excepthook


class Terminated(BaseException):
    """SIGTERM or SIGHUP. Not an Exception, so that the script's `except Exception` lets it out."""


def run_to_exit(
    task: Task, report: Callable[[Ending], int], on_failure: Callable[[Ending], None] | None = None
) -> int:
    """Run the task, then `report`, whose result is the exit code. It works once in a process.

    With `on_failure`, a traceback goes into the ending instead of stderr. It is called ahead of the
    exit handlers, which may not survive a broken process group.
    """
    pid, stderr = os.getpid(), sys.stderr
    run = _RunState(task, hold_traceback=on_failure is not None)
    concluding = threading.RLock()

    def conclude() -> int:
        concluding.acquire()  # for good: a second thread that comes here waits for the exit
        run.concluded = True
        run.attempt(lambda: task.settle(run.ending))
        if threading.current_thread() is threading.main_thread():
            _release_signals()
        task.finish()
        flush(sys.stdout, sys.stderr, sys.__stdout__)
        sys.stderr = stderr  # the script may have sent its own to a log
        return report(run.ending)

    def exit_with_report(leave: Callable[[int], NoReturn], status: int) -> NoReturn:
        """Replaces `os._exit`, with which a run that has findings could exit with 0."""
        if os.getpid() == pid and not run.concluded:
            if not run.ending.cuts_short:
                run.end(SystemExit(status))
            run.attempt(lambda: task.script_ended(run.ending))
            status = conclude()
        leave(status)

    def exec_as_child(execute: Callable[..., NoReturn], path: Any, args: Any, *env: Any) -> None:
        """Replaces `os.exec*`: the new program runs as a child, so there still is a report."""
        if os.getpid() != pid or run.concluded or not os.access(path, os.X_OK):
            execute(path, args, *env)
        variables = {**(env[0] if env else os.environ)}
        os._exit(subprocess.call(args, executable=path, env=variables, close_fds=False))

    _catch_signals(task)
    wrap(os, "_exit", exit_with_report)
    wrap(os, "execv", exec_as_child)
    wrap(os, "execve", exec_as_child)
    run.attempt(task.run)
    if os.getpid() != pid:  # a child that the script forked ends as it would have
        write(sys.stderr, run.ending.traceback)
        sys.exit(run.ending.status)
    run.attempt(lambda: task.script_ended(run.ending))
    if on_failure and run.ending.kind == "failed":
        run.attempt(lambda: on_failure(run.ending))
    # The interpreter's own last steps, taken early so that they are watched and the report is last.
    if not run.ending.cuts_short:
        run.attempt(threading._shutdown)  # type: ignore[attr-defined]
    if run.ending.cuts_short:
        _stop_children()
    run.attempt(atexit._run_exitfuncs)
    status = conclude()
    if any(not t.daemon and t is not threading.main_thread() for t in threading.enumerate()):
        exit_now(status)
    return status


class _RunState:
    """Turns what a task raises, on any thread, into its ending. It owns the threads' excepthook."""

    def __init__(self, task: Task, hold_traceback: bool) -> None:
        self.ending = Ending()
        self.concluded = False
        self._task = task
        self._hold_traceback = hold_traceback
        self._thread_hook = threading.excepthook
        threading.excepthook = self._thread_ended

    def attempt(self, action: Callable[[], object]) -> None:
        error = None
        try:
            action()
        except BaseException as raised:
            error = raised
        if error is not None:  # outside `except`, so that an error in a hook is not chained to it
            self.end(error)

    def end(self, error: BaseException) -> None:
        if isinstance(error, Terminated) and (self.ending.traceback or self.ending is AT_LIMIT):
            return  # stopped on its way out: what ended it is what matters
        if self._task.is_limit(error):
            self.ending = AT_LIMIT
        elif isinstance(error, Terminated):
            self.ending = Ending.by_signal(error.args[0])
        elif isinstance(error, SystemExit):
            if isinstance(error.code, int | None):
                self.ending = Ending.by_exit(error.code) if error.code else self.ending
            else:
                say(str(error.code))
                self.ending = Ending.by_exit(1)
        else:
            if isinstance(error, KeyboardInterrupt):
                self.ending = Ending.by_signal(signal.SIGINT)
            else:
                self.ending = Ending.by_error(error)
            if self._hold_traceback:
                self._keep_traceback(error)
            else:
                _print_traceback(error)

    def _keep_traceback(self, error: BaseException) -> None:
        where = user_place(reversed([*traceback.walk_tb(error.__traceback__)]), self._task.program)
        with redirect_stderr(io.StringIO()) as printed:
            _print_traceback(error)
        # The script's own hook may have sent it elsewhere.
        text = printed.getvalue() or "".join(traceback.format_exception(error))
        text = _RANK_PREFIX.sub("", text).encode(errors="backslashreplace").decode()
        self.ending = replace(self.ending, traceback=text, where=where)

    def _thread_ended(self, args: threading.ExceptHookArgs) -> None:
        if (error := args.exc_value) is not None:
            if self._task.is_limit(error):
                if not self.ending.cuts_short:  # else the main thread is already on its way out
                    self.end(error)
                    terminate_main_thread()  # it may be waiting for this one's work
                return
            remove_own_frames(error)
            args = threading.ExceptHookArgs((type(error), error, error.__traceback__, args.thread))
        self._thread_hook(args)


def _print_traceback(error: BaseException) -> None:
    flush(sys.stdout)
    remove_own_frames(error)
    sys.last_value = error  # as Python leaves it, for exit handlers
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except BaseException:  # the script's own hook failed, or called sys.exit
        sys.__excepthook__(type(error), error, error.__traceback__)


def _catch_signals(task: Task) -> None:
    for number in _STOPPING:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, partial(_terminate, task))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_release_signals)


def _release_signals() -> None:
    for number in _STOPPING:
        if getattr(signal.getsignal(number), "func", None) is _terminate:
            signal.signal(number, signal.SIG_DFL)


def _terminate(task: Task, number: int, frame: object) -> NoReturn:
    _release_signals()  # a second signal kills, even if the script swallows this one
    task.stopping()
    raise Terminated(number)


def terminate_main_thread() -> None:
    """Make the main thread run the handler of SIGTERM, even if it is waiting in a call."""
    if sys.platform == "win32":
        _thread.interrupt_main(signal.SIGTERM)
    elif callable(signal.getsignal(signal.SIGTERM)):  # else the process would die at once
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _stop_children() -> None:
    """End the children that multiprocessing's exit handler would wait for."""
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            if not child.daemon:
                child.terminate()


def exit_now(status: int) -> NoReturn:
    """Leave without waiting for threads, but with what the script wrote to its files."""
    flush(*open_files())
    os._exit(status)


def open_files() -> list[Any]:
    files = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    return [item for item in gc.get_objects() if type(item) in files and _writable(item)]


def _writable(stream: Any) -> bool:
    with suppress(ValueError):  # closed or detached
        return bool(stream.writable())
    return False


def flush(*streams: Any) -> None:
    for stream in streams:
        with suppress(AttributeError, OSError, ValueError):  # replaced, broken or closed
            stream.flush()
