"""Starts one rank's process, stops it on request, and learns its outcome however it dies."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import msgspec

from gradlab._cli.ending import Ending, Notice, Outcome
from gradlab._cli.launch import signal_group
from gradlab._cli.processes.rank import NOTICES, OUTCOME, STOP
from gradlab._cli.processes.settings import Settings

STOP_SECONDS = 8.0  # from the request to stop, until the rank is killed

# Not `-m`, under which files in the working folder would shadow the modules that gradlab needs.
_START = """import os, sys
if not sys.flags.safe_path: sys.path[0] = os.devnull
from gradlab._cli.processes.rank import main
sys.exit(main())"""


class Keeper:
    def __init__(
        self,
        program: Sequence[str],
        settings: Settings,
        env: Mapping[str, str],
        stdin: bool,
    ) -> None:
        self.rank = int(env["RANK"])
        self._temporary = tempfile.TemporaryDirectory(prefix="gradlab-", ignore_cleanup_errors=True)
        self._folder = Path(self._temporary.name)
        self._kill_at: float | None = None
        self._killed = False
        self._batches = 0
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        if getattr(sys.stdout, "write_through", False):
            flags.append("-u")  # as torchrun passes
        arguments = [str(os.getpid()), str(self._folder), json.dumps(asdict(settings)), *program]
        self._process = subprocess.Popen(
            [sys.executable, *flags, "-c", _START, *arguments],
            env=env,
            stdin=None if stdin else subprocess.DEVNULL,
            start_new_session=True,  # a group of its own, so its workers can be stopped too
        )

    def poll(self) -> Outcome | None:
        """The outcome, once the process is gone. One that was handed in outranks its status."""
        status = self._process.poll()
        if status is None:
            if self._kill_at is not None and time.monotonic() > self._kill_at:
                self._killed = True
                signal_group(self._process, force=True)
            return None
        with suppress(FileNotFoundError):
            return msgspec.json.decode((self._folder / OUTCOME).read_bytes(), type=Outcome)
        return Outcome(self.rank, self._unreported(status))

    def notices(self) -> list[Notice]:
        """The next batch that the rank has posted, if there is one."""
        try:
            batch = (self._folder / NOTICES.format(self._batches)).read_bytes()
        except FileNotFoundError:
            return []
        self._batches += 1
        return msgspec.json.decode(batch, type=list[Notice])

    def stop(self) -> None:
        if self._kill_at is None:
            self._kill_at = time.monotonic() + STOP_SECONDS
            (self._folder / STOP).touch()

    def forward(self, number: int) -> None:
        self._process.send_signal(number)

    def close(self) -> None:
        signal_group(self._process, force=True)
        with suppress(subprocess.TimeoutExpired):  # stuck in a driver, beyond even SIGKILL
            self._process.wait(STOP_SECONDS)
        self._temporary.cleanup()

    def _unreported(self, status: int) -> Ending:
        if self._killed or (self._kill_at is not None and status == -signal.SIGTERM):
            return Ending("stopped")
        if status >= 0:
            detail = f"the script exited with status {status}"
            return Ending("failed", detail) if status else Ending()
        name = next((s.name for s in signal.Signals if s == -status), f"signal {-status}")
        return Ending("failed", f"the script was killed by {name}")
