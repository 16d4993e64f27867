"""Runs a task on local ranks for a caller that needs every result, or else one error."""

import sys

from gradlab._launch.blame import Blame, blame, hand_in_problems
from gradlab._launch.job import environments, started
from gradlab._launch.task import Task
from gradlab._support.commands import ScriptError, UsageError
from gradlab._support.stderr import write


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
