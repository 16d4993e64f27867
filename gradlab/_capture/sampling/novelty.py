"""Remembers what the steps of one training loop have shown, and so which are worth keeping.

Working that out can wait. Steps whose structure is familiar wait until there are several, which is
much cheaper than one at a time, and spares a device its syncs.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from gradlab._capture.hooks import HookTable, Individual, KeepOnly, Peak
from gradlab._capture.measure.readings import Readings
from gradlab._trace.events import Backward, Clip, Event, Step, Unscale, ZeroGrad

LEARNING_RATES = "learning_rates"  # the key of a step's `evidence`
SIGHTINGS = 5  # of each key are kept: no rule asks for more before it believes in a pattern
STEPS_AT_ONCE = 32
_MOST_STRUCTURES = 4096
_PEAKS = 64
_SETTLED = 3  # steps in a row with another count of operations, before that is news
_SETTLED_IF_VARYING = 12  # the same where it has had more than a few, as with sequence lengths
_FEW_COUNTS = 4

# What each call of the loop adds to its step's structure. No size of a tensor is among it.
_STRUCTURE: dict[type[Event], Callable[[Any], Hashable]] = {
    Backward: lambda e: (e.site, e.outline, e.reduced_axes, e.in_eval, e.error, *e.evidence),
    Step: lambda e: (e.site, e.optimizer, e.effective, e.scaled, _has_zero_rate(e)),
    # A clearing by hand has a line only when it is traced.
    ZeroGrad: lambda e: (e.by, e.effective) if e.by == "hand" else (e.site, e.params[:1]),
    Clip: lambda e: ("clip", e.site, bool(e.params)),
    Unscale: lambda e: ("unscale", e.site),
}


@dataclass(slots=True)
class _Structure:
    """How often a structure was seen, and how many operations its forward passes had."""

    count: int = 0
    operations: int = 0
    streak: int = 0  # of steps that had just that many
    counts: set[int] = field(default_factory=set)  # the first few that differed
    traced_counts: set[int] = field(default_factory=set)


@dataclass(slots=True)
class News:
    """What the interpreted steps showed."""

    wants_tracing: bool = False  # something was seen for the first time
    rare_steps: set[int] = field(default_factory=set)
    # The passes in steps of a structure that is still rare, each with its step.
    rare_passes: list[tuple[int, Backward]] = field(default_factory=list)


class Novelty:
    """Collects events, and interprets them when a step is unusual or enough have gathered.

    A step with no fresh key can be dropped, and a rule that asks whether something happened, or
    happened a few times, still gets the right answer.
    """

    def __init__(self, hooks: HookTable, readings: Readings) -> None:
        self.events: list[Event] = []  # of the step that is running
        self.unusual = False  # a waiting step is of a rare structure, or has an odd gradient
        self.peak_steps: dict[Hashable, list[int]] = {}
        self.rare_steps: set[int] = set()  # those with a rare key that is no `Individual`
        self._on_event, self._readings = hooks.on_event, readings
        self._waiting: list[tuple[list[Event], list[Hashable]]] = []  # each with its own keys
        self._structures: dict[int, _Structure] = {}  # by the hash of the structure
        self._last_call: Hashable = None
        self._sightings: dict[Hashable, int] = {}
        self._highest: dict[Hashable, float] = {}
        self._news = News()

    @property
    def is_due(self) -> bool:
        return self.unusual or len(self._waiting) >= STEPS_AT_ONCE

    def end_step(self, step: int) -> None:
        """Look the step's structure up. It needs no number that a device has yet to give."""
        events, self.events = self.events, []
        calls, passes, operations = [self._last_call], [], 0
        for event in events:
            if structure_of := _STRUCTURE.get(type(event)):
                calls.append(structure_of(event))
            if type(event) is Backward:
                passes.append(event)
                operations += event.operations
        self._last_call = calls[-1]
        reached = len(passes[-1].reached) if passes else 0
        structure = hash((*calls, len(events), reached))
        known = self._structures.get(structure) or self._add(structure)
        known.count += 1
        keys: list[Hashable] = []
        if known.count <= SIGHTINGS:
            self.unusual = True
            # A call that is skipped or misplaced shows as two that never met before.
            keys += map(Individual, pairwise(calls))
            self._news.rare_passes += [(step, backward) for backward in passes]
        if passes and _has_resized(known, operations, passes[-1].traced):
            self.unusual = True
            keys.append(("operations", passes[-1].site, operations))
            if type(last := events[-1]) is Step:
                last.resized = True
        if events:
            self._waiting.append((events, keys))

    def interpret(self) -> News:
        """Show the waiting events, complete with their numbers, to the `on_event` hooks."""
        self._readings.fetch()
        waiting, self._waiting, self.unusual = self._waiting, [], False
        for events, keys in waiting:
            for event in events:
                for hook in self._on_event.get(type(event), ()):
                    keys += hook(event) or ()
            for key in keys:
                self._count(key, events[-1].step)
        news, self._news = self._news, News()
        return news

    def forget_individuals(self) -> None:
        """Most of them are gone. The keys of the others will count as new once more."""
        self._sightings = {k: n for k, n in self._sightings.items() if not _is_individual(k)}

    def _add(self, structure: int) -> _Structure:
        if len(self._structures) >= _MOST_STRUCTURES:
            self._structures.clear()
        return self._structures.setdefault(structure, _Structure())

    def _count(self, key: Hashable, step: int) -> None:
        if type(key) is Peak:
            if key.value > self._highest.get(key.key, 0.0):
                self._highest[key.key] = key.value
                # A value that keeps climbing is remembered ever more coarsely, but at its top.
                steps = self.peak_steps.setdefault(key.key, [])
                steps[:] = [*(steps[::2] if len(steps) >= _PEAKS else steps), step]
        elif (count := self._sightings.get(key, 0)) < SIGHTINGS:
            self._sightings[key] = count + 1
            self._news.rare_steps.add(step)
            self._news.wants_tracing |= count == 0 and type(key) is not KeepOnly
            if not _is_individual(key):
                self.rare_steps.add(step)


def _has_zero_rate(update: Step) -> bool:
    return 0 in update.evidence.get(LEARNING_RATES, ())


def _has_resized(known: _Structure, operations: int, traced: bool) -> bool:
    """Whether the count of autograd nodes has just settled on one that no traced step had.

    An added softmax, a dropped `detach` or a loss that nothing uses changes only this count.
    """
    known.streak = known.streak + 1 if operations == known.operations else 1
    known.operations = operations
    varies = len(known.counts) > _FEW_COUNTS
    if not varies:
        known.counts.add(operations)
    if traced:
        known.traced_counts.add(operations)
    settled = known.streak == (_SETTLED_IF_VARYING if varies else _SETTLED)
    return settled and bool(known.traced_counts) and operations not in known.traced_counts


def _is_individual(key: Hashable) -> bool:
    return type(key.key if type(key) is KeepOnly else key) is Individual
