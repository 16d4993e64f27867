"""Splits a record's events by loop and by step, and finds the gradients at a step's Check1-4."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from operator import attrgetter

from msgspec.structs import replace

from gradlab._analysis.facts import grouped
from gradlab._analysis.memo import once
from gradlab._trace.events import Backward, Event, Gap, Step, ZeroGrad
from gradlab._trace.model import Grads, ParamId, Stats
from gradlab._trace.record import Record

_TIME = attrgetter("id")
CHECKS = {1: "after zero_grad", 2: "after forward", 3: "after backward", 4: "after step"}


@once
def by_loop(record: Record) -> list[Record]:
    """One record for each training loop, with its own events and steps. They share the tables."""
    events = grouped(record.events, lambda event: event.loop)
    if len(events) < 2:
        return [record]
    return [replace(record, events=own, steps=_steps(own)) for _, own in sorted(events.items())]


def _params_of(loop: Record) -> set[ParamId]:
    """The parameters that the loop gave a gradient or updated."""
    passes = (e.reached for e in loop.events if isinstance(e, Backward))
    return set().union(*passes, *(e.params for e in loop.events if isinstance(e, Step)))


def _steps(events: list[Event]) -> int:
    return max((e.step + 1 for e in events if isinstance(e, Step) and e.effective), default=0)


class EventIndex:
    """The events by the parameter that they concern, to look back from any moment."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._changes: dict[ParamId, list[Event]] = defaultdict(list)
        # Calls are the backward passes, clears and updates that took effect.
        self._calls: dict[ParamId, list[Event]] = defaultdict(list)
        self._calls_in_loop: dict[int, list[Event]] = defaultdict(list)
        self._gaps_in_loop: dict[int, list[Event]] = defaultdict(list)
        self._sequences: dict[tuple[ParamId, ...], list[list[Event]]] = {}
        for event in events:
            for param in event.grads:
                self._changes[param].append(event)
            if isinstance(event, Gap):
                self._gaps_in_loop[event.loop].append(event)
            elif isinstance(event, Backward) and event.accumulates:
                self._add_call(event, event.reached)
            elif isinstance(event, Step | ZeroGrad) and event.effective:
                self._add_call(event, event.params)

    def grad_before(self, time: int, param: ParamId) -> Stats | None:
        """An event stores only the gradients that it changed, so this may be from long ago."""
        changes = self._changes.get(param, [])
        count = bisect_left(changes, time, key=_TIME)
        return changes[count - 1].grads[param] if count else None

    def check_time(self, check: int, update: Step, whole_loop: bool = False) -> int:
        """The clock time just before which a check of this update reads the gradients.

        It is placed by the calls on the update's parameters, or by all the calls of its loop.
        """
        in_loop = [self._calls_in_loop[update.loop]]
        own = in_loop if whole_loop else self._calls_on(update.params)
        calls = self._leading_to(update, own)
        passes = [call.id for call in calls if isinstance(call, Backward)]
        if not passes:
            passes = [c.id for c in self._leading_to(update, in_loop) if isinstance(c, Backward)]
        last = passes[-1] if passes else update.id
        clears = [call.id for call in calls if isinstance(call, ZeroGrad) and call.id < last]
        first = next((time for time in passes if not clears or time > clears[-1]), last)
        return {
            1: clears[-1] + 1 if clears else first,
            2: first,
            3: last + 1 if passes else last,
            4: update.id + 1,
        }[check]

    def _add_call(self, call: Event, params: Iterable[ParamId]) -> None:
        self._calls_in_loop[call.loop].append(call)
        for param in params:
            self._calls[param].append(call)

    def _calls_on(self, params: tuple[ParamId, ...]) -> list[list[Event]]:
        """Their sequences of calls. Neighbours mostly have the same one, which is given once."""
        if params not in self._sequences:
            every = (self._calls[param] for param in params)
            self._sequences[params] = [calls for calls, _ in groupby(every)]
        return self._sequences[params]

    def _leading_to(self, update: Step, sequences: list[list[Event]]) -> list[Event]:
        """Their calls since the last update of an earlier step, or since events were dropped."""
        gaps = self._gaps_in_loop[update.loop]
        count = bisect_left(gaps, update.id, key=_TIME)
        start, found = gaps[count - 1].id if count else -1, {}
        for calls in sequences:
            for place in reversed(range(bisect_left(calls, update.id, key=_TIME))):
                call = calls[place]
                if isinstance(call, Step) and call.step < update.step:
                    start = max(start, call.id)
                if call.id <= start:
                    break
                found[call.id] = call
        return [found[time] for time in sorted(found) if time > start]


@dataclass
class StepState:
    """One training step. Where several loops ran at once, it is the step of this number in each."""

    step: int
    index: EventIndex
    events: list[Event] = field(default_factory=list)
    passes: list[Backward] = field(default_factory=list)  # those that add to `.grad`
    updates: list[Step] = field(default_factory=list)  # none if the run ended first
    # For each loop, a made-up update of all its parameters at the step's end.
    ends: list[Step] = field(default_factory=list)
    # By name. A model that is built anew takes over the old one's names once it trains.
    params: dict[str, ParamId] = field(default_factory=dict)

    def check_times(self, check: int, updates: list[Step]) -> dict[ParamId, int]:
        """Each parameter goes by the first of these updates that holds it, or else by its loop."""
        times: dict[ParamId, int] = {}
        for end in self.ends:
            if end.effective or check != 4:
                times |= dict.fromkeys(end.params, self.index.check_time(check, end, True))
        for update in reversed(updates):
            times |= dict.fromkeys(update.params, self.index.check_time(check, update))
        return times

    @cached_property
    def grads(self) -> Grads:
        """Those of `params` at Check3."""
        times = self.check_times(3, self.updates)
        return {p: self.index.grad_before(times[p], p) for p in self.params.values()}

    @cached_property
    def ratios(self) -> dict[ParamId, float]:
        """|change| / |weight| of the parameters that were seen to move."""
        return {p: ratio for update in self.updates for p, ratio in update.update_ratios.items()}

    @cached_property
    def measured(self) -> set[ParamId]:
        """The parameters that were compared before and after their update."""
        return {param for update in self.updates if update.measured for param in update.params}


@once
def replay(record: Record) -> dict[int, StepState]:
    """The state of each step that the record kept, in order."""
    index, loops = EventIndex(record.events), by_loop(record)
    states: dict[int, StepState] = {}
    for loop in loops:
        params = tuple(_params_of(loop) if len(loops) > 1 else record.params)
        names = record.by_name(params)
        for step, events in grouped(loop.events, lambda event: event.step).items():
            if len(names) < len(params):
                given = {p for event in events for p, stats in event.grads.items() if stats}
                names |= record.by_name(given.intersection(params))
            passes = [e for e in events if isinstance(e, Backward) and e.accumulates]
            updates = [e for e in events if isinstance(e, Step) and e.effective]
            if not updates and (not passes or step < loop.steps):
                continue
            time = updates[-1].id if updates else events[-1].id + 1
            end = Step(id=time, step=step, loop=events[0].loop, params=params)
            end.effective = bool(updates)
            state = states.setdefault(step, StepState(step, index))
            state.events += events
            state.passes += passes
            state.updates += updates
            state.params |= names
            state.ends.append(end)
    return dict(sorted(states.items()))


def updates_in(record: Record, step: int) -> list[Step]:
    state = replay(record).get(step)
    return state.updates if state else []


def grads_at(record: Record, check: int, step: int, optimizer: str | None = None) -> Grads:
    """The gradient of each parameter that was known by then, by the timing of its own optimizer.

    `optimizer` is a name, and keeps only its parameters. Raises LookupError for an unknown one, or
    if the run never got that far.
    """
    if check not in CHECKS:
        raise ValueError(f"check must be 1, 2, 3 or 4, not {check!r}")
    state = replay(record).get(step)
    if state is None and 0 <= step < record.steps:
        raise LookupError(
            f"step {step} showed nothing new and was not kept; to keep it, watch with"
            f" deep=range({step}, {step + 1}), or check with --deep {step}:{step + 1}"
        )
    if state is None or (check == 4 and not state.updates):
        raise LookupError(
            f"step {step} has no Check{check}: the trace holds {record.steps} finished step(s)"
        )
    end = max(state.ends, key=lambda update: update.id)
    times = state.check_times(check, state.updates)
    if optimizer is not None:
        named = {key: info for key, info in record.optimizers.items() if info.name == optimizer}
        if not named:
            known = sorted({info.name for info in record.optimizers.values()})
            raise LookupError(f"no optimizer is called {optimizer!r}; the trace has {known}")
        own = [update for update in state.updates if update.optimizer in named]
        if not own:  # it is timed as if it had stepped last
            held = tuple(
                param for info in named.values() for param in info.params if param in times
            )
            own = [replace(end, params=held)]
        times = state.check_times(check, own)
        times = {param: times[param] for update in own for param in update.params}
    return {
        param: state.index.grad_before(time, param)
        for param, time in times.items()
        if record.params[param].seen < end.id and not record.params[param].transient
    }
