"""How a process ended, and the one message by which ranks report, in a folder or over a link."""

import signal
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Ending:
    """How a script, a cell or a whole job ended."""

    # "stopped" is a rank that gradlab ended, because another had ended or a signal had come.
    kind: Literal["finished", "limit", "failed", "signal", "stopped"] = "finished"
    detail: str = ""  # in words, for the summary
    status: int = 0  # the exit code that a shell would show for `python SCRIPT`
    traceback: str = ""  # a rank's is held back, until it is known whose error came first
    where: str = ""  # the user's file and line, for a rank that failed or was stopped

    @property
    def cuts_short(self) -> bool:
        """Whether the script had no chance to tell its threads and children to end."""
        return self.kind in ("limit", "signal")

    @classmethod
    def by_signal(cls, number: int) -> "Ending":
        name = "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name
        return cls("signal", f"by {name}", 128 + number)

    @classmethod
    def by_exit(cls, status: int) -> "Ending":
        return cls("failed", f"the script exited with status {status}", status) if status else cls()

    @classmethod
    def by_status(cls, status: int) -> "Ending":
        """From a process's exit code, which is negative if a signal killed it."""
        if status >= 0:
            return cls.by_exit(status)
        name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
        return cls("failed", f"the script was killed by {name}", 128 - status)

    @classmethod
    def by_error(cls, error: BaseException) -> "Ending":
        return cls("failed", f"the script raised {type(error).__name__}", 1)


AT_LIMIT = Ending("limit", "at the --steps limit")
VANISHED = Ending("failed", "the script was killed, or could not write its trace", 1)


@dataclass(frozen=True)
class Notice:
    """Something to tell the user while the script still runs."""

    key: str  # the same on every rank that has it
    text: str  # with ANSI colours


@dataclass(frozen=True)
class Outcome:
    """What became of one rank, or of one child of the script."""

    rank: int
    ending: Ending
    base: str = ""  # its working folder at the start
    result: bytes | None = None  # its task's; None if the rank died before it could hand one in
    problem: str = ""  # why it could not, if it lived
    children: tuple["Outcome", ...] = ()  # of the processes that its script started and trained in
    in_group: bool = False  # it was seen to be in a process group as it ended


@dataclass(frozen=True)
class Message:
    """What a supervised process writes to its folder, and what a link relays."""

    outcome: Outcome | None = None
    notices: tuple[Notice, ...] = ()
    # The rest passes only between the gradlab processes of a user's launcher.
    interrupted: int = 0  # to rank 0: the signal that the sender's launcher sent
    stop: bool = False  # from rank 0
    exit_code: int | None = None  # from rank 0, once the report is out
