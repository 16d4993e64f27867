"""The script that a rank's process runs. Its arguments are the rank's folder and number."""

import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from gradlab._launch.follower import Follower
from gradlab._launch.in_process import exit_now, run_to_exit, terminate_main_thread
from gradlab._launch.messages import Ending
from gradlab._launch.supervisor import is_running

_STUCK_SECONDS = 1.0  # after which a rank that does not answer SIGTERM hands in its result anyway


class _RankFollower(Follower):
    """Runs the whole task. It is stopped by SIGTERM, and does not outlive its supervisor."""

    _stopped: Ending | None = None  # set once it has been asked to stop
    _script_has_ended = False

    def run(self) -> int:
        self._task.prepare(self._announce, self._rank)
        threading.Thread(target=self._serve_supervisor, name="gradlab", daemon=True).start()
        return run_to_exit(self._task, self._finish, on_failure=self._script_ended)

    def _script_ended(self, ending: Ending, last: bool = False) -> None:
        # What a script does on being told to stop, such as exit with 1, is no failure of its own.
        if self._stopped and ending.kind != "limit" and not ending.traceback:
            ending = self._stopped
        with self._lock:
            self._hand_in(ending, last)
            self._script_has_ended = True

    def _finish(self, ending: Ending) -> int:
        self._script_ended(ending, last=True)
        if ending.kind != "finished" or self._task.skips_shutdown:
            # A process group left in mid-step may abort or hang as it is destroyed.
            exit_now(ending.status)
        return 0

    def _stop(self) -> None:
        if self._stopped:
            return
        self._stopped = self._ending_if_stopped()
        if not self._script_has_ended:
            terminate_main_thread()
            time.sleep(_STUCK_SECONDS)
        with self._lock:
            if not self._script_has_ended:
                self._hand_in(self._stopped)

    def _serve_supervisor(self) -> None:
        self._obey_requests(self._supervisor_is_alive, self._stop)
        # gradlab was killed, so nobody else will remove the folder, or end this rank's workers.
        shutil.rmtree(self._folder.parent, ignore_errors=True)
        if sys.platform == "win32":  # it has no process groups to kill
            for worker in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    worker.kill()
            os._exit(1)
        os.killpg(os.getpid(), signal.SIGKILL)

    def _supervisor_is_alive(self) -> bool:
        if sys.platform == "win32":  # there an orphan keeps its parent's id
            return is_running(self._supervisor)
        return os.getppid() == self._supervisor_pid


if __name__ == "__main__":
    if not sys.flags.safe_path:
        sys.path[0] = os.devnull  # this file's folder
    sys.exit(_RankFollower(Path(sys.argv[1]), int(sys.argv[2])).run())
