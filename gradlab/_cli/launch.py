"""Starts a command as several local ranks, and leaves none of them behind."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from gradlab._cli.errors import ScriptError

_GRACE_SECONDS = 5.0
# What a healthy rank says when another has died.
LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|DistNetworkError|ncclRemoteError"
)


class RankError(ScriptError):
    def __init__(self, rank: int, status: int, stderr: str) -> None:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        super().__init__(f"rank {rank} {how}" + (f":\n{stderr.rstrip()}" if stderr else ""))
        self.rank, self.status = rank, status


@dataclass
class _Rank:
    number: int
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def stderr(self) -> str:
        self.log.seek(0)
        return self.log.read().decode(errors="replace")


def launch(command: Sequence[str], processes: int) -> None:
    """Run the ranks to their end, on loopback and a free port.

    They share this process's stdout. Their stderr is held back, so that a failure shows only its
    cause, as a RankError; after a success, rank 0's is passed on.
    """
    settings = environments(processes)
    with ExitStack() as stack:
        stack.enter_context(_exit_on_signals())
        logs = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(processes)]
        ranks: list[_Rank] = []
        stack.callback(_stop, ranks)
        for number, log in enumerate(logs):
            process = subprocess.Popen(
                command,
                env=settings[number],
                stdin=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,  # a group of its own, so its workers can be stopped too
            )
            ranks.append(_Rank(number, process, log))
        if culprit := _wait(ranks):
            raise RankError(culprit.number, culprit.process.returncode, culprit.stderr())
        sys.stderr.write(ranks[0].stderr())


def environments(processes: int) -> list[dict[str, str]]:
    """Each local rank's variables, as torchrun sets them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    defaults = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // processes))}
    if sys.platform != "win32":
        defaults["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    shared = {
        **defaults,
        **os.environ,
        "WORLD_SIZE": str(processes),
        "LOCAL_WORLD_SIZE": str(processes),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    return [shared | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(processes)]


def _wait(ranks: list[_Rank]) -> _Rank | None:
    """The rank that caused a failure, or None once all have succeeded."""
    deadline = None
    while True:
        running = [rank for rank in ranks if rank.process.poll() is None]
        failed = [rank for rank in ranks if rank.process.returncode]
        for rank in failed:
            if not LOST_PEER.search(rank.stderr()):
                return rank
        if failed:
            # Only bystanders so far: the rank that raised may still be shutting down.
            deadline = deadline or time.monotonic() + _GRACE_SECONDS
            if not running or time.monotonic() > deadline:
                return failed[0]
        elif not running:
            return None
        time.sleep(0.02)


def _stop(ranks: list[_Rank]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    try:
        for rank in ranks:
            signal_group(rank.process, force=False)
        for rank in ranks:
            with suppress(subprocess.TimeoutExpired):
                rank.process.wait(max(0, deadline - time.monotonic()))
    finally:
        for rank in ranks:
            signal_group(rank.process, force=True)
            rank.process.wait()


def signal_group(process: subprocess.Popen[bytes], force: bool) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL if force else signal.SIGTERM)


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Turn `kill` and a closed terminal into an exit that still stops the ranks."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)
                if number and signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, lambda number, _: sys.exit(128 + number))
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
