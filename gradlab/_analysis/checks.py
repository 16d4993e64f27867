"""Derives Check1-4 from the events, whatever order the loop runs them in."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

from gradlab._analysis.loops import by_loop, params_of
from gradlab._analysis.memo import once, reading
from gradlab._trace.events import Backward, Event, Gap, Step, ZeroGrad
from gradlab._trace.model import Grads, OptimizerId, ParamId
from gradlab._trace.record import Record

CHECKS = {1: "after zero_grad", 2: "after forward", 3: "after backward", 4: "after step"}
Kind = TypeVar("Kind", bound=Event)


def updates(record: Record, step: int) -> list[Step]:
    return _index(record).updates.get(step, [])


@reading()
def grads_at(record: Record, check: int, step: int, optimizer: OptimizerId | None = None) -> Grads:
    """Every parameter's gradient at one check, each by the timing of its own optimizer.

    Raises LookupError if the run never got that far.
    """
    if check not in CHECKS:
        raise ValueError(f"check must be 1, 2, 3 or 4, not {check!r}")
    if len(loops := by_loop(record)) > 1:
        found: Grads = {}
        for loop in loops:  # each counts its own steps, and keeps different ones
            with suppress(LookupError):
                own, grads = params_of(loop), grads_at(loop, check, step, optimizer)
                found |= {param: grads[param] for param in grads if param in own}
        return found or grads_at(max(loops, key=lambda loop: loop.steps), check, step, optimizer)
    steps = [s for s in updates(record, step) if optimizer in (None, s.optimizer)]
    if steps:
        result: Grads = {}
        if optimizer is None:  # a parameter that no optimizer holds goes by every backward pass
            whole = Step(id=steps[-1].id, step=step, params=tuple(record.params))
            result = _grads_around(record, whole, check)
        for update in reversed(steps):
            result.update(_grads_around(record, update, check))
        return result

    if 0 <= step < record.steps and optimizer is None:
        raise LookupError(
            f"step {step} showed nothing new and was not kept; to keep it, watch with"
            f" deep=range({step}, {step + 1}), or check with --deep {step}:{step + 1}"
        )
    unfinished = [e for e in record.events if e.step == step and _accumulates(e)]
    if not unfinished or check == 4:
        raise LookupError(
            f"step {step} has no Check{check}: the trace holds {record.steps} finished step(s)"
        )
    end = record.events[-1].id + 1
    held = None if optimizer is None else record.optimizers[optimizer].params
    pending = Step(id=end, step=step, params=held or tuple(record.params))
    return _grads_around(record, pending, check)


def _accumulates(event: Event) -> bool:
    return isinstance(event, Backward) and event.accumulates


class _Index:
    """A record's events by what they concern, so that no check replays the run."""

    def __init__(self, record: Record) -> None:
        self.updates: dict[int, list[Step]] = defaultdict(list)  # by step
        self.gaps = [event for event in record.events if isinstance(event, Gap)]
        self.passes = [event for event in record.events if _accumulates(event)]
        # By parameter: the events that changed its gradient, and those that were given it.
        self.changes: dict[ParamId, list[Event]] = defaultdict(list)
        self.calls: dict[ParamId, list[Event]] = defaultdict(list)
        for event in record.events:
            for param in event.grads:
                self.changes[param].append(event)
            given: Iterable[ParamId] = ()
            if isinstance(event, Backward) and event.accumulates:
                given = event.reached
            elif isinstance(event, Step | ZeroGrad) and event.effective:
                given = event.params
                if isinstance(event, Step):
                    self.updates[event.step].append(event)
            for param in given:
                self.calls[param].append(event)


@once
def _index(record: Record) -> _Index:
    return _Index(record)


def _before(events: list[Kind], moment: int) -> Iterable[Kind]:
    """The latest first."""
    end = bisect_left(events, moment, key=lambda event: event.id)
    return (events[place] for place in reversed(range(end)))


def _window(index: _Index, update: Step) -> tuple[int, list[Event]]:
    """When its parameters were last updated, or else events dropped; and their calls since."""
    start = next((gap.id for gap in _before(index.gaps, update.id)), -1)
    calls = {}
    for param in update.params:
        for event in _before(index.calls.get(param, []), update.id):
            if isinstance(event, Step) and event.step < update.step:
                start = max(start, event.id)
            if event.id <= start:
                break
            calls[event.id] = event
    return start, [calls[key] for key in sorted(calls) if key > start]


def _moments(index: _Index, update: Step) -> dict[int, int]:
    """For each check, the clock time just before which the gradients are read."""
    start, window = _window(index, update)
    passes: list[Event] = [event for event in window if isinstance(event, Backward)]
    if not passes:
        ends = (bisect_left(index.passes, end, key=lambda e: e.id) for end in (start, update.id))
        passes = index.passes[slice(*ends)]
    last = passes[-1].id if passes else update.id
    clears = [e.id for e in window if isinstance(e, ZeroGrad) and e.id < last]
    first = next((e.id for e in passes if not clears or e.id > clears[-1]), last)
    return {
        1: clears[-1] + 1 if clears else first,
        2: first,
        3: last + 1 if passes else last,
        4: update.id + 1,
    }


def _grads_around(record: Record, update: Step, check: int) -> Grads:
    """Those of the update's parameters that were known by then."""
    index, grads = _index(record), {}
    moment = _moments(index, update)[check]
    for param in update.params:
        info = record.params[param]
        if info.seen < update.id and not info.transient:
            changes = _before(index.changes.get(param, []), moment)
            grads[param] = next((event.grads[param] for event in changes), None)
    return grads
