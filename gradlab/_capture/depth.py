"""Chooses which steps are traced in full, and keeps the record from growing with the run."""

import math
import sys
import time
from collections.abc import Callable

from gradlab._capture.mode import TracingMode
from gradlab._capture.novelty import Novelty
from gradlab._capture.probe import Probe
from gradlab._capture.routine import Routine
from gradlab._capture.thinning import drop_steps, drop_unused_nodes, shorten_step
from gradlab._trace.record import Record

FIRST_STEPS = 20
EVERY_STEP = range(sys.maxsize)
_SAMPLE_GROWTH = 1.5
_SAMPLE_STEPS = 2  # so that losses which take turns are both seen
_FOLLOW_UP_STEPS = 4
_CONTEXT = 2  # steps kept either side of one that shows something new
_RECENT = 16
_HISTORY = 64  # evenly spaced steps, at most
_ROUTINE_STEPS = 256
_ROUTINE_SECONDS = 2.0
_MOST_CALLS = 200_000  # with no backward pass: a long evaluation, which is not worth tracing
_PASSES_A_STEP = 256  # after which a step that never ends is no longer traced
_EVENTS_A_STEP = 4096

Progress = Callable[[Record, bool], None]  # the flag: a stretch of traced steps has just ended


class Depth:
    def __init__(
        self,
        probe: Probe,
        mode: TracingMode,
        routine: Routine,
        limit: int | None,
        asked: range,
        on_progress: Progress | None,
    ) -> None:
        self._probe = probe
        self._record = probe.record
        self._mode = mode
        self._routine = routine
        self._limit = limit
        self._asked = asked
        self._next_thinning = 2 * _RECENT
        self._last_step = (0, time.monotonic())
        self._on_progress = on_progress
        self._novelty = Novelty()
        self._until = FIRST_STEPS
        self._next_sample = int(FIRST_STEPS * 2 * _SAMPLE_GROWTH)
        self._follow_ups = 0
        self._kept: set[int] = set()
        self._stride = _RECENT
        self._looked_at = 0  # events before this index have been checked for novelty
        self._passes = 0
        self._step_began = 0
        self.forward_was_seen = True  # False for the pass whose forward ran before tracing resumed
        self._allow_calls()

    def follow_up(self, steps: int = _FOLLOW_UP_STEPS) -> None:
        """Trace the next steps. The allowance grows only with the logarithm of the run's length."""
        now = self._record.steps
        self._kept.update(range(now - 1 - _CONTEXT, now + _CONTEXT))
        if now + steps > self._until and self._follow_ups < 8 * math.log2(now + 16):
            self._follow_ups += now + steps - max(now, self._until)
            self._until = now + steps

    def before_training(self) -> None:
        """An optimizer was built: trace what follows, even if a long preparation had ended that."""
        if not self._probe.deep:
            self.follow_up()
            self._allow_calls()
            self._trace(self._record.steps < self._until)

    def after_backward(self) -> None:
        self._passes += 1
        self.forward_was_seen = True
        self._allow_calls()
        if self._passes % _PASSES_A_STEP == 0:
            # No step is coming, or one that only tracing can see, made by hand.
            new = self._look_for_novelty()
            self._trace(new and not self._probe.deep)
            shorten_step(self._record, _EVENTS_A_STEP)
            self._looked_at = len(self._record.events)

    def after_step(self, by_hand: bool) -> None:
        """Called when the last optimizer of an iteration has stepped."""
        record, probe = self._record, self._probe
        now, was_deep = record.steps, probe.deep
        if self._look_for_novelty() and now > FIRST_STEPS - _FOLLOW_UP_STEPS:
            self.follow_up()
        if was_deep:
            self._kept.update((now - 2, now - 1, now))
        drop_unused_nodes(record, self._step_began)
        if now >= self._next_sample:
            self._next_sample = int(now * _SAMPLE_GROWTH)
            self._until = max(self._until, now + _SAMPLE_STEPS)
        self._passes, self._step_began = 0, probe.clock.now
        self._allow_calls()
        self._trace(now < self._until or now in self._asked)
        # A step made by hand is noticed only after the next forward pass.
        self.forward_was_seen = was_deep or not by_hand
        if now >= self._next_thinning and self._asked != EVERY_STEP:
            self._thin(now)
        if self._on_progress is not None:
            self._on_progress(record, was_deep and not probe.deep)
        self._routine.after_step(
            0 if by_hand or probe.deep else self._routine_steps(now), self._keeps
        )

    def _routine_steps(self, now: int) -> int:
        """How long the record may go without being brought up to date."""
        if self._mode.placed or self._record.world_size > 1:
            return 0
        (then, when), self._last_step = self._last_step, (now, time.monotonic())
        pace = (now - then) / max(1e-9, self._last_step[1] - when)
        starts = [self._next_sample, self._asked.start, self._limit or 0]
        # The last step before each of these must run as usual, to act on it.
        ahead = [start - now - 1 for start in starts if start > now]
        stepped_range = self._asked.start < now < self._asked.stop
        if self._on_progress is not None:  # it prints and saves as the run goes
            ahead.append(int(pace * _ROUTINE_SECONDS))
        return 0 if stepped_range else min([_ROUTINE_STEPS, *ahead])

    def _allow_calls(self) -> None:
        self._mode.calls_left = math.inf if self._record.steps in self._asked else _MOST_CALLS

    def _keeps(self, step: int, now: int) -> bool:
        return step >= now - _RECENT or step in self._kept or step % self._stride == 0

    def _trace(self, deep: bool) -> None:
        if deep or self._probe.deep or self._mode.placed:
            self._probe.deep = deep
            self._mode.follow_depth()

    def _look_for_novelty(self) -> bool:
        events, new = self._record.events, False
        for index in range(self._looked_at, len(events)):
            new |= self._novelty.is_new(events[index])
        self._looked_at = len(events)
        return new

    def _thin(self, now: int) -> None:
        while now > self._stride * _HISTORY:
            self._stride *= 2
        self._next_thinning = now + max(2 * _RECENT, len(self._record.events) // 2)
        drop_steps(self._record, lambda step: self._keeps(step, now))
        self._looked_at = len(self._record.events)
