"""Chooses which steps are traced, and keeps the record from growing with the run."""

import math
import sys
from collections.abc import Callable

from gradlab._capture.sampling.novelty import NewBehaviourDetector
from gradlab._capture.sampling.thinning import drop_steps, shorten_step
from gradlab._trace.events import Event
from gradlab._trace.record import Record

FIRST_STEPS = 20
EVERY_STEP = range(sys.maxsize)
_FIRST_SAMPLE = 60
_SAMPLE_GROWTH = 1.5
_SAMPLE_STEPS = 2  # so that losses which take turns are both seen
_FOLLOW_UP_STEPS = 4
_FOLLOW_UPS_A_DOUBLING = 8  # traced steps that each doubling of the run's length earns
_CONTEXT = 2  # steps kept either side of one that shows something rare
_RECENT = 16
_HISTORY = 64  # evenly spaced steps, at most
_MOST_CALLS = 200_000  # with no backward pass: a long evaluation, which is not worth tracing
_CALLS_A_GLANCE = 20_000
_PASSES_A_STEP = 256  # after which a step that never ends is no longer traced
_EVENTS_A_STEP = 4096


def around(step: int) -> range:
    """The steps that are kept with one that shows something rare."""
    return range(step - _CONTEXT, step + _CONTEXT + 1)


class SamplingPolicy:
    """The depth of one training loop, and which of its steps stay in the record.

    It alone writes `traced`. `now` is always the number of steps that the loop has finished, and
    `asked` the steps that the user wants traced.
    """

    def __init__(
        self, record: Record, loop: int, novelty: NewBehaviourDetector, asked: range
    ) -> None:
        self.traced = True
        self.forward_was_traced = True  # False for a pass whose forward ran before tracing resumed
        self.glancing = 0  # calls of a steady step that are yet to be shown to `on_glance`
        self.unexamined: list[Event] = []  # since the last look for new behaviour
        self._record, self._loop, self._novelty, self._asked = record, loop, novelty, asked
        self._traced_until = FIRST_STEPS
        self._next_sample = _FIRST_SAMPLE
        self._next_thinning = 2 * _RECENT
        self._follow_ups = self._passes = 0
        self._undecided = 0  # the time from which thinning has yet to decide on events
        self._kept: set[int] = set()
        self._traced_steps: set[int] = set()
        self._stride = _RECENT
        self._allow_calls(0)

    def follow_up(self, now: int, steps: int = _FOLLOW_UP_STEPS) -> None:
        """Trace the next steps. The allowance grows only with the logarithm of the run's length."""
        allowance = _FOLLOW_UPS_A_DOUBLING * math.log2(now + _RECENT)
        if now + steps > self._traced_until and self._follow_ups < allowance:
            self._follow_ups += now + steps - max(now, self._traced_until)
            self._traced_until = now + steps

    def before_training(self, now: int) -> None:
        """An optimizer was built: trace what follows, even if a long preparation had ended that."""
        if not self.traced:
            self.follow_up(now)
            self._allow_calls(now)
            self.traced = now < self._traced_until

    def glance(self) -> None:
        """Show the calls up to the next backward pass or step, with no graph and at no depth."""
        self.glancing = 0 if self.traced else _CALLS_A_GLANCE

    def count_call(self) -> None:
        self._calls_left -= 1
        self.traced &= self._calls_left >= 0

    def after_backward(self, now: int) -> None:
        self._passes += 1
        self.glancing = 0
        self.forward_was_traced = True
        self._allow_calls(now)
        if self._passes % _PASSES_A_STEP == 0:
            # No step is coming, or one that only tracing can see, made by hand.
            self.traced = self._examine(now) and not self.traced
            shorten_step(self._record, self._loop, _EVENTS_A_STEP)

    def after_step(self, now: int, by_hand: bool) -> None:
        """Called when the last optimizer of an iteration has stepped."""
        was_traced = self.traced
        if self._examine(now) and now > FIRST_STEPS - _FOLLOW_UP_STEPS:
            self.follow_up(now)
        if was_traced:
            self._kept.update((now - 2, now - 1, now))
            self._traced_steps.update((now - 2, now - 1, now))
        if now >= self._next_sample:
            self._next_sample = int(now * _SAMPLE_GROWTH)
            self._traced_until = max(self._traced_until, now + _SAMPLE_STEPS)
        self._passes = self.glancing = 0
        self._allow_calls(now)
        self.traced = now < self._traced_until or now in self._asked
        # A step made by hand is noticed only after the next forward pass.
        self.forward_was_traced = was_traced or not by_hand
        if now >= self._next_thinning and self._asked != EVERY_STEP:
            self._thin(now)

    def needed(self, now: int) -> Callable[[int], bool]:
        """Whether a step is kept for more than the newness of its parameters and optimizers."""
        return self._keeper(now, self._traced_steps.union(*map(around, self._novelty.rare_steps)))

    def forget_dropped_steps(self, now: int) -> None:
        self._kept &= {*(event.step for event in self._record.events), *around(now)}
        self._novelty.forget_individuals()

    def _keeper(self, now: int, kept: set[int]) -> Callable[[int], bool]:
        # The step before a peak leaves the gradients that the peak's own step starts from.
        peaks = {step for steps in self._novelty.peak_steps.values() for step in steps}
        peaks |= {step - 1 for step in peaks}
        stride, recent = self._stride, now - _RECENT
        return lambda step: step >= recent or step in kept or not step % stride or step in peaks

    def _allow_calls(self, now: int) -> None:
        self.thorough = now in self._asked  # no call of this step is skimmed, or left out
        self._calls_left = math.inf if self.thorough else _MOST_CALLS

    def _examine(self, now: int) -> bool:
        """Keep the steps around anything rare, and say whether anything was new."""
        new, rare = self._novelty.rarity(self.unexamined)
        self.unexamined = []
        if rare:
            self._kept.update(around(now - 1))
        return new

    def _thin(self, now: int) -> None:
        """Decide on the steps that have aged. All are looked at again when the stride grows."""
        since = self._undecided
        while now > self._stride * _HISTORY:
            self._stride, since = 2 * self._stride, 0
        recent = now - _RECENT
        drop_steps(self._record, self._loop, self._keeper(now, self._kept), since)
        self._next_thinning = now + 2 * _RECENT
        older = (
            e.id for e in reversed(self._record.events) if e.loop == self._loop and e.step < recent
        )
        self._undecided = next(older, 0) + 1
