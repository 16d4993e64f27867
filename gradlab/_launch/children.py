"""Supervises the processes that the script starts, and ends them together with the script."""

import _thread
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from gradlab._launch import inheritance
from gradlab._launch.follower import ChildFollower
from gradlab._launch.in_process import Terminated, terminate_main_thread
from gradlab._launch.messages import VANISHED, Ending, Outcome
from gradlab._launch.supervisor import POLL_SECONDS, Child, Supervisor, is_running
from gradlab._launch.task import Announce, Task

_PATIENCE = 15.0  # seconds for a child that trains to reach the limit too, or end after the script
_GRACE = 3.0  # seconds for one to begin training, or to end after a failure
# Ends the script at its children's limit. Scripts leave it alone, while many handle SIGTERM.
_INTERRUPT = getattr(signal, "SIGURG", None)
# These processes clean up after the others, and then end by themselves.
_CLEANERS = ("resource_tracker", "torch_shm_manager")


class ScriptChildren(Supervisor):
    """Supervises the descendants of the script, from within the script's own process.

    Its folder, and a thread that reads it, are made when the script starts its first process.
    """

    def __init__(self, task: Task, announce: Announce, own_steps: Callable[[], int]) -> None:
        super().__init__(task, announce)
        self.stopping = False  # it is ending the script, so the script's error is no failure
        self.killed_itself = False  # the script tried to, and was stopped instead
        self._own_steps = own_steps
        self._pid = os.getpid()
        self._unfollowed: list[str] = []
        self._descendants: set[psutil.Process] = set()
        self._limit_at = math.inf  # when the first process reached the step limit
        self._script_runs = True

    def follow(self, has_limit: bool) -> None:
        inheritance.pass_on(self._shared_folder, ChildFollower)
        inheritance.wrap(os, "kill", self._delay_self_kill)
        if has_limit and _INTERRUPT:
            signal.signal(_INTERRUPT, self._on_interrupt)

    @property
    def followed(self) -> bool:
        """Whether multiprocessing's children are followed. They inherit Python's -E and -S."""
        return self._folder is not None and not (sys.flags.ignore_environment or sys.flags.no_site)

    def outcomes(self) -> tuple[Outcome, ...]:
        """The outcomes of the children that trained, in the order of their starts."""
        children = sorted(self.read(), key=lambda child: child.pid)
        for child in children:
            _apply_exit_code(child)
        return tuple(child.outcome for child in children if child.outcome)

    def unfollowed(self) -> list[str]:
        """The reasons why some processes trained without a watch."""
        if self._folder is not None:
            for file in self._folder.glob(f"*{inheritance.UNFOLLOWED}"):
                self._unfollowed.append(file.read_text(errors="replace"))
        return [*dict.fromkeys(self._unfollowed)]

    def wait_at_limit(self) -> None:
        """The script's own process has reached the limit. Its children may be a moment behind."""
        self._script_runs = False
        self._limit_at = min(self._limit_at, time.monotonic())
        self.wait(self._have_caught_up)

    def script_ended(self, ending: Ending) -> None:
        """Called before the script's exit handlers, which wait for some children."""
        self._script_runs = False
        if ending.cuts_short:
            self._stop_training()

    def settle(self, ending: Ending) -> None:
        """Called after its exit handlers. What a finished script left running may go on."""
        patience = {"finished": _PATIENCE, "failed": _GRACE}.get(ending.kind, 0.0)
        self.wait(lambda: not any(map(_trains, self.read())), patience)
        if ending.kind != "finished" or self._any_at_limit():
            self._stop_training()
        if ending.cuts_short or self.stopping:
            self._end_the_rest()

    def close(self) -> None:
        for child in filter(_trains, self.read()):
            inheritance.ask(str(child.folder))
        with self._lock:
            self.outcomes()  # both keep what they read from the folder
            self.unfollowed()
            super().close()

    def _shared_folder(self) -> str:
        """The folder's path, or "" if it cannot be made and the children must run unwatched."""
        with self._lock, suppress(OSError):
            if self._folder is None:
                # Not through `threading`, where the script would see it.
                _thread.start_new_thread(self._keep_reading, (self.make_folder(),))
        return str(self._folder or "")

    def _keep_reading(self, folder: Path) -> None:
        """Passes on findings as they come, and ends the script at its children's step limit."""
        steps, stepped_at = 0, -math.inf
        while folder.exists():
            now = time.monotonic()
            if self._any_at_limit():
                self._limit_at = min(self._limit_at, now)
                # The script's own process may train too, as one of the ranks.
                if self._own_steps() != steps or stepped_at < self._limit_at:
                    steps, stepped_at = self._own_steps(), now
                behind = self._script_runs and steps and now < stepped_at + _GRACE
                if now > self._limit_at + _PATIENCE or (not behind and self._have_caught_up()):
                    self._interrupt_script()
                    time.sleep(_PATIENCE)  # before another try: a bare `except:` swallows one
            time.sleep(4 * POLL_SECONDS)

    def _any_at_limit(self) -> bool:
        return any(child.outcome and child.outcome.ending.kind == "limit" for child in self.read())

    def _have_caught_up(self) -> bool:
        """Whether no child still trains, or may be about to, since one reached the limit."""
        waited = time.monotonic() - self._limit_at
        return waited > _PATIENCE or not any(
            _trains(child) or (waited < _GRACE and child.outcome is None and child.alive)
            for child in self.read()
        )

    def _interrupt_script(self) -> None:
        self.stopping = True
        self._note_descendants()
        if self._script_runs:
            if _INTERRUPT:
                signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
            else:
                terminate_main_thread()
            time.sleep(4 * POLL_SECONDS)  # so that it never sees its children leave
        self._stop_training()

    def _on_interrupt(self, number: int, frame: object) -> None:
        if self.stopping and self._script_runs:
            raise Terminated(signal.SIGTERM)

    def _note_descendants(self) -> None:
        """Call this before ending any: once its parent is gone, a process cannot be found."""
        with suppress(psutil.Error):
            self._descendants |= {*psutil.Process().children(recursive=True)}

    def _stop_training(self) -> None:
        """End those that train. An idle worker may hold its pool's lock, so it is left for now."""
        children = [child for child in self.read() if child.outcome and child.alive]
        self._note_descendants()
        training = {child.process for child in children}
        for process in filter(None, training):
            with suppress(psutil.Error):  # a script in between would go on without its results
                for between in {*process.parents()} & self._descendants - training:
                    between.kill()
        self.stop(children, 2 * _GRACE)

    def _end_the_rest(self) -> None:
        self._note_descendants()
        rest = []
        for process in self._descendants:
            with suppress(psutil.Error):
                if not any(name in " ".join(process.cmdline()) for name in _CLEANERS):
                    process.terminate()
                    rest.append(process)
        self.wait(lambda: not any(map(is_running, rest)), _GRACE)
        for process in filter(is_running, rest):
            with suppress(psutil.Error):
                process.kill()

    def _delay_self_kill(self, kill: Callable[[int, int], None], pid: int, number: int) -> None:
        """A launcher's thread may kill the script when a rank has failed, as Lightning's does.

        The script nearly always fails by itself then, and gets the time to report.
        """
        kills_itself = pid == self._pid == os.getpid() and number == getattr(signal, "SIGKILL", -1)
        if kills_itself and threading.current_thread().daemon and self.outcomes():
            time.sleep(_GRACE)
            if self._script_runs:
                self.killed_itself = True
                terminate_main_thread()
            time.sleep(2 * _PATIENCE)
        kill(pid, number)


def _trains(child: Child) -> bool:
    return (child.folder / inheritance.TRAINS).exists() and child.alive


def _apply_exit_code(child: Child) -> None:
    """Where a child could not tell how it ended, go by the exit code that its parent noted."""
    with suppress(OSError, ValueError):
        status = int((child.folder / inheritance.STATUS).read_text())
        outcome = child.outcome
        if outcome and (outcome.ending == VANISHED or (outcome.ending == Ending() and status > 0)):
            child.outcome = replace(outcome, ending=Ending.by_status(status))
