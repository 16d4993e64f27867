"""Drops events and nodes from a record, leaving what remains consistent."""

from collections.abc import Callable

from gradlab._analysis.graph import upstream
from gradlab._trace.events import Backward, Event, Gap
from gradlab._trace.record import Record

_NODES_A_STEP = 5000


def drop_steps(record: Record, keep: Callable[[int], bool]) -> None:
    events: list[Event] = []
    for event in record.events:
        if keep(event.step) and not isinstance(event, Gap):
            events.append(event)
        else:
            _fold(events, event)
    record.events[:] = events


def shorten_step(record: Record, limit: int) -> None:
    """Keep only the two ends of a current step that has more than `limit` events."""
    events = record.events
    if len(events) > limit and events[-limit].step == events[-1].step:
        first = next(i for i, event in enumerate(events) if event.step == events[-1].step)
        kept = events[: first + limit // 4]
        for event in events[len(kept) : -limit // 4]:
            _fold(kept, event)
        events[:] = kept + events[-limit // 4 :]


def _fold(events: list[Event], dropped: Event) -> None:
    """A gap keeps the net change of the gradients, so that later snapshots stay right."""
    gap = events[-1] if events else None
    if not isinstance(gap, Gap):
        events.append(gap := Gap(id=dropped.id, step=dropped.step))
    gap.grads.update(dropped.grads)
    gap.backwards += (
        dropped.backwards if isinstance(dropped, Gap) else isinstance(dropped, Backward)
    )


def drop_unused_nodes(record: Record, since: int) -> None:
    """An evaluation between two steps leaves many nodes that no loss uses."""
    recent = []
    for key in reversed(record.nodes):
        if key <= since:
            break
        recent.append(key)
    if len(recent) > _NODES_A_STEP:
        passes = [e for e in record.events if e.id > since and isinstance(e, Backward)]
        ends = [node for backward in passes for node in (*backward.roots, *backward.targets)]
        used = upstream(record, ends, across_cuts=True)
        for key in recent:
            if key not in used:
                del record.nodes[key]
