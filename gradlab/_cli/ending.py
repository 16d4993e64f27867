"""How a checked script ended, and what each rank of a job hands in."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Ending:
    # "stopped" is a rank that gradlab ended, because another had ended or a signal had come.
    kind: Literal["finished", "limit", "failed", "signal", "stopped"] = "finished"
    detail: str = ""  # in words, for the summary
    signal: int = 0
    traceback: str = ""  # a rank's is held back, until it is known whose error came first
    where: str = ""  # the user's file and line, for a rank that failed or was stopped


@dataclass(frozen=True)
class Notice:
    """A finding that is told while the script still runs."""

    key: str  # the same on every rank that has it
    text: str  # with ANSI colours


@dataclass(frozen=True)
class Outcome:
    rank: int
    ending: Ending
    base: str = ""  # its working folder at the start
    trace: str | None = None  # None if the rank died before it could hand one in
