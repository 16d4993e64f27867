"""Checks a script: in this process, on local ranks, or as one rank of the user's launcher."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from gradlab._check.live import NoticePrinter
from gradlab._check.members import note_unwatched
from gradlab._check.report import held_back_lines, print_report, report, report_ranks
from gradlab._check.request import Request
from gradlab._check.watch import WatchOnImport, checking
from gradlab._launch import links
from gradlab._launch.backups import Backups
from gradlab._launch.children import ScriptChildren
from gradlab._launch.front import Outlet
from gradlab._launch.in_process import run_to_exit
from gradlab._launch.job import environments, started
from gradlab._launch.messages import AT_LIMIT, Ending, Message, Outcome
from gradlab._launch.task import Announce, Task
from gradlab._launch.writes import WriteWatcher
from gradlab._support import user_files
from gradlab._trace import storage
from gradlab._trace.record import Record

if TYPE_CHECKING:
    from gradlab._check.debugger import DebuggerStops


@dataclass
class CheckedScript(Task):
    """Runs the user's program under a watch, and follows its children. Its result is the trace."""

    request: Request
    backups: Backups
    _is_child = False  # of the script; not a field

    def _set_up(self, announce: Announce, settles: bool) -> None:
        self.writes = WriteWatcher(self.backups, self.request.outputs, settles)
        self._children = ScriptChildren(self, announce, lambda: self._watch.record.steps)
        self._stops: DebuggerStops | None = None
        self._error: BaseException | None = None  # kept only for the debugger
        self._reached_limit = False

    def prepare(self, announce: Announce, rank: int | None = None) -> None:
        self._set_up(announce, settles=rank is None)
        if self.request.pdb:
            # Imported now, before a `cmd.py` of the user's can shadow the one that pdb needs.
            from gradlab._check.debugger import DebuggerStops

            say = NoticePrinter().say
            self._stops = DebuggerStops(self.request, self.program.roots, say, self.stopping)
        self._watch = self._checking(
            self.request,
            announce,
            rank,
            stops=self._stops,
            at_limit=partial(self._at_limit, self._children.wait_at_limit),
            children_followed=lambda: self._children.followed,
        )

    def follow(
        self, announce: Announce, trains: Callable[[int], None], at_limit: Callable[[], None]
    ) -> None:
        self._is_child = True
        self._set_up(announce, settles=False)
        self._watch = self._checking(
            replace(self.request, save=None),
            announce,
            None,
            on_training=trains,
            at_limit=partial(self._at_limit, at_limit),
            children_followed=lambda: True,  # by the script's own process
        )
        self._start_watching()
        if failure := self._watch.record.failure:
            raise RuntimeError(failure)

    def _checking(
        self, request: Request, announce: Announce, rank: int | None, **options: Any
    ) -> WatchOnImport:
        warn, roots = NoticePrinter().say, self.program.roots
        return WatchOnImport(checking(request, announce, warn, rank, user_roots=roots, **options))

    def _start_watching(self) -> None:
        # A run that may be cut short would not write again what it replaced before the stop.
        if self.request.steps is not None or self.request.pdb:
            self.writes.start()
        self._watch.arm()

    def _at_limit(self, wait: Callable[[], None]) -> None:
        self._reached_limit = True
        self.stopping()
        wait()

    def stopping(self) -> None:
        self.writes.script_stopped()

    def run(self) -> None:
        user_files.keep_as_imported(self.program.roots)
        user_files.versions(str(self.program.file.absolute()), imported=True)
        self._children.follow(has_limit=self.request.steps is not None)
        self._start_watching()
        try:
            super().run()
        except BaseException as error:
            self._watch.record.note_error(error)
            self._error = error if self._stops else None
            raise

    def is_limit(self, error: BaseException | None) -> bool:
        quit = self._stops is not None and self._stops.was_quit(error)
        return self._children.stopping or quit or isinstance(error, self._watch.limit)

    def script_ended(self, ending: Ending) -> None:
        self._children.script_ended(ending)
        if self._stops and ending.kind != "signal":
            crash = self._error if isinstance(self._error, Exception) else None
            self._stops.script_ended(self.record(ending), crash)

    def true_ending(self, ending: Ending) -> Ending:
        """Correct an ending that only gradlab's way of stopping the script has brought about."""
        if self._children.killed_itself:
            return Ending.by_status(-signal.SIGKILL)
        if self._reached_limit and ending.kind == "finished":  # the script swallowed the stop
            return AT_LIMIT
        if self._stops and self._stops.was_quit(self._error):
            return replace(ending, detail="in the debugger")
        return ending

    def settle(self, ending: Ending) -> None:
        self._children.settle(ending)

    def finish(self) -> None:
        self._watch.stop()
        self._children.close()

    def meant_to_train(self) -> bool:
        return bool(self._watch.record.optimizers)

    def children(self) -> tuple[Outcome, ...]:
        return self._children.outcomes()

    def record(self, ending: Ending) -> Record:
        record = self._watch.record
        record.stopped_early = ending.kind != "finished" or self._reached_limit
        for reason in self._children.unfollowed():
            note_unwatched(record, f"training in a child process ({reason})")
        return record

    def result(self, ending: Ending) -> bytes:
        record = self.record(ending)
        if not self._is_child:
            return storage.dumps(record).encode()
        from gradlab._capture.recorder import between_events

        return between_events(record, storage.dumps).encode()  # a child is asked as it runs


def check_here(task: CheckedScript, outlet: Outlet) -> int:
    """Run the script in this process, and report. Returns the exit code."""
    show = partial(print_report, say=outlet.show)

    def conclude(ending: Ending) -> int:
        ending, files = task.true_ending(ending), task.writes.settle()
        error = getattr(sys, "last_value", None) if ending.kind == "failed" else None
        if not (children := task.children()):
            return report(task.request, task.record(ending), ending, files, show, error)
        if error:
            ending = replace(ending, traceback="".join(traceback.format_exception_only(error)))
        own = Outcome(0, ending, str(task.request.base), task.result(ending), children=children)
        return report_ranks(task.request, [own], 1, None, files, error, show)

    task.prepare(NoticePrinter().announce)
    return run_to_exit(task, lambda ending: outlet.hand_over(conclude(ending)))


def check_ranks(task: CheckedScript, size: int, rank: int | None, outlet: Outlet) -> int:
    """Start all ranks, or only `rank` under the user's launcher. Each returns the report's code."""
    printer, request = NoticePrinter(), task.request
    peers = [] if rank is None else links.meet(rank, size, printer.announce, printer.say)
    lead = peers.pop() if rank and peers else None  # the link to rank 0, which reports
    envs = environments(size) if rank is None else [dict(os.environ)]
    announce = lead.announce if lead else printer.announce
    with started(task, envs, announce, first=rank or 0) as launcher:
        # Rank 0 puts its files back first.
        with launcher.settling(replace(task.backups, oldest_wins=bool(rank))) as files:
            if lead:
                outcomes = [Outcome(0, links.LOST), launcher.relay(lead)]
            else:
                outcomes = launcher.gather(peers)
        if lead and lead.exit_code is not None:
            for line in held_back_lines(files, request.base):
                printer.say(f"gradlab: on rank {rank}, {line}")
            return outlet.hand_over(lead.exit_code)
        if lead:
            printer.say(f"gradlab: rank 0 sent no report, so rank {rank} reports alone")
        show, interruption = partial(print_report, say=outlet.show), launcher.interruption
        status = report_ranks(request, outcomes, size, interruption, files, None, show, rank or 0)
        own_status = outlet.hand_over(status)  # first: a peer's exit may get this process killed
        for peer in peers:
            peer.send(Message(exit_code=status))
        return own_status
