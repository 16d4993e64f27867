"""Follows the processes that the script starts: takes their messages, and ends them together."""

import _thread
import math
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from gradlab._launch import inheritance, mailbox
from gradlab._launch.follower import FIRST_PID
from gradlab._launch.messages import VANISHED, Ending, Outcome
from gradlab._launch.parent import is_running
from gradlab._launch.supervise import Terminated, terminate_main_thread
from gradlab._launch.task import Announce, Task, write_task

_PATIENCE = 15.0  # for a child that trains, to reach the limit too or to end after the script
_GRACE = 3.0  # for one to begin training, or to end after a failure
_TICK = 0.05
# Scripts leave this signal alone, while many handle SIGTERM.
_INTERRUPT = getattr(signal, "SIGURG", None)
# These clean up after the others, and then end by themselves.
_JANITORS = ("resource_tracker", "torch_shm_manager")


class _Child:
    """A process that has imported torch, as its folder shows it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.pid = folder, int(folder.name.partition("-")[0])
        self.outcome: Outcome | None = None  # its latest; None unless it trains
        self.process: psutil.Process | None = None
        with suppress(psutil.Error):
            self.process = psutil.Process(self.pid)

    @property
    def alive(self) -> bool:
        return self.process is not None and is_running(self.process)

    @property
    def trains(self) -> bool:
        return (self.folder / inheritance.TRAINS).exists() and self.alive

    def with_status(self, outcome: Outcome) -> Outcome:
        """With the exit code, if its parent took that, where the child itself could not tell."""
        with suppress(OSError, ValueError):
            status = int((self.folder / inheritance.STATUS).read_text())
            if outcome.ending == VANISHED or (outcome.ending == Ending() and status > 0):
                return replace(outcome, ending=Ending.by_status(status))
        return outcome


class Children:
    """The descendants of the script's process. It owns their folder, and a thread that reads it.

    Both come into being when the script starts its first process.
    """

    def __init__(self, task: Task, announce: Announce, steps: Callable[[], int]) -> None:
        self.stopping = False  # it is ending the script, so an error is no news
        self.killed_itself = False  # the script tried to, and was stopped instead
        self._task, self._announce, self._steps = task, announce, steps
        self._pid = os.getpid()
        self._folder: Path | None = None
        self._children: dict[str, _Child] = {}
        self._unfollowed: list[str] = []
        self._descendants: set[psutil.Process] = set()
        self._limit_at = math.inf  # when the first process reached the step limit
        self._script_runs = True
        self._lock = threading.RLock()

    def follow(self, has_limit: bool) -> None:
        inheritance.pass_on(self._make_folder)
        inheritance.wrap(os, "kill", self._put_off_suicide)
        if has_limit and _INTERRUPT:
            signal.signal(_INTERRUPT, self._interrupted)

    @property
    def followed(self) -> bool:
        """Whether those that multiprocessing starts are. They inherit Python's flags."""
        return self._folder is not None and not (sys.flags.ignore_environment or sys.flags.no_site)

    def outcomes(self) -> tuple[Outcome, ...]:
        """Those of the children that trained, in the order of their starts."""
        children = sorted(self._read(), key=lambda child: child.pid)
        return tuple(child.with_status(child.outcome) for child in children if child.outcome)

    def unfollowed(self) -> list[str]:
        """For each reason why a process trained unwatched, that reason."""
        for file in self._folder.glob(f"*{inheritance.UNFOLLOWED}") if self._folder else ():
            self._unfollowed.append(file.read_text(errors="replace"))
        return [*dict.fromkeys(self._unfollowed)]

    def wait_at_limit(self) -> None:
        """The script's own process has reached the limit. Its children may be a moment behind."""
        self._script_runs = False
        self._limit_at = min(self._limit_at, time.monotonic())
        while not self._have_caught_up():
            time.sleep(_TICK)

    def script_ended(self, ending: Ending) -> None:
        """Before its exit handlers, which wait for some children."""
        self._script_runs = False
        if ending.kind in ("limit", "signal"):
            self._stop()

    def settle(self, ending: Ending) -> None:
        """After its exit handlers. A script that ran to its end keeps what it left running."""
        patience = {"finished": _PATIENCE, "failed": _GRACE}.get(ending.kind, 0.0)
        self._wait(lambda child: child.trains, patience)
        if ending.kind != "finished" or self._at_limit():
            self._stop()
        if ending.kind in ("limit", "signal") or self.stopping:
            self._end_the_rest()

    def close(self) -> None:
        for child in self._read():
            if child.trains:
                inheritance.ask(str(child.folder))
        with self._lock:
            for child in self._read():
                child.outcome = child.outcome and child.with_status(child.outcome)
            if self._folder is not None:
                self.unfollowed()
                shutil.rmtree(self._folder, ignore_errors=True)

    def _make_folder(self) -> str:
        with self._lock:
            if self._folder is None:
                folder = None
                try:
                    folder = Path(tempfile.mkdtemp(prefix="gradlab-")).absolute()
                    write_task(self._task, folder / mailbox.TASK)
                    (folder / FIRST_PID).write_text(str(self._pid))
                except OSError:  # the children run unwatched, which the watch then says
                    shutil.rmtree(folder or "", ignore_errors=True)
                    return ""
                self._folder = folder
                _thread.start_new_thread(self._stand_by, (folder,))  # unseen by `threading`
            return str(self._folder)

    def _read(self) -> list[_Child]:
        """Every child, with its messages taken."""
        with self._lock:
            present = {f.name: f for f in self._folder.glob("*-*")} if self._folder else {}
            for name, folder in present.items():
                child = self._children.get(name) or self._children.setdefault(name, _Child(folder))
                with suppress(OSError):  # one that never trained removes its folder
                    while message := mailbox.take(folder):
                        child.outcome = message.outcome or child.outcome
                        if message.notices:
                            self._announce(message.notices)
            known = self._children.items()
            self._children = {name: c for name, c in known if c.outcome or name in present}
            return [*self._children.values()]

    def _stand_by(self, folder: Path) -> None:
        """Passes on findings as they come, and ends the script at its children's step limit."""
        steps, stepped_at = 0, -math.inf
        while folder.exists():
            now = time.monotonic()
            if self._at_limit():
                self._limit_at = min(self._limit_at, now)
                # The script's own process may train too, as one of the ranks.
                if steps != (steps := self._steps()) or stepped_at < self._limit_at:
                    stepped_at = now
                behind = self._script_runs and steps and now < stepped_at + _GRACE
                if now > self._limit_at + _PATIENCE or (not behind and self._have_caught_up()):
                    self._interrupt()
                    time.sleep(_PATIENCE)  # before another try: a bare `except:` swallows one
            time.sleep(4 * _TICK)

    def _at_limit(self) -> bool:
        return any(child.outcome and child.outcome.ending.kind == "limit" for child in self._read())

    def _have_caught_up(self) -> bool:
        waited = time.monotonic() - self._limit_at
        return waited > _PATIENCE or not any(
            child.trains or (waited < _GRACE and child.outcome is None and child.alive)
            for child in self._read()
        )

    def _interrupt(self) -> None:
        self.stopping = True
        self._note_descendants()
        if self._script_runs:
            if _INTERRUPT:
                signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
            else:
                terminate_main_thread()
            time.sleep(4 * _TICK)  # so that it never sees its children leave
        self._stop()

    def _interrupted(self, number: int, frame: object) -> None:
        if self.stopping and self._script_runs:
            raise Terminated(signal.SIGTERM)

    def _note_descendants(self) -> None:
        """While they still are: an orphan has another parent."""
        with suppress(psutil.Error):
            self._descendants |= {*psutil.Process().children(recursive=True)}

    def _stop(self) -> None:
        """End those that train. An idle worker may hold its pool's lock, so it is left for now."""
        children = [child for child in self._read() if child.outcome and child.alive]
        self._note_descendants()
        own = {child.process for child in children}
        for process in filter(None, own):
            with suppress(psutil.Error):  # a script in between would go on without its results
                for between in {*process.parents()} & self._descendants - own:
                    between.kill()
        for child in children:
            with suppress(OSError):
                (child.folder / mailbox.STOP).touch()
        self._wait(lambda child: child in children and child.alive, 2 * _GRACE)

    def _wait(self, is_awaited: Callable[[_Child], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while any(map(is_awaited, self._read())) and time.monotonic() < deadline:
            time.sleep(_TICK)

    def _end_the_rest(self) -> None:
        self._note_descendants()
        rest = []
        for process in self._descendants:
            with suppress(psutil.Error):
                if not any(name in " ".join(process.cmdline()) for name in _JANITORS):
                    process.terminate()
                    rest.append(process)
        deadline = time.monotonic() + _GRACE
        while (rest := [*filter(is_running, rest)]) and time.monotonic() < deadline:
            time.sleep(_TICK)
        for process in rest:
            with suppress(psutil.Error):
                process.kill()

    def _put_off_suicide(self, kill: Callable[[int, int], None], pid: int, number: int) -> None:
        """A launcher's thread may kill the script when a rank has failed, as Lightning's does.

        The script nearly always fails by itself then, and gets the time to report.
        """
        suicide = pid == self._pid == os.getpid() and number == getattr(signal, "SIGKILL", None)
        if suicide and threading.current_thread().daemon and self.outcomes():
            time.sleep(_GRACE)
            if self._script_runs:
                self.killed_itself = True
                terminate_main_thread()
            time.sleep(2 * _PATIENCE)
        kill(pid, number)
