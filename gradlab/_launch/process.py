"""Starts one rank's process, stops it on request, and learns its outcome however it dies."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from gradlab._launch import mailbox, rank
from gradlab._launch.messages import Ending, Message, Outcome
from gradlab._launch.task import Task, write_task
from gradlab._support.errors import UsageError

STOP_SECONDS = 8.0  # from the request to stop, until the rank is killed


class RankProcess:
    """A rank that this process started. It owns the child, the child's workers and their folder."""

    def __init__(self, task: Task, env: Mapping[str, str], stdin: bool, hold_stderr: bool) -> None:
        self.rank = int(env["RANK"])
        self._temporary = _prepared_folder(task)
        self._folder = Path(self._temporary.name)
        self._kill_at = math.inf
        self._closed = False
        self._outcome: Outcome | None = None
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        if getattr(sys.stdout, "write_through", False):
            flags.append("-u")  # as torchrun passes
        # Not `-m`, under which files in the working folder would shadow modules that gradlab needs.
        # The program's name is there for `ps`.
        arguments = [rank.__file__, str(os.getpid()), str(self._folder), str(task.program.file)]
        with open(self._folder / "stderr", "wb") as held:
            self.child = subprocess.Popen(
                [sys.executable, *flags, *arguments],
                env=env,
                stdin=None if stdin else subprocess.DEVNULL,
                stderr=held if hold_stderr else None,
                start_new_session=True,  # a group of its own, so its workers can be stopped too
            )

    def take(self) -> Message:
        """The rank's next message. Its outcome comes last, once the process is gone.

        Until then the rank may hand in a later one. Either outranks the exit status.
        """
        status = self.child.poll()  # first, so that no message is written after the last look
        if status is None and time.monotonic() > self._kill_at:
            self._kill()
        if message := mailbox.take(self._folder):
            self._outcome = message.outcome or self._outcome
            return Message(notices=message.notices)
        if status is None:
            return Message()
        outcome = self._outcome or self._from_reserve()
        return Message(outcome or Outcome(self.rank, self._unreported(status)))

    def stop(self) -> None:
        if self._kill_at == math.inf:
            self._kill_at = time.monotonic() + STOP_SECONDS
            with suppress(OSError):  # then it is killed when its time is up
                (self._folder / mailbox.STOP).touch()

    def held_stderr(self) -> str:
        return (self._folder / "stderr").read_bytes().decode(errors="replace")

    def close(self) -> None:
        if self._closed:  # its id may be another process's by now
            return
        self._closed = True
        self._kill()
        with suppress(subprocess.TimeoutExpired):  # stuck in a driver, beyond even SIGKILL
            self.child.wait(STOP_SECONDS)
        self._temporary.cleanup()

    def _from_reserve(self) -> Outcome | None:
        with suppress(OSError, msgspec.DecodeError):  # it is blank unless the disk was full
            return msgspec.json.decode((self._folder / rank.RESERVE).read_bytes(), type=Outcome)
        return None

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self.child.kill()
            else:
                os.killpg(self.child.pid, signal.SIGKILL)

    def _unreported(self, status: int) -> Ending:
        overdue = time.monotonic() > self._kill_at
        if overdue or (self._kill_at < math.inf and status == -signal.SIGTERM):
            return Ending("stopped")
        return Ending.by_status(status)


def _prepared_folder(task: Task) -> tempfile.TemporaryDirectory[str]:
    temporary = None
    try:
        temporary = tempfile.TemporaryDirectory(prefix="gradlab-", ignore_cleanup_errors=True)
        write_task(task, Path(temporary.name, mailbox.TASK))
        Path(temporary.name, rank.RESERVE).write_bytes(b" " * rank.RESERVE_BYTES)
        Path(temporary.name, "stderr").touch()
    except OSError as error:
        if temporary is not None:
            temporary.cleanup()
        problem = mailbox.no_room(tempfile.tempdir or "for the ranks", error)
        raise UsageError(problem) from None
    return temporary
