"""Puts back the files that a stopped run had replaced, and tells the report which they were."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gradlab._launch.backups import Backups, Janitor
from gradlab._launch.job import Job
from gradlab._support.wording import printable
from gradlab._views.summary import held_back_text


@dataclass
class HeldBack:
    """The files that are as they were before the run, and the reason if one is not."""

    files: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def lines(self, base: Path) -> list[str]:
        """For a run that has no summary of its own."""
        held = [f"held back {held_back_text(self.files, base)}"] if self.files else []
        return [printable(line) for line in (*held, *self.problems)]


def held_back(settle: Callable[[], list[str]]) -> HeldBack:
    try:
        return HeldBack(settle())
    except OSError as error:
        return HeldBack(problems=[str(error)])


@contextmanager
def backed_up(backups: Backups, job: Job) -> Iterator[HeldBack]:
    """However the block ends, end the job's ranks, settle the backups and fill in the result."""
    result = HeldBack()
    janitor = Janitor(backups, [process.child.pid for process in job.processes])
    try:
        yield result
    finally:
        try:
            for process in job.processes:
                process.close()
            settled = held_back(backups.settle)
            result.files, result.problems = settled.files, settled.problems
        finally:
            janitor.dismiss()
