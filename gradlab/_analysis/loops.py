"""Splits a record in which several threads trained at once."""

from msgspec.structs import replace

from gradlab._analysis.memo import once
from gradlab._trace.events import Backward, Event, Step
from gradlab._trace.model import ParamId
from gradlab._trace.record import Record


@once
def by_loop(record: Record) -> list[Record]:
    """One record for each training loop, with its own events and steps. They share the tables."""
    events: dict[int, list[Event]] = {}
    for event in record.events:
        events.setdefault(event.loop, []).append(event)
    if len(events) < 2:
        return [record]
    return [replace(record, events=own, steps=_steps(own)) for _, own in sorted(events.items())]


def params_of(loop: Record) -> set[ParamId]:
    """The parameters that the loop gave a gradient or updated."""
    passes = (e.reached for e in loop.events if isinstance(e, Backward))
    return set().union(*passes, *(e.params for e in loop.events if isinstance(e, Step)))


def _steps(events: list[Event]) -> int:
    return max((e.step + 1 for e in events if isinstance(e, Step) and e.effective), default=0)
