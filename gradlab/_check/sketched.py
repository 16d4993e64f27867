"""Runs a script in processes of its own, and brings back its records with their sketches."""

import os
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gradlab._check.held_back import backed_up
from gradlab._check.members import members
from gradlab._check.request import Request
from gradlab._check.script import CheckedScript
from gradlab._check.watch_on_import import WatchOnImport
from gradlab._launch.job import environments, started
from gradlab._launch.task import Announce
from gradlab._support.errors import ScriptError, UsageError
from gradlab._support.stderr import say
from gradlab._trace.record import Record


@dataclass
class SketchedScript(CheckedScript):
    """A checked script that also takes sketches, and perhaps perturbs its weights at one step."""

    processes: int = 1
    probe: tuple[int, float] | None = None

    def prepare(self, announce: Announce, rank: int | None = None) -> None:
        if self.processes == 1:
            del os.environ["RANK"]  # the script would take it for a launcher's
        super().prepare(announce, rank)

    def _checking(
        self, request: Request, announce: Announce, rank: int | None, **options: Any
    ) -> WatchOnImport:
        return super()._checking(request, announce, rank, observers=self._observers(), **options)

    def _observers(self) -> Iterator[type]:
        """A generator, so that torch is imported only once the script has done so."""
        from gradlab._experiments.sketching.observer import sketcher

        yield sketcher(self.probe)


def records_of(task: SketchedScript, label: str) -> list[Record]:
    """One for each process that trained. `label` is what an error calls the run."""
    alone = [{**os.environ, "RANK": "0"}]
    with (
        started(task, alone if task.processes == 1 else environments(task.processes)) as job,
        backed_up(task.backups, job) as files,
    ):
        outcomes = job.gather(lambda notices: None)
    if files.problems:
        raise UsageError("; ".join(files.problems))
    if not task.backups.unasked:
        for line in files.lines(task.request.base):
            say(f"gradlab: in {label}, {line}")
    if job.interruption:
        status = job.interruption.status
        raise KeyboardInterrupt if status == 128 + signal.SIGINT else SystemExit(status)
    ran = members(outcomes, task.processes, None)
    if (ending := ran.cause.ending).kind not in ("finished", "limit"):
        raise ScriptError(f"{label} failed: {ending.detail}\n{ending.traceback}".rstrip())
    if ran.problems:
        raise UsageError("; ".join(ran.problems))
    return [record for _, record, _ in ran.traces] or [Record()]
