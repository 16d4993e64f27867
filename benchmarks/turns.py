"""Times several variants of a training run, which take turns so that drift hits them all alike.

Each variant is `train.py` in a process of its own, since every watcher hooks torch globally. Only
one of them trains at a time, on one thread and one core.
"""

import json
import os
import random
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

TRAIN = str(Path(__file__).resolve().with_name("train.py"))
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    # glibc otherwise returns and refetches pages at a rate that differs from process to process.
    "MALLOC_TRIM_THRESHOLD_": str(2**33),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
}
PYTEST = ("-m", "pytest", "--gradlab", "-q", "-p", "no:cacheprovider", TRAIN)
DIFF = ("-m", "gradlab", "diff", shlex.quote(TRAIN), shlex.quote(TRAIN))


def check(*options: str) -> tuple[str, ...]:
    """`--strict` fails the run if watching stops early, which would otherwise look fast."""
    return "-m", "gradlab", "check", "--strict", *options, TRAIN


@dataclass(frozen=True)
class Variant:
    """One way to run a workload."""

    workload: str  # its name in `workloads`
    arguments: tuple[object, ...] = ()
    watcher: str | None = None  # the name of a function in `watchers`
    command: tuple[str, ...] = (TRAIN,)  # what follows `python`
    device: str = "cpu"


@dataclass
class Run:
    """What was measured of one variant."""

    seconds: list[float] = field(default_factory=list)  # of each turn that it finished
    after: float = 0.0  # the CPU time from the last step to the exit, in which a report is made
    peak_memory: int = 0  # resident, in the platform's unit
    failure: str | None = None  # what it printed, if its exit code was not 0


class _Process:
    """A running variant. `gradlab diff` starts the script twice, and only the first is timed."""

    def __init__(self, variant: Variant, stack: ExitStack) -> None:
        self.run, self._variant, self._stack = Run(), variant, stack
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._output = folder / "output"
        self._listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(folder / "socket"))
        self._listener.listen()
        self._listener.settimeout(0.1)
        variables = os.environ | ENVIRONMENT | {"BENCHMARK_SOCKET": str(folder / "socket")}
        with self._output.open("w") as output:
            command = [sys.executable, *variant.command]
            self._child = subprocess.Popen(
                command, cwd=folder, env=variables, stdout=output, stderr=output
            )
        stack.callback(self._child.kill)

    def connect(self) -> bool:
        """Wait for the script to start, and tell it what to train. False if the command ended."""
        while not os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            with suppress(TimeoutError):
                self._connection = self._stack.enter_context(self._listener.accept()[0])
                self._answers = self._stack.enter_context(self._connection.makefile())
                self._connection.sendall(f"{json.dumps(asdict(self._variant))}\n".encode())
                return True
        return False

    def _ask(self, steps: int) -> float | None:
        """The script's answer, or None if it has failed."""
        try:
            self._connection.sendall(f"{steps}\n".encode())
            answer = self._answers.readline()
        except ConnectionError:
            return None
        return float(answer) if answer else None

    def take_turn(self, steps: int) -> None:
        seconds = self._ask(steps)
        if seconds is not None:
            self.run.seconds.append(seconds)

    def end_training(self, steps: int) -> float:
        """End the loop, and let any further run of the script train alone. Their whole CPU time."""
        seconds = self._ask(0) or 0.0
        while self.connect():
            self._ask(steps)
            seconds += self._ask(0) or 0.0
        return seconds

    def collect(self, training_seconds: float) -> None:
        """Take the figures of the command, which has ended."""
        _, status, usage = os.wait4(self._child.pid, 0)
        self._child.returncode = os.waitstatus_to_exitcode(status)
        self.run.after = usage.ru_utime + usage.ru_stime - training_seconds
        self.run.peak_memory = usage.ru_maxrss
        if self._child.returncode:
            self.run.failure = f"exit code {self._child.returncode}\n{self._output.read_text()}"


def take_turns(variants: dict[str, Variant], turns: Sequence[int]) -> dict[str, Run]:
    """Run the variants side by side. `turns` has the number of steps in each turn."""
    with ExitStack() as stack:
        processes = {name: _Process(variant, stack) for name, variant in variants.items()}
        started = [process for process in processes.values() if process.connect()]
        order = random.Random(0)
        for steps in turns:
            for process in order.sample(started, len(started)):
                process.take_turn(steps)
        for process in processes.values():
            process.collect(process.end_training(sum(turns)) if process in started else 0.0)
    return {name: process.run for name, process in processes.items()}


def median_ratio(run: Run, unwatched: Run, skip: int = 1) -> float:
    """The median over the turns, without the first `skip`, which are for warming up."""
    pairs = zip(run.seconds[skip:], unwatched.seconds[skip:], strict=True)
    return statistics.median(seconds / plain for seconds, plain in pairs)
