"""The launcher: starts ranks, waits for their outcomes, and leaves none of them behind.

Each rank's script runs in a child process. So it really exits when it ends, and its peers notice
as they would unwatched, while its parent lives on to tell what became of it.
"""

import math
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from gradlab._launch.links import Link
from gradlab._launch.messages import Ending, Message, Outcome
from gradlab._launch.process import STOP_SECONDS, RankProcess
from gradlab._launch.task import Announce, Task

# How long the other ranks get to end by themselves, after one has ended in this way.
_PATIENCE = {"failed": 3.0, "signal": 3.0, "stopped": 3.0, "limit": 15.0}
_ANSWER_SECONDS = STOP_SECONDS + 7  # from the request to stop, until a rank is given up
_TICK = 0.02


class Job:
    """The ranks that this process started, and the signals that told it to stop."""

    def __init__(self) -> None:
        self.processes: list[RankProcess] = []
        self._signals: list[int] = []

    @property
    def interruption(self) -> Ending | None:
        return Ending.by_signal(self._signals[0]) if self._signals else None

    def gather(self, announce: Announce, links: Sequence[Link] = ()) -> list[Outcome]:
        """Wait for its own ranks and those behind `links`. If one ends early, stop the rest."""
        sources: list[RankProcess | Link] = [*self.processes, *links]
        outcomes: dict[int, Outcome] = {}
        stop_at, give_up_at = math.inf, math.inf
        while len(outcomes) < len(sources) and (now := time.monotonic()) < give_up_at:
            for source in sources:
                message = source.take()
                announce(message.notices)
                if message.interrupted and not self._signals:
                    self._signals.append(message.interrupted)
                if message.outcome:
                    outcome = outcomes.setdefault(source.rank, message.outcome)
                    stop_at = min(stop_at, now + _PATIENCE.get(outcome.ending.kind, math.inf))
            if (self._signals or now > stop_at) and give_up_at == math.inf:
                give_up_at = now + _ANSWER_SECONDS
                for source in sources:
                    source.stop()
            time.sleep(_TICK)
        return [outcomes.get(s.rank) or Outcome(s.rank, Ending("stopped")) for s in sources]

    def relay(self, link: Link) -> tuple[Outcome, int | None]:
        """Pass its one rank's messages to rank 0. Returns the outcome, and rank 0's exit code.

        The code is None if rank 0 was lost. Exiting before it has come would make the user's
        launcher kill rank 0 in mid-report.
        """
        (process,) = self.processes
        outcome = status = None
        give_up_at = math.inf
        while status is None and time.monotonic() < give_up_at and not (link.lost and outcome):
            if self._signals and give_up_at == math.inf:
                give_up_at = time.monotonic() + _ANSWER_SECONDS + 5
                link.send(Message(interrupted=self._signals[0]))
            order = link.take()
            status = order.status
            if order.stop or link.lost or self._signals:
                process.stop()
            if outcome is None and (message := process.take()) != Message():
                link.send(message)
                outcome = message.outcome
            time.sleep(_TICK)
        return outcome or Outcome(process.rank, Ending("stopped")), status

    def on_signal(self, number: int, frame: object) -> None:
        if signal.Signals(number).name.startswith("SIGUSR"):  # a scheduler's notice to save
            for process in self.processes:
                process.child.send_signal(number)
        elif number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt  # the second Ctrl-C waits for nothing
        else:
            self._signals.append(number)


@contextmanager
def started(
    task: Task, envs: Sequence[Mapping[str, str]], hold_stderr: bool = False
) -> Iterator[Job]:
    """A rank for each environment. Only the first has stdin. All are gone after the block."""
    job = Job()
    with ExitStack() as stack:
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, job.on_signal))
        for env in envs:
            job.processes.append(RankProcess(task, env, not job.processes, hold_stderr))
            stack.callback(job.processes[-1].close)
        yield job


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
