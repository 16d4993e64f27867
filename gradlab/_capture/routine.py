"""The cheapest way to watch: steps that repeat a rehearsed one, call for call.

A step is rehearsed by recording it as usual while noting each call's line and the version of every
`.grad`. While later calls match, only their norms are noted, and events are made afterwards, for
the few steps that the record keeps. Any other observation ends the routine first.
"""

import math
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import torch
from torch import Tensor

from gradlab._capture.graph import outline
from gradlab._capture.norms import SMALLEST, Norms
from gradlab._capture.patches import never_compile
from gradlab._capture.probe import Probe
from gradlab._capture.registry import Tracked
from gradlab._capture.steps import StepCounter
from gradlab._trace.events import Backward, Clip, Event, Gap, Step, ZeroGrad
from gradlab._trace.model import Grads, Stats

Versions = list[int | None]  # of each parameter's `.grad`; None where there is none
_LONGEST_WAIT = 256


@dataclass
class _Call:
    key: tuple[Any, ...]  # its kind, its line, and what it was called on
    depth: int  # of the user's frame; jumping there is much cheaper than walking
    before: Versions
    after: Versions = field(default_factory=list)
    event: Any = None
    reached: list[int] = field(default_factory=list)
    norms: Any = None


class Routine:
    def __init__(self, probe: Probe, counter: StepCounter) -> None:
        self._probe = probe
        self._counter = counter
        self.listening = False  # rehearsing or following
        self._following = False
        self._calls: list[_Call] = []
        self._tensors: list[Any] = []  # weak references
        self._tracked: list[Tracked] = []
        self._began = 0
        self._notes: list[Any] = []  # one for each call followed
        self._most_notes = 0
        self._addresses: list[int] = []
        self._keep: Callable[[int, int], bool] = lambda step, now: True
        self._wait = self._waited = 0

    def after_step(self, steps: int, keep: Callable[[int, int], bool]) -> None:
        """Follow the step just rehearsed for up to `steps` more, or else rehearse the next."""
        rehearsed = self.listening
        if rehearsed and steps > 0 and self._learn():
            self._following, self._keep = True, keep
            self._most_notes = steps * len(self._calls)
            self._probe.interrupt = self.end
            return
        self.end()
        if rehearsed and steps > 0:  # a loop that cannot be followed is tried ever less often
            self._wait, self._waited = min(_LONGEST_WAIT, 2 * self._wait + 1), 0
        self._waited += 1
        if steps > 1 and self._waited > self._wait:
            params = self._probe.registry.params.items()
            self._tensors = [weakref.ref(tensor) for tensor, _ in params]
            self._tracked = [tracked for _, tracked in params]
            self._began, self.listening = self._probe.clock.now, True

    def expects(self, kind: type[Event], subject: object) -> bool:
        """Whether this call is the routine's next one. If not, it must be recorded as usual."""
        count = len(self._notes)
        call = self._calls[count % len(self._calls)] if self._following else None
        try:
            depth = self._probe.sites.user_depth() if call is None else call.depth
            frame = sys._getframe(depth)
            # The user's frame and its caller tell lines apart almost as well as a whole stack.
            caller = frame.f_back
            key = (kind, id(frame.f_code), frame.f_lasti, caller and caller.f_lasti, subject)
            if call is not None and (count >= self._most_notes or key != call.key):
                return False
            if call is not None and kind is ZeroGrad:
                return True  # what a clearing found matters only if the next call finds it too
            versions = [
                None if (grad := tensor().grad) is None else grad._version
                for tensor in self._tensors
            ]
        except Exception:  # a parameter has gone; the usual path copes with whatever else
            self._probe.safely(self.end)
            return False
        if call is None:
            self._calls.append(_Call(key, depth, versions))
            return False
        return versions == call.before

    def followed(self, note: object = None) -> bool:
        """Count an expected call that has returned. False if the routine ended during it."""
        if self._following:
            self._notes.append(note)
        return self._following

    def followed_backward(self, root: Tensor) -> bool:
        """False if the pass did something new, and must be recorded as usual."""
        if not self._following or torch._C._len_torch_dispatch_stack():
            return False
        call = self._calls[len(self._notes) % len(self._calls)]
        try:
            grads = [tensor().grad for tensor in self._tensors]
            top: Any = root.grad_fn
            if [None if grad is None else grad._version for grad in grads] != call.after:
                return False
            norms = call.norms([grads[index] for index in call.reached])
            if not (min(norms) > SMALLEST and sum(norms) < math.inf):
                return False
            if outline(top) != call.event.outline:
                return False
            self._notes.append((norms, root.item(), top._sequence_nr()))
        except Exception:  # the usual path copes, or says that it cannot
            return False
        self._addresses = list(map(id, grads))
        return True

    def end(self) -> None:
        """Make the events that are owed, and leave each parameter's state as if they had come."""
        self._probe.interrupt = None
        if self._notes:
            self._make_events()
            after = self._calls[(len(self._notes) - 1) % len(self._calls)].after
            for tracked, address, version in zip(
                self._tracked, self._addresses, after, strict=True
            ):
                tracked.grad_token = None if version is None else (address, version)
        if self._following:
            short = len(self._notes) < min(self._most_notes, 4 * len(self._calls))
            self._wait, self._waited = min(_LONGEST_WAIT, 2 * self._wait + 1) if short else 0, 0
        self.listening = self._following = False
        self._calls, self._notes, self._tensors = [], [], []

    def _learn(self) -> bool:
        events = []
        for event in reversed(self._probe.record.events):
            if event.id <= self._began:
                break
            events.append(event)
        params = self._probe.registry.params.items()
        grads = [tensor.grad for tensor, _ in params]
        versions = [None if grad is None else grad._version for grad in grads]
        calls = self._calls
        # With `set_to_none=False` the versions climb, and no two steps look alike.
        if not calls or len(events) != len(calls) or versions != calls[0].before:
            return False
        index_of = {tracked.id: index for index, tracked in enumerate(self._tracked)}
        for call, event, following in zip(calls, events[::-1], [*calls[1:], calls[0]], strict=True):
            if type(event) is not call.key[0] or not _repeatable(event):
                return False
            call.event, call.after = event, following.before
            if isinstance(event, Backward):
                call.reached = [index_of[param] for param in event.reached]
                call.norms = Norms([params[index][0] for index in call.reached])
        self._addresses = list(map(id, grads))
        return True

    def _make_events(self) -> None:
        record, size = self._probe.record, len(self._calls)
        now = record.steps + len(self._notes) // size
        gap = None
        for start in range(0, len(self._notes), size):
            notes = self._notes[start : start + size]
            kept = self._keep(record.steps, now)
            if not kept and gap is None:
                gap = self._probe.emit(Gap, None)
            if kept or self._keep(record.steps + 1, now):
                for call, note in zip(self._calls, notes, strict=False):
                    grads = self._grads(call, note)
                    if kept:
                        self._emit(call, note, grads)
                    elif gap is not None:
                        gap.grads.update(grads)
            if gap is not None and not kept:
                passes = [n for c, n in zip(self._calls, notes, strict=True) if c.reached]
                gap.backwards += len(passes)
                for _, _, count in passes:
                    self._counter.nodes_since(count)
                record.steps += 1
            gap = None if kept else gap

    def _grads(self, call: _Call, note: Any) -> Grads:
        """What the call did to the gradients, which also becomes their last known state."""
        grads: Grads = {}
        if call.reached:
            for index, norm in zip(call.reached, note[0], strict=True):
                tracked = self._tracked[index]
                grads[tracked.id] = tracked.stats = Stats(0.0, norm, norm, True)
            return grads
        factor = min(1.0, note[1] / (note[0] + 1e-6)) if note else 1.0
        for tracked, before, after in zip(self._tracked, call.before, call.after, strict=True):
            if after is None and before is not None:
                grads[tracked.id] = tracked.stats = None
            elif after != before and factor != 1 and tracked.stats is not None:
                norm = tracked.stats.norm * factor
                grads[tracked.id] = tracked.stats = Stats(0.0, norm, norm, True)
        return grads

    def _emit(self, call: _Call, note: Any, grads: Grads) -> None:
        record = self._probe.record
        event = msgspec.structs.replace(
            call.event, id=self._probe.clock.tick(), step=record.steps, grads=grads
        )
        record.events.append(event)
        if isinstance(event, Backward):
            event.value, event.operations = note[1], self._counter.nodes_since(note[2])
        elif isinstance(event, Clip):
            event.measured, event.limit = note
        elif isinstance(event, Step):
            self._counter.count(event)


def _repeatable(event: Event) -> bool:
    if event.in_closure or not all(stats is None or stats.brief for stats in event.grads.values()):
        return False
    match event:
        case Backward():
            plain = not (event.scale or event.error) and event.value is not None
            return plain and event.accumulates and event.grads.keys() == set(event.reached) != set()
        case Step():
            return event.effective and not event.grads and not event.measured
        case ZeroGrad():
            return event.effective
    return isinstance(event, Clip) and event.by == "norm"


for _method in (Routine.expects, Routine.followed, Routine.followed_backward):
    never_compile(_method, nor_its_calls=True)
