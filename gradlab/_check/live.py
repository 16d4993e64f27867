"""Tells of errors and warnings while the script still runs."""

import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rich.text import Text

from gradlab._check.request import Request
from gradlab._diagnosis.selection import judge
from gradlab._launch.messages import Notice
from gradlab._launch.task import Announce
from gradlab._rules.finding import Finding
from gradlab._support.stderr import write
from gradlab._support.wording import counted
from gradlab._trace.record import Record
from gradlab._views.finding import finding_text
from gradlab._views.prose import hanging
from gradlab._views.terminal import rendered, takes_colour

_HOLD_SECONDS = 5.0  # a run that ends within them has only its report, and is judged only once
_SHARE = 0.004  # of the run's time, beyond the allowance
_ALLOWANCE_SECONDS = 0.5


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
            self._due = time.monotonic() + _HOLD_SECONDS if settled else None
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


class NoticePrinter:
    """Prints each notice once, however many ranks send it. It never raises."""

    def __init__(self) -> None:
        self._stream = sys.stderr  # the script may send its own to a log
        self._told: set[str] = set()

    def announce(self, notices: Iterable[Notice]) -> None:
        new = [notice for notice in notices if notice.key not in self._told]
        self._told.update(notice.key for notice in new)
        for notice in new:
            self.say(f"\n{rendered(Text.from_ansi(notice.text), takes_colour(self._stream))}\n")

    def say(self, text: str) -> None:
        # Not through rich, which answers a broken pipe by closing stdout and exiting.
        write(self._stream, f"{text}\n")


def _key(record: Record, finding: Finding) -> str:
    """Without the numbers and parameters, which change as evidence grows, or the rank's folder."""
    site = None if finding.site is None else record.sites[finding.site]
    place = site and f"{Path(site.file).name}:{site.line}:{site.column}"
    return ascii((finding.rule, finding.severity, place))
