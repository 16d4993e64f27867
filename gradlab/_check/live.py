"""What a check does while the script still runs: it tells of findings, and saves the trace."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from rich.text import Text

from gradlab._check.request import Request
from gradlab._diagnosis.selection import judge
from gradlab._launch.messages import Notice
from gradlab._launch.task import Announce
from gradlab._launch.writes import note_outputs
from gradlab._rules.finding import Finding
from gradlab._support.outputs import TRACE, rank_file
from gradlab._support.stderr import write
from gradlab._support.wording import counted
from gradlab._trace import storage
from gradlab._trace.record import Record
from gradlab._views.finding import finding_text
from gradlab._views.terminal import hanging, rendered, takes_colour

_HOLD_SECONDS = 5.0  # a run that ends within them has only its report, and is judged only once
_SHARE = 0.004  # of the run's time that judging may take, and again that saving may
_ALLOWANCE_SECONDS = 0.5  # for judging, beyond its share
_SAVE_SECONDS = 2.0  # at least, between two saves


class LiveChecker:
    """Judges the record a little after each stretch of traced steps, and passes on what is new."""

    def __init__(self, request: Request, announce: Announce, rank: int | None) -> None:
        self._request = request
        self._announce = announce
        self._where = "" if rank is None else f" on rank {rank}"
        self._began, self._spent = time.monotonic(), 0.0
        self._due: float | None = None
        self._told: set[str] = set()

    def __call__(self, record: Record, settled: bool) -> None:
        if self._due is None:
            if settled:
                self._due = time.monotonic() + _HOLD_SECONDS
            return
        now = time.monotonic()
        if now < self._due or self._spent > _ALLOWANCE_SECONDS + _SHARE * (now - self._began):
            return
        self._due = None
        with suppress(Exception):  # must not end the watching; the report meets the same fault
            faults = [(_key(record, f), f) for f in judge(record, self._request.rules).faults]
            if new := [self._notice(record, *pair) for pair in faults if pair[0] not in self._told]:
                self._announce(new)
                self._told.update(notice.key for notice in new)
        self._spent += time.monotonic() - now

    def _notice(self, record: Record, key: str, finding: Finding) -> Notice:
        heading = (
            f"found so far{self._where}, after {counted(record.steps, 'step')};"
            " later steps may overturn it"
        )
        lines = [
            hanging("gradlab: ", heading, "bold", 2),
            finding_text(record, finding, self._request.base),
        ]
        return Notice(key, rendered(Text("\n").join(lines), colour=True))


class Autosave:
    """Rewrites the `--save` file now and then, so that a killed run leaves a trace."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self._asked_for = path
        self._warn = warn
        self._due = 0.0
        self._has_settled = self._has_warned = False

    def __call__(self, record: Record, settled: bool) -> None:
        # The first traced steps hold most of the evidence, so they do not wait for their turn.
        first_stretch = settled and not self._has_settled
        self._has_settled |= settled
        if (began := time.monotonic()) < self._due and not first_stretch:
            return
        note_outputs(path := rank_file(self._asked_for, record.rank))
        try:
            # A pipe cannot be rewritten: it gets the final trace only.
            if os.path.isfile(path) or not os.path.exists(path):
                if not TRACE.may_replace(path):
                    raise FileExistsError(f"it is not {TRACE.name}")
                path.parent.mkdir(parents=True, exist_ok=True)
                storage.save(msgspec.structs.replace(record, stopped_early=True), path)
        except Exception as error:  # whatever it is, it must not end the watching
            if not self._has_warned:
                self._has_warned = True
                reason = getattr(error, "strerror", None) or error
                self._warn(
                    f"gradlab: warning: cannot update {path}: {reason}. The file stays as it"
                    " was, the run goes on, and gradlab will try again."
                )
        now = time.monotonic()
        self._due = now + max(_SAVE_SECONDS, (now - began) / _SHARE)


class NoticePrinter:
    """Prints each notice once, however many ranks send it. It never raises."""

    def __init__(self) -> None:
        self._stream = sys.stderr  # the script may send its own to a log
        self._told: set[str] = set()
        self._lock = threading.RLock()

    def announce(self, notices: Iterable[Notice]) -> None:
        with self._lock:
            new = [notice for notice in notices if notice.key not in self._told]
            self._told.update(notice.key for notice in new)
        for notice in new:
            self.say(f"\n{rendered(Text.from_ansi(notice.text), takes_colour(self._stream))}\n")

    def say(self, text: str) -> None:
        # Not through rich, which answers a broken pipe by closing stdout and exiting.
        write(self._stream, f"{text}\n")


def _key(record: Record, finding: Finding) -> str:
    """Identifies a finding across ranks and over time, so it has no numbers and no folder."""
    site = None if finding.site is None else record.sites[finding.site]
    place = site and f"{Path(site.file).name}:{site.line}:{site.column}"
    return ascii((finding.rule, finding.severity, place))
