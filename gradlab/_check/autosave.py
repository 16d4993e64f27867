"""Rewrites the `--save` file as the run goes, so that a killed run leaves a trace."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from gradlab._support.file_kinds import TRACE
from gradlab._trace import storage
from gradlab._trace.record import Record

_LEAST_SECONDS = 2.0
_SHARE = 0.004  # of the run's time


class Autosave:
    """Saves the record to one file, as often as a small share of the run's time allows."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self._path = path
        self._warn = warn
        self._due = 0.0
        self._has_settled = self._has_warned = False

    def __call__(self, record: Record, settled: bool) -> None:
        # The first traced steps hold most of the evidence, so they do not wait for their turn.
        first_stretch = settled and not self._has_settled
        self._has_settled |= settled
        if (began := time.monotonic()) < self._due and not first_stretch:
            return
        try:
            # A pipe cannot be rewritten: it gets the final trace only.
            if os.path.isfile(self._path) or not os.path.exists(self._path):
                if not TRACE.may_replace(self._path):
                    raise FileExistsError(f"it is not {TRACE.name}")
                self._path.parent.mkdir(parents=True, exist_ok=True)
                storage.save(msgspec.structs.replace(record, stopped_early=True), self._path)
        except Exception as error:  # whatever it is, it must not end the watching
            if not self._has_warned:
                self._has_warned = True
                reason = getattr(error, "strerror", None) or error
                self._warn(
                    f"gradlab: warning: cannot update {self._path}: {reason}. The file stays as it"
                    " was, the run goes on, and gradlab will try again."
                )
        now = time.monotonic()
        self._due = now + max(_LEAST_SECONDS, (now - began) / _SHARE)
