"""Does the task in a process that the script started, and reports as a rank does."""

import _thread
import atexit
import itertools
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import psutil

from gradlab._launch import inheritance, mailbox
from gradlab._launch.messages import AT_LIMIT, VANISHED, Ending, Message, Outcome
from gradlab._launch.parent import is_running
from gradlab._launch.supervise import flush, open_files
from gradlab._launch.task import read_task
from gradlab._launch.tracebacks import hide_own_frames, user_place
from gradlab._support.secrets import masked, note_arguments

FIRST_PID = "pid"  # the file that names the script's own process
_TICK = 0.05


class Follower:
    """This process, as a followed child. It owns its copy of the task, and a folder of its own.

    Until the process trains, it has no thread and writes nothing. It installs no signal handler.
    """

    def __init__(self, shared: str) -> None:
        self._pid, self._rank = os.getpid(), 0
        self._task = read_task(Path(shared, mailbox.TASK))
        self._first = psutil.Process(int(Path(shared, FIRST_PID).read_text()))
        self._folder = Path(shared, f"{self._pid}-{time.time_ns()}")
        self._folder.mkdir()
        self._main = threading.get_ident()
        self._ending: Ending | None = None
        self._trains = self._done = False
        self._lock = threading.RLock()
        hide_own_frames()
        note_arguments(self._task.program.argv[1:])
        atexit.register(self._at_exit)
        inheritance.wrap(os, "_exit", self._exit)
        self._task.follow(
            lambda new: self._post(Message(notices=tuple(new))), self._begin, self._wait_at_limit
        )

    def raised(self, error: BaseException) -> None:
        if isinstance(error, SystemExit):
            # `mp.spawn` exits with 1 as it handles the worker's error.
            if not error.code or not isinstance(error.__context__, Exception):
                return
            error = error.__context__
        if isinstance(error, KeyboardInterrupt):
            self._ending = Ending.by_signal(signal.SIGINT)
            return
        stack = reversed([*traceback.walk_tb(error.__traceback__)])
        text = "".join(traceback.format_exception_only(error)).encode(errors="replace").decode()
        where = user_place(stack, self._task.program)
        self._ending = replace(Ending.by_error(error), traceback=masked(text), where=where)

    def finish(self, status: int = 0) -> None:
        if os.getpid() == self._pid and not self._done:
            self._task.finish()
            self._hand_in(self._ending or Ending.by_exit(status), last=True)

    def _at_exit(self) -> None:
        if (error := getattr(sys, "last_value", None)) is not None:
            self.raised(error)
        self.finish()

    def _exit(self, leave: Callable[[int], NoReturn], status: int) -> NoReturn:
        try:
            self.finish(status)
        finally:
            leave(status)

    def _begin(self, rank: int) -> None:
        """The process trains. What it posts now stands if it dies before it can post more."""
        self._trains, self._rank = True, rank
        with suppress(OSError):
            (self._folder / inheritance.TRAINS).touch()
        self._post(Message(Outcome(rank, VANISHED)))
        _thread.start_new_thread(self._stand_by, ())  # unseen by `threading`

    def _post(self, message: Message) -> None:
        with suppress(OSError):  # the disk is full, or the check is over
            mailbox.post(self._folder, message)

    def _hand_in(self, ending: Ending, last: bool = False) -> None:
        if not (self._trains or (ending.kind == "failed" and self._task.meant_to_train())):
            self._done = True
            shutil.rmtree(self._folder, ignore_errors=True)
            return
        result = self._task.result(ending)  # it may wait for a thread that waits for the lock
        with self._lock, suppress(OSError):
            if not self._done:
                try:
                    mailbox.post(self._folder, Message(Outcome(self._rank, ending, "", result)))
                finally:
                    self._done = last
                    (self._folder / (inheritance.TRAINS if last else inheritance.ASKED)).unlink()

    def _wait_at_limit(self) -> NoReturn:
        """Stay until all are stopped. Leaving would fail its peers, or hang a pool."""
        self._task.finish()
        self._hand_in(AT_LIMIT, last=True)
        while True:
            with suppress(BaseException):  # from the script's signal handlers
                time.sleep(_TICK)
                if not self._folder.exists() or not is_running(self._first):
                    self._leave()

    def _stand_by(self) -> None:
        """Obeys requests. In a thread, which runs when the script is stuck natively."""
        while self._folder.exists():
            stop = (self._folder / mailbox.STOP).exists()
            if not self._done and (stop or (self._folder / inheritance.ASKED).exists()):
                self._hand_in(self._ending or self._interrupted(), last=stop)
            if stop:
                self._leave()
            time.sleep(_TICK)

    def _interrupted(self) -> Ending:
        """A worker of a pool that is ended between tasks has left nothing undone."""
        stack = [*traceback.walk_stack(sys._current_frames().get(self._main))]
        own = [*itertools.takewhile(lambda at: at[0].f_code.co_name != "_bootstrap", stack)]
        where = user_place(own, self._task.program)
        idle = [
            frame.f_globals.get("__name__") for frame, _ in own if frame.f_code.co_name == "get"
        ]
        if not where and "multiprocessing.queues" in idle:
            return Ending()
        return Ending("stopped", where=where)

    def _leave(self) -> NoReturn:
        """With 0, since a launcher answers any other code with errors of its own."""
        try:
            multiprocessing: Any = sys.modules.get("multiprocessing.util")
            if multiprocessing is not None:
                multiprocessing._run_finalizers(0)  # else it warns of leaked semaphores
                for worker in multiprocessing.process.active_children():
                    if worker.daemon:
                        worker.terminate()
            # What a fork inherited unwritten is its parent's to write.
            flush(sys.stdout, sys.stderr, *(() if inheritance.forked() else open_files()))
        finally:
            self._done = True
            os._exit(0)
