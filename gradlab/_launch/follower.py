"""The side of a supervised process: it sends its messages, and obeys its supervisor's requests."""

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
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from gradlab._launch import supervisor
from gradlab._launch.in_process import flush, open_files
from gradlab._launch.inheritance import ASKED, TRAINS, wrap
from gradlab._launch.messages import AT_LIMIT, VANISHED, Ending, Message, Notice, Outcome
from gradlab._launch.task import read_task
from gradlab._launch.tracebacks import hide_own_frames, user_place
from gradlab._support.files import write_atomically
from gradlab._support.secrets import masked, note_arguments


class Follower:
    """This process, as a supervised one. It owns its copy of the task, and its own folder.

    A rank and a child of the script differ only in how they begin, and in how they stop.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._task = read_task(folder.parent / supervisor.TASK)
        self._supervisor_pid = int((folder.parent / supervisor.SUPERVISOR_PID).read_text())
        self._supervisor = supervisor.find_process(self._supervisor_pid)
        self._main_thread = threading.get_ident()
        self._done = False  # it has handed in its last outcome
        self._lock = threading.RLock()

    def _announce(self, notices: Sequence[Notice]) -> None:
        with suppress(OSError):  # the disk is full, or the check is over
            self._post(Message(notices=tuple(notices)))

    def _hand_in(self, ending: Ending, last: bool = False) -> None:
        """Send the task's result so far. Unless this is the `last`, a later one replaces it."""
        result = self._task.result(ending)  # it may wait for a thread that waits for the lock
        distributed = sys.modules.get("torch.distributed")
        in_group = getattr(distributed, "is_initialized", bool)()
        children = self._task.children()
        outcome = Outcome(self._rank, ending, result=result, children=children, in_group=in_group)
        with self._lock, suppress(OSError):
            if self._done:
                return
            try:
                self._post(Message(outcome))
            except OSError as error:
                self._post_in_reserve(ending, supervisor.no_room(self._folder.parents[1], error))
            finally:
                self._done = last
                (self._folder / (TRAINS if last else ASKED)).unlink()

    def _post(self, message: Message) -> None:
        write_atomically(self._next_message_file(), msgspec.json.encode(message))

    def _post_in_reserve(self, ending: Ending, problem: str) -> None:
        """Send the ending without the result, in room that was set aside. Only a rank has any."""
        ending = replace(ending, traceback=ending.traceback[-supervisor.RESERVE_BYTES // 2 :])
        message = Message(Outcome(self._rank, ending, problem=problem))
        with open(self._folder / supervisor.RESERVE, "r+b") as reserve:
            reserve.write(msgspec.json.encode(message))
        os.rename(reserve.name, self._next_message_file())

    def _next_message_file(self) -> Path:
        """A fresh name for a message. Such names sort by age."""
        return self._folder / f"{time.perf_counter_ns():020}{supervisor.MESSAGE_SUFFIX}"

    def _obey_requests(self, is_supervised: Callable[[], bool], stop: Callable[[], None]) -> None:
        """Poll for requests. In a thread, this works while the script is stuck in native code."""
        while is_supervised():
            if os.path.exists(self._folder / supervisor.STOP):
                stop()
            elif not self._done and os.path.exists(self._folder / ASKED):
                self._hand_in(self._ending_if_stopped())
            time.sleep(2 * supervisor.POLL_SECONDS)

    def _ending_if_stopped(self) -> Ending:
        """A stop at the script's present line. A pool's idle worker counts as finished."""
        stack = [*traceback.walk_stack(sys._current_frames().get(self._main_thread))]
        own = [*itertools.takewhile(lambda at: at[0].f_code.co_name != "_bootstrap", stack)]
        where = user_place(own, self._task.program)
        functions = [(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in own]
        if not where and ("multiprocessing.queues", "get") in functions:
            return Ending()
        return Ending("stopped", where=where)


class ChildFollower(Follower):
    """Follows a process that the script started, from the time that it has imported torch.

    Until the process trains, it has no thread and writes nothing. It installs no signal handler.
    """

    def __init__(self, shared: str, forked: bool) -> None:
        self._pid, self._forked = os.getpid(), forked
        super().__init__(Path(shared, f"{self._pid}-{time.time_ns()}"), rank=0)
        self._folder.mkdir()
        self._failure: Ending | None = None
        self._trains = False
        hide_own_frames()
        note_arguments(self._task.program.argv[1:])
        atexit.register(self._at_exit)
        wrap(os, "_exit", self._exit)
        self._task.follow(self._announce, self._begin_training, self._wait_at_limit)

    def raised(self, error: BaseException) -> None:
        """Note the error that is ending this process."""
        if isinstance(error, SystemExit):
            # `mp.spawn` exits with 1 as it handles the worker's error.
            if not error.code or not isinstance(error.__context__, Exception):
                return
            error = error.__context__
        if isinstance(error, KeyboardInterrupt):
            self._failure = Ending.by_signal(signal.SIGINT)
            return
        stack = reversed([*traceback.walk_tb(error.__traceback__)])
        text = "".join(traceback.format_exception_only(error)).encode(errors="replace").decode()
        where = user_place(stack, self._task.program)
        self._failure = replace(Ending.by_error(error), traceback=masked(text), where=where)

    def finish(self, status: int = 0) -> None:
        """Hand in the last outcome. A process that had nothing to do with training leaves none."""
        if os.getpid() != self._pid or self._done:
            return
        self._task.finish()
        ending = self._failure or Ending.by_exit(status)
        if self._trains or (ending.kind == "failed" and self._task.meant_to_train()):
            self._hand_in(ending, last=True)
        else:
            self._done = True
            shutil.rmtree(self._folder, ignore_errors=True)

    def _at_exit(self) -> None:
        if (error := getattr(sys, "last_value", None)) is not None:
            self.raised(error)
        self.finish()

    def _exit(self, leave: Callable[[int], NoReturn], status: int) -> NoReturn:
        try:
            self.finish(status)
        finally:
            leave(status)

    def _begin_training(self, rank: int) -> None:
        """Tell the supervisor, with the outcome that stands if the process dies suddenly."""
        self._trains, self._rank = True, rank
        with suppress(OSError):
            (self._folder / TRAINS).touch()
            self._post(Message(Outcome(rank, VANISHED)))
        # Not through `threading`, where the script would see it.
        _thread.start_new_thread(self._obey_requests, (self._folder.exists, self._stop))

    def _ending_if_stopped(self) -> Ending:
        return self._failure or super()._ending_if_stopped()

    def _wait_at_limit(self) -> NoReturn:
        """Stay until all are stopped. Leaving would fail its peers, or hang a pool."""
        self._task.finish()
        self._hand_in(AT_LIMIT, last=True)
        while True:
            with suppress(BaseException):  # from the script's signal handlers
                time.sleep(supervisor.POLL_SECONDS)
                if not self._folder.exists() or not supervisor.is_running(self._supervisor):
                    self._stop()

    def _stop(self) -> NoReturn:
        """Exit with 0, since a launcher answers any other code with errors of its own."""
        try:
            if not self._done:
                self._hand_in(self._ending_if_stopped(), last=True)
            multiprocessing: Any = sys.modules.get("multiprocessing.util")
            if multiprocessing is not None:
                multiprocessing._run_finalizers(0)  # else it warns of leaked semaphores
                for worker in multiprocessing.process.active_children():
                    if worker.daemon:
                        worker.terminate()
            flush(sys.stdout, sys.stderr)
            if not self._forked:  # what a fork inherited unwritten is its parent's to write
                flush(*open_files())
        finally:
            self._done = True
            os._exit(0)
