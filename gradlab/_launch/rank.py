"""The script that a rank's process runs: it does the task in its folder, and reports there."""

import os
import shutil
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from gradlab._launch.mailbox import STOP, TASK, no_room, post
from gradlab._launch.messages import Ending, Message, Outcome
from gradlab._launch.parent import Parent, die_with_workers
from gradlab._launch.supervise import exit_now, supervised, terminate_main_thread
from gradlab._launch.task import read_task
from gradlab._launch.tracebacks import user_place

# Room that the parent sets aside, in which a rank can tell how it ended although the disk is full.
RESERVE, RESERVE_BYTES = "reserve", 4096
_STUCK_SECONDS = 1.0


class _Rank:
    """This process, as a rank. It owns the task, and writes the folder's messages."""

    def __init__(self, parent: int, folder: Path) -> None:
        self._parent, self._folder, self._task = Parent(parent), folder, read_task(folder / TASK)
        self._number, self._base = int(os.environ["RANK"]), os.getcwd()
        self._stopped: Ending | None = None
        self._handed_in = False
        self._lock = threading.RLock()

    def run(self) -> int:
        self._task.prepare(lambda new: self._post(Message(notices=tuple(new))), self._number)
        threading.Thread(target=self._stand_by, name="gradlab", daemon=True).start()
        return supervised(self._task, self._finish, on_failure=self._hand_in)

    def _post(self, message: Message) -> None:
        post(self._folder, message)

    def _finish(self, ending: Ending) -> int:
        self._hand_in(ending)
        if ending.kind != "finished" or self._task.skips_shutdown:
            # A process group left in mid-step may abort or hang as it is destroyed.
            exit_now(ending.status)
        return 0

    def _hand_in(self, ending: Ending) -> None:
        # What a script does on being told to stop, such as exit with 1, is no failure of its own.
        if self._stopped and ending.kind != "limit" and not ending.traceback:
            ending = self._stopped
        with self._lock:
            result, children = self._task.result(ending), self._task.children()
            try:
                self._post(Message(Outcome(self._number, ending, self._base, result, "", children)))
            except OSError as error:
                self._use_reserve(ending, no_room(self._folder.parent, error))
            self._handed_in = True

    def _use_reserve(self, ending: Ending, problem: str) -> None:
        ending = replace(ending, traceback=ending.traceback[-RESERVE_BYTES // 2 :])
        outcome = msgspec.json.encode(Outcome(self._number, ending, problem=problem))
        with suppress(OSError), open(self._folder / RESERVE, "r+b") as reserve:
            reserve.write(outcome.ljust(RESERVE_BYTES))

    def _stand_by(self) -> None:
        """Obeys a request to stop. In a thread, which runs when the script is stuck natively."""
        while self._parent.is_alive():
            if not self._stopped and os.path.exists(self._folder / STOP):
                self._stop()
            time.sleep(0.1)
        shutil.rmtree(self._folder, ignore_errors=True)
        die_with_workers()

    def _stop(self) -> None:
        main = threading.main_thread().ident or 0
        place = user_place(traceback.walk_stack(sys._current_frames()[main]), self._task.program)
        self._stopped = Ending("stopped", where=place)
        if self._handed_in:
            return  # it has ended by itself, and is on its way out
        terminate_main_thread()
        time.sleep(_STUCK_SECONDS)
        with self._lock:
            if not self._handed_in:
                self._hand_in(self._stopped)


if __name__ == "__main__":
    if not sys.flags.safe_path:
        sys.path[0] = os.devnull  # this file's folder
    sys.exit(_Rank(int(sys.argv[1]), Path(sys.argv[2])).run())
