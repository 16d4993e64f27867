"""Drops events and nodes from a record, leaving what remains consistent."""

from bisect import bisect_left
from collections.abc import Callable, Container
from itertools import filterfalse, takewhile
from operator import attrgetter

from gradlab._analysis.graph import upstream
from gradlab._trace.events import Backward, Event, Gap
from gradlab._trace.record import Record

_NODES_A_STEP = 5000
_LOOSE_ENDS = 8
_ID, _STEP = attrgetter("id"), attrgetter("step")


def drop_steps(record: Record, loop: int, keep: Callable[[int], bool], since: int = 0) -> None:
    """Put gaps in place of the loop's other steps. Events before the time `since` stay."""
    steps = {event.step for event in record.events[_first_since(record, since) :]}
    _drop(record, loop, _STEP, {*filterfalse(keep, steps)}, since)


def drop_events(record: Record, loop: int, ids: Container[int]) -> None:
    _drop(record, loop, _ID, ids, 0)


def shorten_step(record: Record, loop: int, limit: int) -> None:
    """Keep only the two ends of a current step that has more than `limit` events."""
    own = [event for event in record.events if event.loop == loop]
    current = [event.id for event in own if event.step == own[-1].step]
    if len(current) > limit:
        first, last = current[limit // 4], current[-limit // 4]
        _drop(record, loop, _ID, range(first, last), first)


def _first_since(record: Record, since: int) -> int:
    """The index of the event before that time, which may be a gap that goes on."""
    return max(0, bisect_left(record.events, since, key=_ID) - 1)


def _drop(
    record: Record, loop: int, key: Callable[[Event], int], unwanted: Container[int], since: int
) -> None:
    """A gap keeps the net change of the gradients, so that later snapshots stay right."""
    events: list[Event] = []
    gap, start = None, _first_since(record, since)
    for event in record.events[start:]:
        if event.loop != loop:
            events.append(event)
        elif type(event) is Gap and gap is None:
            events.append(gap := event)
        elif type(event) is Gap or key(event) in unwanted:
            if gap is None:
                events.append(gap := Gap(id=event.id, step=event.step, loop=loop))
            gap.grads.update(event.grads)
            gap.backwards += event.backwards if type(event) is Gap else type(event) is Backward
        else:
            events.append(event)
            gap = None
    record.events[start:] = events


def drop_unused_nodes(record: Record, since: int) -> None:
    """An evaluation between two steps leaves many nodes that no loss uses."""
    recent = [*takewhile(since.__lt__, reversed(record.nodes))]
    if len(recent) > _NODES_A_STEP:
        passes = [e for e in record.events if e.id > since and isinstance(e, Backward)]
        ends = [node for backward in passes for node in (*backward.roots, *backward.targets)]
        used = upstream(record, ends, across_cuts=True)
        # A few numbers that were computed with a graph stay, as each may be a forgotten loss.
        unused = ((key, record.nodes[key]) for key in reversed(recent) if key not in used)
        loose = {node.site: key for key, node in unused if node.kind == "op" and node.shape == ()}
        used |= upstream(record, sorted(loose.values())[-_LOOSE_ENDS:], across_cuts=True)
        for key in recent:
            if key not in used:
                del record.nodes[key]
