"""Checks a script: in this process, on local ranks, or as one rank of the user's launcher."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gradlab._check.held_back import backed_up, held_back
from gradlab._check.live import NoticePrinter
from gradlab._check.report import report, report_ranks
from gradlab._check.request import Request
from gradlab._check.stops import Stops
from gradlab._check.watch import checking
from gradlab._check.watch_on_import import WatchOnImport
from gradlab._launch import links
from gradlab._launch.backups import Backups
from gradlab._launch.children import Children
from gradlab._launch.job import environments, started
from gradlab._launch.messages import AT_LIMIT, Ending, Message, Outcome
from gradlab._launch.supervise import supervised
from gradlab._launch.task import Announce, Task
from gradlab._launch.writes import WriteWatcher
from gradlab._support import user_files
from gradlab._trace import storage
from gradlab._trace.record import CHILD_PROCESSES, Record


@dataclass
class CheckedScript(Task):
    """Runs the user's program under a watch, and follows its children. Its result is the trace."""

    request: Request
    backups: Backups
    _reached_limit = False  # not a field

    def prepare(self, announce: Announce, rank: int | None = None) -> None:
        self._writes = WriteWatcher(self.backups, self.request.outputs, settles=rank is None)
        self._stops: Stops | None = None
        self._error: BaseException | None = None
        children = Children(self, announce, lambda: self._watch.record.steps)
        self._children: Children | None = children
        if self.request.pdb:
            self._stops = Stops(
                self.request, self.program.roots, NoticePrinter().say, self.stopping
            )
        self._watch = self._checking(
            self.request,
            announce,
            rank,
            stops=self._stops,
            at_limit=partial(self._at_limit, children.wait_at_limit),
            children_followed=lambda: children.followed,
        )

    def follow(
        self, announce: Announce, trains: Callable[[int], None], at_limit: Callable[[], None]
    ) -> None:
        self._children = None  # the first process follows them all
        self._stops = None
        self._writes = WriteWatcher(self.backups, self.request.outputs)
        self._watch_writes()
        self._watch = self._checking(
            replace(self.request, save=None),
            announce,
            None,
            on_training=trains,
            at_limit=partial(self._at_limit, at_limit),
            children_followed=lambda: True,
        )
        self._watch.arm()
        if failure := self._watch.record.failure:
            raise RuntimeError(failure)

    def _checking(
        self, request: Request, announce: Announce, rank: int | None, **options: Any
    ) -> WatchOnImport:
        warn, roots = NoticePrinter().say, self.program.roots
        return WatchOnImport(checking(request, announce, warn, rank, user_roots=roots, **options))

    def _watch_writes(self) -> None:
        """From the start if the run may be cut short: it would not write again what it replaced."""
        if self.request.steps is not None or self.request.pdb:
            self._writes.start()

    def _at_limit(self, wait: Callable[[], None]) -> None:
        self._reached_limit = True
        self.stopping()
        wait()

    def stopping(self) -> None:
        self._writes.script_stopped()

    def settle_files(self) -> list[str]:
        return self._writes.settle()

    def run(self) -> None:
        user_files.keep_as_imported(self.program.roots)
        user_files.versions(str(self.program.file.absolute()), imported=True)
        if self._children:
            self._children.follow(has_limit=self.request.steps is not None)
        self._watch_writes()
        self._watch.arm()
        try:
            super().run()
        except BaseException as error:
            self._watch.record.note_error(error)
            self._error = error if self._stops else None
            raise

    def is_limit(self, error: BaseException | None) -> bool:
        stopping = self._children is not None and self._children.stopping
        quit = self._stops is not None and self._stops.was_quit(error)
        return stopping or quit or isinstance(error, self._watch.limit)

    def script_ended(self, ending: Ending) -> None:
        if self._children:
            self._children.script_ended(ending)
        if self._stops and ending.kind != "signal":
            crash = self._error if isinstance(self._error, Exception) else None
            self._stops.script_ended(self.record(ending), crash)

    def in_words(self, ending: Ending) -> Ending:
        """Quitting the debugger ends a run as its step limit would. A put-off kill is a kill."""
        if self._children and self._children.killed_itself:
            return Ending.by_status(-signal.SIGKILL)
        quit = self._stops is not None and self._stops.was_quit(self._error)
        if self._reached_limit and ending.kind == "finished":  # the script swallowed the stop
            return AT_LIMIT
        return replace(ending, detail="in the debugger") if quit else ending

    def settle(self, ending: Ending) -> None:
        if self._children:
            self._children.settle(ending)

    def finish(self) -> None:
        self._watch.stop()
        if self._children:
            self._children.close()

    def meant_to_train(self) -> bool:
        return bool(self._watch.record.optimizers)

    def children(self) -> tuple[Outcome, ...]:
        return self._children.outcomes() if self._children else ()

    def record(self, ending: Ending) -> Record:
        record = self._watch.record
        record.stopped_early = ending.kind != "finished" or self._reached_limit
        for reason in self._children.unfollowed() if self._children else ():
            if (what := f"training in a child process ({reason})") not in record.unseen:
                record.unseen[what] = None
                record.missed.setdefault(CHILD_PROCESSES, []).append(what)
        return record

    def result(self, ending: Ending) -> bytes:
        record = self.record(ending)
        if self._children:
            return storage.dumps(record).encode()
        from gradlab._capture.recorder import between_events

        return between_events(record, storage.dumps).encode()  # a child is asked as it runs


def check_here(task: CheckedScript) -> int:
    def conclude(ending: Ending) -> int:
        ending, files = task.in_words(ending), held_back(task.settle_files)
        error = getattr(sys, "last_value", None) if ending.kind == "failed" else None
        if not (children := task.children()):
            return report(task.request, task.record(ending), ending, files, error=error)
        if error:
            ending = replace(ending, traceback="".join(traceback.format_exception_only(error)))
        own = Outcome(0, ending, str(task.request.base), task.result(ending), children=children)
        return report_ranks(task.request, [own], 1, None, files, error)

    task.prepare(NoticePrinter().announce)
    return supervised(task, conclude)


def check_ranks(task: CheckedScript, size: int, rank: int | None) -> int:
    """Start all ranks, or only `rank` under the user's launcher. Each returns the report's code."""
    printer = NoticePrinter()
    peers = [] if rank is None else links.meet(rank, size, printer.say)
    # The files are rank 0's to write, and the disk may be shared.
    unwritten = replace(task.request, json=None, save=None, html=None, sarif=None)
    request = unwritten if rank else task.request
    with started(task, environments(size) if rank is None else [os.environ]) as job:
        status = None
        # Rank 0 puts its files back first.
        with backed_up(replace(task.backups, oldest_wins=bool(rank)), job) as files:
            if rank and peers:
                outcome, status = job.relay(peers.pop())
                outcomes = [Outcome(0, links.LOST), outcome]
            else:
                outcomes = job.gather(printer.announce, peers)
        if status is not None:
            for line in files.lines(request.base):
                printer.say(f"gradlab: on rank {rank}, {line}")
            return status
        if outcomes[0].rank != (rank or 0):
            printer.say(f"gradlab: rank 0 sent no report, so rank {rank} reports alone")
        status = report_ranks(request, outcomes, size, job.interruption, files)
        for peer in peers:
            peer.send(Message(status=status))
        return status
