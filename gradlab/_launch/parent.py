"""Lets a rank notice that gradlab was killed, and end itself, since nobody else will."""

import os
import signal
import sys
from contextlib import suppress

import psutil


class Parent:
    """The gradlab process that started this rank."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._process: psutil.Process | None = None
        with suppress(psutil.Error):
            self._process = psutil.Process(pid)  # it is not fooled by a later use of the same id

    def is_alive(self) -> bool:
        if sys.platform == "win32":  # there an orphan keeps its parent's id
            return self._process is not None and self._process.is_running()
        return os.getppid() == self._pid


def is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def die_with_workers() -> None:
    if sys.platform == "win32":  # it has no process groups to kill
        for worker in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                worker.kill()
        os._exit(1)
    os.killpg(os.getpid(), signal.SIGKILL)
