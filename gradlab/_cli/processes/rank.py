"""The process that runs the script as one rank, and leaves its outcome in its keeper's folder."""

import _thread
import json
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import msgspec

from gradlab._cli.autosave import Autosave
from gradlab._cli.ending import Ending, Notice, Outcome
from gradlab._cli.live import Herald, Lookout
from gradlab._cli.processes import program as programs
from gradlab._cli.processes.late_watch import LateWatch
from gradlab._cli.processes.settings import Settings
from gradlab._cli.processes.supervise import exit_now, supervised
from gradlab._cli.tracebacks import user_place
from gradlab._files import write_atomically
from gradlab._trace import storage
from gradlab._trace.record import Record

OUTCOME, STOP, NOTICES = "outcome", "stop", "notices-{}"  # the files in the folder
_STUCK_SECONDS = 1.0


def main() -> int:
    keeper, folder, options, *arguments = sys.argv[1:]
    program = programs.find(arguments)
    settings, number = Settings(**json.loads(options)), int(os.environ["RANK"])
    posted = 0

    def post(notices: list[Notice]) -> None:
        nonlocal posted
        write_atomically(Path(folder, NOTICES.format(posted)), msgspec.json.encode(notices))
        posted += 1

    saving = [Autosave(Path(settings.save), Herald().say)] if settings.save and not number else []
    watch = LateWatch(settings, program.roots, [*saving, Lookout(settings.rules, post, number)])
    rank = _Rank(int(keeper), Path(folder), program, watch)
    threading.Thread(target=rank.stand_by, name="gradlab", daemon=True).start()
    return supervised(program, watch, rank.finish, on_failure=rank.hand_in)


class _Rank:
    def __init__(
        self, keeper: int, folder: Path, program: programs.Program, watch: LateWatch
    ) -> None:
        self._keeper, self._folder, self._program, self._watch = keeper, folder, program, watch
        self._number, self._base = int(os.environ["RANK"]), os.getcwd()
        self._stopped: Ending | None = None
        self._handed_in = False
        self._lock = threading.RLock()

    def finish(self, record: Record, ending: Ending) -> int:
        self.hand_in(record, ending)
        if ending.kind != "finished":
            exit_now(0)  # a process group left in mid-step may abort or hang as it is destroyed
        return 0

    def hand_in(self, record: Record, ending: Ending) -> None:
        # What a script does on being told to stop, such as exit with 1, is no failure of its own.
        if self._stopped and ending.kind != "limit" and not ending.traceback:
            ending = self._stopped
        with self._lock:
            outcome = Outcome(self._number, ending, self._base, storage.dumps(record))
            draft = self._folder / "draft"
            draft.write_bytes(msgspec.json.encode(outcome))
            draft.replace(self._folder / OUTCOME)
            self._handed_in = True

    def stand_by(self) -> None:
        """In a thread, which still runs when the script is stuck in a native collective."""
        while os.getppid() == self._keeper or sys.platform == "win32":
            if not self._stopped and os.path.exists(self._folder / STOP):
                self._stop()
            time.sleep(0.1)
        shutil.rmtree(self._folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)  # the keeper was killed: nobody else will do it

    def _stop(self) -> None:
        main = threading.main_thread().ident or 0
        place = user_place(traceback.walk_stack(sys._current_frames()[main]), self._program)
        self._stopped = Ending("stopped", where=place)
        if self._handed_in:
            return  # it has ended by itself, and is on its way out
        if sys.platform == "win32":
            _thread.interrupt_main(signal.SIGTERM)
        elif callable(signal.getsignal(signal.SIGTERM)):  # else it would die without its trace
            signal.pthread_kill(main, signal.SIGTERM)
        time.sleep(_STUCK_SECONDS)
        with self._lock:
            if not self._handed_in:
                record = msgspec.structs.replace(self._watch.record, stopped_early=True)
                self.hand_in(record, self._stopped)
