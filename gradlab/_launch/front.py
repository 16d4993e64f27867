"""Runs the user's launcher behind `gradlab check`, and takes the report back from its ranks.

The ranks are gradlab's, and join each other as under any launcher. They leave the report and the
exit code here, and exit with 0: a launcher would take findings for a crash, and blur the code.
"""

import _thread
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from gradlab._launch.follower import Follower
from gradlab._launch.job import handling_signals
from gradlab._launch.messages import Ending, Message, Outcome
from gradlab._launch.place import will_restart
from gradlab._launch.supervisor import POLL_SECONDS, Supervisor, find_process, is_running, no_room
from gradlab._launch.task import Task
from gradlab._support.commands import ScriptError, UsageError
from gradlab._support.stderr import conclude


class Front(Supervisor):
    """The process that the user started. It passes their signals to the ranks, and prints last."""

    def __init__(self, task: Task) -> None:
        super().__init__(task, lambda notices: None)
        self._launcher: psutil.Process | None = None
        self._interruption = 0

    def run(self, name: str, command: Callable[[Path], Sequence[str]]) -> int:
        """Run the `command` for this front's folder, and return the check's exit code."""
        try:
            folder = self.make_folder()
        except OSError as error:
            raise UsageError(no_room(tempfile.tempdir or "for the ranks", error)) from None
        try:
            return self._conclude(name, self._launch(command(folder)))
        finally:
            self.close()

    def _launch(self, command: Sequence[str]) -> int:
        with handling_signals(self._on_signal):
            # In a session of its own, or Ctrl-C would reach each rank twice.
            try:
                launcher = subprocess.Popen(command, start_new_session=True, close_fds=False)
            except OSError as error:
                raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None
            self._launcher = find_process(launcher.pid)
            try:
                self.wait(lambda: launcher.poll() is not None)
            finally:
                if launcher.poll() is None:
                    self._signal_all(getattr(signal, "SIGKILL", signal.SIGTERM))
            self.wait(lambda: not any(rank.alive for rank in self.read()))
        return launcher.returncode

    def _conclude(self, name: str, launchers_status: int) -> int:
        outcomes = sorted((c.outcome for c in self.read() if c.outcome), key=lambda o: o.rank)
        for outcome in outcomes:
            if outcome.result:
                conclude(outcome.result.decode(errors="replace"), outcome.ending.detail)
        if outcomes and (outcomes[0].ending.status or not launchers_status):
            return outcomes[0].ending.status
        if self._interruption:
            return Ending.by_signal(self._interruption).status
        if launchers_status:
            failure = Ending.by_status(launchers_status).detail.replace("the script", name)
            raise (UsageError if launchers_status == 2 else ScriptError)(failure)
        return 0

    def _on_signal(self, number: int, frame: object) -> None:
        if number == self._interruption == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C waits for nothing
        is_notice = signal.Signals(number).name.startswith("SIGUSR")
        if not is_notice:
            self._interruption = number
        if ranks := [rank.process for rank in [*self._children.values()] if rank.alive]:
            _send(ranks, number)
        elif not is_notice:
            self._signal_all(number)

    def _signal_all(self, number: int) -> None:
        if self._launcher is not None:
            with suppress(psutil.Error):
                _send([self._launcher, *self._launcher.children(recursive=True)], number)


class Outlet:
    """Where a report and its exit code go: by default, to stderr and to this process's parent."""

    def show(self, text: str, gist: str) -> None:
        conclude(text, gist)

    def hand_over(self, status: int) -> int:
        """Pass on the report's exit code. Returns this process's own."""
        return status


class _ToFront(Follower, Outlet):
    """A rank's side. It holds the report back for the front, and stops if that is killed."""

    def __init__(self, shared: Path, rank: int) -> None:
        super().__init__(shared / f"{os.getpid()}-{time.time_ns()}", rank)
        if not is_running(self._supervisor):
            raise ProcessLookupError
        self._folder.mkdir()
        self._text = self._gist = ""
        # Not through `threading`, where the script would see it.
        _thread.start_new_thread(self._stop_after_front, ())

    def show(self, text: str, gist: str) -> None:
        self._text, self._gist = text, gist

    def hand_over(self, status: int) -> int:
        restarts = status == ScriptError.exit_code and will_restart()
        if is_running(self._supervisor) and not restarts:
            with suppress(OSError):
                ending = Ending(detail=self._gist, status=status)
                text = self._text.encode(errors="backslashreplace")
                self._post(Message(Outcome(self._rank, ending, result=text)))
                return 0
        if self._text:
            conclude(self._text, self._gist)
        return status

    def _stop_after_front(self) -> None:
        while is_running(self._supervisor):
            time.sleep(10 * POLL_SECONDS)
        shutil.rmtree(self._folder.parent, ignore_errors=True)
        os.kill(os.getpid(), signal.SIGTERM)


def outlet(front: Path | None, rank: int) -> Outlet:
    """A rank's outlet. The front's folder is out of reach for a rank on another machine."""
    if front is not None:
        with suppress(OSError):
            return _ToFront(front, rank)
    return Outlet()


def _send(processes: Sequence[psutil.Process | None], number: int) -> None:
    for process in filter(None, processes):
        with suppress(psutil.Error, ValueError):  # on Windows, Ctrl-C reaches all by itself
            process.send_signal(number)
