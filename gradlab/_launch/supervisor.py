"""Keeps track of other processes that run a task: ranks, and the children of a script.

They talk through a temporary folder, which holds the task and a subfolder for each process. The
process writes its messages there (see `follower.py`), and its supervisor writes requests.
"""

import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from gradlab._launch.messages import Message, Outcome
from gradlab._launch.task import Announce, Task, write_task

TASK, SUPERVISOR_PID = "task.json", "pid"  # in the shared folder
STOP, MESSAGE_SUFFIX = "stop", ".message"  # in a process's own folder
# A file that is made before a rank starts, in which it can tell how it ended on a full disk.
RESERVE, RESERVE_BYTES = "reserve", 4096
POLL_SECONDS = 0.05


class Child:
    """A supervised process, as its supervisor sees it."""

    def __init__(self, folder: Path, pid: int) -> None:
        self.folder, self.pid = folder, pid
        self.process = find_process(pid)
        self.outcome: Outcome | None = None  # the latest that it has handed in

    @property
    def alive(self) -> bool:
        return is_running(self.process)

    def read(self, announce: Announce) -> None:
        """Take its new messages out of its folder, oldest first."""
        with suppress(OSError):  # a child that never trained removes its folder
            for file in sorted(self.folder.glob(f"*{MESSAGE_SUFFIX}")):
                message = msgspec.json.decode(file.read_bytes(), type=Message)
                file.unlink()
                self.outcome = message.outcome or self.outcome
                if message.notices:
                    announce(message.notices)


class Supervisor:
    """Owns the shared folder. It reads the children's messages, waits for them, and stops them."""

    def __init__(self, task: Task, announce: Announce) -> None:
        self._task, self._announce = task, announce
        self._folder: Path | None = None
        self._children: dict[Path, Child] = {}  # by folder
        self._lock = threading.RLock()

    def make_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="gradlab-")).absolute()
        try:
            write_task(self._task, folder / TASK)
            (folder / SUPERVISOR_PID).write_text(str(os.getpid()))
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._folder = folder
        return folder

    def read(self) -> list[Child]:
        """Every child, with its messages taken. A new one is found by its folder, `PID-TIME`."""
        with self._lock:
            present = set(self._folder.glob("*-*")) if self._folder else set()
            for folder in present - self._children.keys():
                self._children[folder] = Child(folder, int(folder.name.partition("-")[0]))
            for folder, child in list(self._children.items()):
                if folder in present:
                    child.read(self._announce)
                elif child.outcome is None:
                    del self._children[folder]
            return list(self._children.values())

    def wait(self, is_done: Callable[[], object], seconds: float = math.inf) -> None:
        """Keep reading messages until `is_done()` is true, or the time is up."""
        deadline = time.monotonic() + seconds
        self.read()
        while not is_done() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self.read()

    def stop(self, children: Sequence[Child], seconds: float) -> None:
        """Ask them to hand in their results and exit, and give them this long to do so."""
        for child in children:
            with suppress(OSError):  # then its time runs out, and the caller kills it
                (child.folder / STOP).touch()
        self.wait(lambda: not any(child.alive for child in children), seconds)

    def close(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


def no_room(folder: str | Path, error: OSError) -> str:
    return (
        f"cannot write to the temporary folder {folder}: {error.strerror}."
        " Free some room, or set TMPDIR to another folder"
    )


def find_process(pid: int) -> psutil.Process | None:
    """The process, or None if it is gone. It is not mistaken for a later one with its id."""
    with suppress(psutil.Error):
        return psutil.Process(pid)
    return None


def is_running(process: psutil.Process | None) -> bool:
    if process is not None:
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
