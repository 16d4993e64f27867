"""Parts a record's events into the lifetimes of models and optimizers that are gone."""

import functools
import math
import operator
from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gradlab._capture.state.naming import without_number
from gradlab._trace.events import Backward, Event, Gap
from gradlab._trace.integrity import references
from gradlab._trace.model import OptimizerId, ParamId, Stats
from gradlab._trace.record import Record

Entry = tuple[str, int]  # a table of the record, and an id in it
_MANY_STEPS = 21  # no rule tells a longer repeat from this one


@dataclass
class Lifetime:
    """A stretch of whole iterations, outside which no event names those that died in it."""

    iterations: list[list[Event]] = field(default_factory=list)
    gone: set[Entry] = field(default_factory=set)

    @property
    def events(self) -> list[Event]:
        return [event for iteration in self.iterations for event in iteration]


def lifetimes(record: Record, gone: Container[Entry]) -> Iterator[Lifetime]:
    """In order. An iteration that involves nothing that is gone stands alone."""
    events = [event for event in record.events if type(event) is not Gap]
    named = [{entry for entry in references(event) if entry in gone} for event in events]
    last = {entry: place for place, entries in enumerate(named) for entry in entries}
    life, until, start = Lifetime(), -1, 0
    for end in _ends(events, sorted(set(last.values()))):
        life.iterations.append(events[start:end])
        entries = set().union(*named[start:end])
        life.gone |= entries
        until, start = max([until, *map(last.__getitem__, entries)]), end
        if until < end:
            yield life
            life = Lifetime()


def _ends(events: list[Event], deaths: list[int]) -> Iterator[int]:
    """Where each iteration ends. A model's last `zero_grad` may already be in the next step."""
    starts = [i for i in range(1, len(events)) if events[i].step != events[i - 1].step]
    for start, end in zip(starts, [*starts[1:], len(events)], strict=False):
        first_pass = next((i for i in range(start, end) if type(events[i]) is Backward), start)
        earlier = bisect_left(deaths, first_pass)
        yield max(start, deaths[earlier - 1] + 1) if earlier else start
    if events:
        yield len(events)


def likeness(record: Record, life: Lifetime) -> Hashable:
    """What happened in it, with no sizes or times, and with those that are gone by their roles."""
    roles: dict[Entry, Hashable] = {}

    def role(entry: Entry) -> Hashable:
        if entry in life.gone and entry not in roles:
            roles[entry] = len(roles), _described(record, entry)
        return roles.get(entry, entry)

    def happening(event: Event) -> Hashable:
        named = references(event, skip=("nodes",))
        return type(event), _coarse(_facts(type(event))(event)), *map(role, named)

    repeats = Counter(tuple(map(happening, iteration)) for iteration in life.iterations)
    return tuple((kind, min(count, _MANY_STEPS)) for kind, count in repeats.items())


def _described(record: Record, entry: Entry) -> Hashable:
    table, key = entry
    if table == "optimizers":
        optimizer = record.optimizers[OptimizerId(key)]
        return optimizer.type, optimizer.created, optimizer.paused_by
    if table == "params":
        param = record.params[ParamId(key)]
        flags = param.plain, param.trainable, param.owned, param.symmetric, 0 in param.shape
        return without_number(param.name), param.dtype, flags
    return table


@functools.cache
def _facts(kind: type[Event]) -> "operator.attrgetter[tuple[Any, ...]]":
    return operator.attrgetter(*kind.__struct_fields__)


def _coarse(value: Any) -> Hashable:
    """Of a measurement, only whether it is zero or finite. Whole numbers are ids and counts."""
    kind = type(value)
    if kind is Stats:
        return value.zero, value.finite
    if kind is float:
        return value == 0, math.isfinite(value)
    if kind in (tuple, list, dict):
        return tuple(map(_coarse, value.values() if kind is dict else value))
    return value if isinstance(value, bool | str) else kind.__name__
