"""Checks a script: in this process, on local ranks, or as one rank of the user's launcher."""

import os
from dataclasses import dataclass, replace

from gradlab import _user_files
from gradlab._check.live import NoticePrinter
from gradlab._check.report import report, report_ranks
from gradlab._check.request import Request
from gradlab._check.watch import checking
from gradlab._check.watch_on_import import WatchOnImport
from gradlab._launch import links
from gradlab._launch.job import environments, started
from gradlab._launch.messages import Ending, Message, Outcome
from gradlab._launch.supervise import supervised
from gradlab._launch.task import Announce, Task
from gradlab._trace import storage
from gradlab._trace.record import Record


@dataclass
class CheckedScript(Task):
    """Runs the user's program under a watch, which it owns. Its result is the trace."""

    request: Request

    def prepare(self, announce: Announce, rank: int | None = None) -> None:
        warn, roots = NoticePrinter().say, self.program.roots
        self._watch = WatchOnImport(checking(self.request, announce, warn, rank, user_roots=roots))

    def run(self) -> None:
        _user_files.keep_as_imported(self.program.roots)
        _user_files.versions(str(self.program.file.absolute()), imported=True)
        self._watch.arm()
        try:
            super().run()
        except Exception as error:
            self._watch.record.note_error(error)
            raise

    def is_limit(self, error: BaseException | None) -> bool:
        return isinstance(error, self._watch.limit)

    def finish(self) -> None:
        self._watch.stop()

    def record(self, ending: Ending) -> Record:
        self._watch.record.stopped_early = ending.kind != "finished"
        return self._watch.record

    def result(self, ending: Ending) -> bytes:
        return storage.dumps(self.record(ending)).encode()


def check_here(task: CheckedScript) -> int:
    task.prepare(NoticePrinter().announce)
    return supervised(task, lambda ending: report(task.request, task.record(ending), ending))


def check_ranks(task: CheckedScript, size: int, rank: int | None) -> int:
    """Start all ranks, or only `rank` under the user's launcher. Each returns the report's code."""
    printer = NoticePrinter()
    peers = [] if rank is None else links.meet(rank, size, printer.say)
    # The files are rank 0's to write, and the disk may be shared.
    request = replace(task.request, json=None, save=None, html=None) if rank else task.request
    with started(task, environments(size) if rank is None else [os.environ]) as job:
        if rank and peers:
            outcome, status = job.relay(peers.pop())
            if status is not None:
                return status
            printer.say(f"gradlab: rank 0 sent no report, so rank {rank} reports alone")
            outcomes = [Outcome(0, links.LOST), outcome]
        else:
            outcomes = job.gather(printer.announce, peers)
        status = report_ranks(request, outcomes, size, job.interruption)
        for peer in peers:
            peer.send(Message(status=status))
        return status
