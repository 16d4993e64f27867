"""The launcher: starts ranks, waits for their outcomes, and leaves none of them behind.

Each rank's script runs in a child process. So it really exits when it ends, and its peers notice
as they would unwatched, while its parent lives on to tell what became of it.
"""

import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from gradlab._launch.backups import Backups, HeldBack, Restorer
from gradlab._launch.blame import Blame, blame, hand_in_problems
from gradlab._launch.links import Link
from gradlab._launch.messages import Ending, Message, Outcome
from gradlab._launch.place import outlives_failures
from gradlab._launch.supervisor import RESERVE, RESERVE_BYTES, STOP, Child, Supervisor, no_room
from gradlab._launch.task import Announce, Task
from gradlab._support.commands import ScriptError, UsageError
from gradlab._support.stderr import write

_RANK_SCRIPT = Path(__file__).with_name("rank.py")
# How long the other ranks get to end by themselves, after one has ended in this way.
_PATIENCE = {"failed": 3.0, "signal": 3.0, "stopped": 3.0, "limit": 15.0}
_STOP_SECONDS = 8.0  # from the request to stop, until the rank is killed
_LINK_SECONDS = 15.0  # from the request to stop, until a rank behind a link is given up


class RankProcess(Child):
    """A child that this process started itself, so that it learns the exit code and can kill it."""

    def __init__(self, folder: Path, rank: int, popen: "subprocess.Popen[bytes]") -> None:
        super().__init__(folder, popen.pid)
        self.rank, self.popen = rank, popen
        self._has_exited = False

    @property
    def alive(self) -> bool:
        """As of the last `read`. So once this is false, the outcome is final."""
        return not self._has_exited

    def read(self, announce: Announce) -> None:
        status = self.popen.poll()  # first, so that no message is written after the last look
        super().read(announce)
        self._has_exited = status is not None
        if status is not None and self.outcome is None:
            was_stopped = status == -signal.SIGTERM and (self.folder / STOP).exists()
            ending = Ending("stopped") if was_stopped else Ending.by_status(status)
            self.outcome = Outcome(self.rank, ending)

    def held_stderr(self) -> str:
        return (self.folder / "stderr").read_bytes().decode(errors="replace")

    def kill_with_workers(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self.popen.kill()
            else:
                os.killpg(self.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # stuck in a driver, beyond even SIGKILL
            self.popen.wait(_STOP_SECONDS)


class Launcher(Supervisor):
    """Supervises the ranks that this process starts, and notes the signals that tell it to stop."""

    def __init__(self, task: Task, announce: Announce) -> None:
        super().__init__(task, announce)
        self.ranks: list[RankProcess] = []
        self._signal = 0  # the first that came, here or to a rank behind a link
        self._base = os.getcwd()
        self._killed = self._had_ctrl_c = False

    @property
    def interruption(self) -> Ending | None:
        return Ending.by_signal(self._signal) if self._signal else None

    def raise_if_interrupted(self) -> None:
        if self._signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self._signal:
            raise SystemExit(128 + self._signal)

    def start(self, envs: Sequence[Mapping[str, str]], hold_stderr: bool, first: int) -> None:
        """Start a rank for each environment. Only the first has stdin."""
        try:
            shared = self.make_folder()
            folders = [shared / f"rank-{number}" for number in range(len(envs))]
            for folder in folders:
                folder.mkdir()
                (folder / RESERVE).write_bytes(b" " * RESERVE_BYTES)
                (folder / "stderr").touch()
        except OSError as error:
            raise UsageError(no_room(tempfile.tempdir or "for the ranks", error)) from None
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        if getattr(sys.stdout, "write_through", False):
            flags.append("-u")  # as torchrun passes
        # Not `-m`, under which files in the working folder would shadow modules that gradlab needs.
        command = [sys.executable, *flags, _RANK_SCRIPT]
        for number, (folder, env) in enumerate(zip(folders, envs, strict=True), first):
            with open(folder / "stderr", "wb") as held:
                popen = subprocess.Popen(
                    [
                        *command,
                        folder,
                        str(number),
                        self._task.program.file,
                    ],  # the last is for `ps`
                    env=env,
                    close_fds=False,  # MPI's launchers hand a rank an open socket
                    stdin=subprocess.DEVNULL if self.ranks else None,
                    stderr=held if hold_stderr else None,
                    start_new_session=True,  # a group of its own, so its workers can be killed too
                )
            self._children[folder] = rank = RankProcess(folder, number, popen)
            self.ranks.append(rank)

    def gather(self, links: Sequence[Link] = ()) -> list[Outcome]:
        """Wait for its own ranks and those behind `links`. If one ends early, stop the rest."""
        # SLURM's tasks may be separate trials, which need nothing of one that has failed.
        stop_at, may_be_trials = math.inf, bool(links) and outlives_failures()

        def is_over() -> bool:
            nonlocal stop_at
            ended = [rank.outcome for rank in self.ranks if rank.outcome and not rank.alive]
            ended += [link.outcome for link in links if link.outcome]
            for outcome in ended:
                if outcome.in_group or not may_be_trials:
                    patience = _PATIENCE.get(outcome.ending.kind, math.inf)
                    stop_at = min(stop_at, time.monotonic() + patience)
            for link in links:
                self._signal = self._signal or link.signal
            have_all_ended = len(ended) == len(self.ranks) + len(links)
            return have_all_ended or bool(self._signal) or time.monotonic() > stop_at

        self.wait(is_over)
        give_up_at = time.monotonic() + _LINK_SECONDS
        for link in links:
            link.send(Message(stop=True))
        own = self._stop_ranks()
        self.wait(lambda: all(link.outcome for link in links), give_up_at - time.monotonic())
        return own + [link.outcome or Outcome(link.rank, Ending("stopped")) for link in links]

    def relay(self, link: Link) -> Outcome:
        """Send its one rank's outcome to rank 0, and wait until that has reported or is lost.

        Exiting sooner would make the user's launcher kill rank 0 in mid-report.
        """
        (rank,) = self.ranks
        self.wait(lambda: not rank.alive or self._signal or link.wants_stop or link.lost)
        link.send(Message(interrupted=self._signal))
        (outcome,) = self._stop_ranks()
        link.send(Message(outcome))
        self.wait(lambda: link.exit_code is not None or link.lost or self._signal)
        link.send(Message(interrupted=self._signal))
        self.wait(lambda: link.exit_code is not None or link.lost, _LINK_SECONDS + 5)
        return outcome

    def _stop_ranks(self) -> list[Outcome]:
        self.stop([rank for rank in self.ranks if rank.alive], _STOP_SECONDS)
        if any(rank.alive for rank in self.ranks):
            self.kill_ranks()
        outcomes = (rank.outcome or Outcome(rank.rank, Ending("stopped")) for rank in self.ranks)
        return [replace(outcome, base=self._base) for outcome in outcomes]

    def kill_ranks(self) -> None:
        if not self._killed:  # a second time, their ids may be other processes'
            for rank in self.ranks:
                rank.kill_with_workers()
            self._killed = True

    @contextmanager
    def settling(self, backups: Backups) -> Iterator[HeldBack]:
        """However the block ends, kill the ranks, settle the backups and fill in the result."""
        held = HeldBack()
        restorer = Restorer(backups, [rank.pid for rank in self.ranks])
        try:
            yield held
        finally:
            self.kill_ranks()
            settled = backups.settle()
            held.files, held.problems = settled.files, settled.problems
            restorer.dismiss()

    def on_signal(self, number: int, frame: object) -> None:
        if signal.Signals(number).name.startswith("SIGUSR"):  # a scheduler's notice to save
            for rank in self.ranks:
                rank.popen.send_signal(number)
        elif number == signal.SIGINT and self._had_ctrl_c:
            raise KeyboardInterrupt  # the second Ctrl-C waits for nothing
        else:
            self._signal = self._signal or number
            self._had_ctrl_c |= number == signal.SIGINT


@contextmanager
def handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Within the block, the handler gets the signals that a user or a scheduler sends to a job."""
    with ExitStack() as stack:
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"):
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def started(
    task: Task,
    envs: Sequence[Mapping[str, str]],
    announce: Announce = lambda notices: None,
    hold_stderr: bool = False,
    first: int = 0,
) -> Iterator[Launcher]:
    """Start a rank for each environment, numbered from `first`. All are gone after the block."""
    launcher = Launcher(task, announce)
    with handling_signals(launcher.on_signal), ExitStack() as stack:
        stack.callback(launcher.close)
        stack.callback(launcher.kill_ranks)
        launcher.start(envs, hold_stderr, first)
        yield launcher


def environments(processes: int) -> list[dict[str, str]]:
    """Each local rank's variables, as torchrun sets them."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    defaults = {"OMP_NUM_THREADS": "1"} if processes > 1 else {}
    if sys.platform != "win32":
        defaults["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    shared = {
        **defaults,
        **os.environ,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(processes)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),  # by which libraries know not to obey SLURM
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
    ranks = ("RANK", "LOCAL_RANK", "ROLE_RANK")
    return [shared | dict.fromkeys(ranks, str(n)) for n in range(processes)]


class RankError(ScriptError):
    """A job failed. It holds the cause, and what the first rank at fault wrote to stderr."""

    def __init__(self, cause: Blame, stderr: str) -> None:
        parts = (cause.ending.detail, stderr, cause.ending.traceback)
        super().__init__("\n".join(part.rstrip() for part in parts if part))
        self.cause, self.stderr = cause, stderr


def results(task: Task, processes: int) -> list[bytes | None]:
    """Each rank's result, in order.

    The ranks share this process's stdout. Their stderr is held back, so that a failure shows only
    its cause; after a success, rank 0's is passed on.
    """
    with started(task, environments(processes), hold_stderr=True) as launcher:
        outcomes = launcher.gather()
        launcher.raise_if_interrupted()
        cause = blame(outcomes, None)
        stderr = launcher.ranks[min(cause.culprits, default=0)].held_stderr()
    if cause.ending.kind != "finished":
        raise RankError(cause, stderr)
    if problems := hand_in_problems(outcomes):
        raise UsageError("; ".join(problems))
    write(sys.stderr, stderr)
    return [outcome.result for outcome in outcomes]
