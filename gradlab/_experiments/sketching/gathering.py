"""Joins the optimizers' parts of a step, and writes the step into the record."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gradlab._experiments.sketching.tensors import (
    BUFFER,
    COPY,
    PARAM,
    Entry,
    Key,
    Tensors,
    total,
)
from gradlab._trace.model import ParamId, SiteId
from gradlab._trace.record import Record
from gradlab._trace.sketches import (
    AFTER,
    GRAD,
    PRODUCT_AFTER,
    WEIGHTS,
    Digests,
    Dropout,
    StepSketch,
    Tap,
    TensorSketch,
)


@dataclass
class Gathered:
    """What has been seen of one step, or of one optimizer's part in it."""

    entries: dict[Key, Entry] = field(default_factory=dict)
    digests: Digests = field(default_factory=Digests)
    settings: dict[str, set[float]] = field(default_factory=dict)
    operations: set[int] = field(default_factory=set)
    losses: list[float] = field(default_factory=list)
    taps: list[Tap] = field(default_factory=list)
    passes: int = 0
    turns: int = 0  # of later optimizers that had passes of their own
    arrivals: int = 0  # the number of the last gradient that came to a tap before the update
    dropouts: list[Dropout] = field(default_factory=list)
    draws: bool = False
    restored: bool = False
    copied_at: SiteId | None = None
    backward: SiteId | None = None
    update: SiteId | None = None

    def join(self, later: "Gathered") -> None:
        """A parameter that two optimizers step goes from the first's weights to the second's."""
        self.turns += bool(later.passes)
        for tap in later.taps:
            tap.turn = self.turns
        for tap in (*self.taps, *later.taps):
            if tap.arrival > self.arrivals:
                tap.grad_turn = self.turns
        self.arrivals = later.arrivals
        for key, entry in later.entries.items():
            entry.turn = self.turns
            if (first := self.entries.setdefault(key, entry)) is not entry and entry.bits[AFTER]:
                first.sums[GRAD] += entry.sums[GRAD]
                first.bits[GRAD] += entry.bits[GRAD]
                first.sums[AFTER], first.bits[AFTER] = entry.sums[AFTER], entry.bits[AFTER]
                first.bits[PRODUCT_AFTER] = 0
        calls = 1 + max((tap.call for tap in self.taps), default=-1)
        for tap in later.taps:
            tap.call += calls
        for name, values in later.settings.items():
            self.settings.setdefault(name, set()).update(values)
        for name in ("data", "batches", "optimizer"):
            setattr(self.digests, name, getattr(self.digests, name) + getattr(later.digests, name))
        self.taps += later.taps
        self.dropouts += later.dropouts
        self.losses += later.losses
        self.operations |= later.operations
        self.passes, self.draws = self.passes + later.passes, self.draws or later.draws


class Writer:
    """Writes the record's `sketches`. A step waits here, as another optimizer may yet join it."""

    def __init__(
        self, record: Record, tensors: Tensors, is_by_tensor: Callable[[int], bool]
    ) -> None:
        self._record, self._tensors, self._is_by_tensor = record, tensors, is_by_tensor
        self._waiting: tuple[int, Gathered] | None = None
        self._latest: dict[ParamId, TensorSketch] = {}
        self._trained: set[Key] = set()

    def add(self, step: int, part: Gathered) -> None:
        if self._waiting and self._waiting[0] == step:
            self._waiting[1].join(part)
            return
        if self._waiting:
            self._store(*self._waiting)
        self._waiting = step, part

    def finish(self, end: Gathered) -> None:
        """`end` has the tensors as the training left them."""
        if self._waiting:
            self._store(*self._waiting)
            if self._record.steps:
                self._store(self._waiting[0] + 1, end, is_end=True)
            self._waiting = None

    def _store(self, number: int, gathered: Gathered, is_end: bool = False) -> None:
        entries, digests, ranks = gathered.entries, gathered.digests, self._record.world_size
        self._trained.update(key for key, e in entries.items() if e.bits[GRAD] or e.bits[AFTER])
        trained = [entry for key, entry in entries.items() if key in self._trained]
        state = [e for key, e in entries.items() if key not in self._trained and key[0] != COPY]
        digests.weights, digests.grads, digests.after = (
            sum(entry.bits[part] for entry in trained) for part in (WEIGHTS, GRAD, AFTER)
        )
        digests.state = sum(entry.bits[WEIGHTS] for entry in state)
        digests.operations = sum(gathered.operations)
        step = self._record.sketches[number] = StepSketch(
            digests=digests,
            trained=total(trained, ranks),
            state=total(state, ranks),
            settings={name: tuple(sorted(found)) for name, found in gathered.settings.items()},
            loss=sum(gathered.losses) if gathered.losses else None,
            passes=gathered.passes,
            draws=gathered.draws,
            restored=gathered.restored,
            backward=gathered.backward,
            update=gathered.update,
            taps=gathered.taps,
            dropouts=gathered.dropouts,
        )
        if copies := [entry for key, entry in entries.items() if key[0] == COPY]:
            step.copies = total(copies, ranks)
            step.copies.start, step.copied_at = len(copies), gathered.copied_at
            step.copied_size = sum(entry.size for entry in copies)
        if self._is_by_tensor(number - is_end):
            self._store_each(step, entries)

    def _store_each(self, step: StepSketch, entries: dict[Key, Entry]) -> None:
        step.new_buffers, self._tensors.new_buffers = self._tensors.new_buffers, {}
        for (kind, key), entry in entries.items():
            param, sketch = ParamId(key), entry.finished()
            if kind == BUFFER:
                step.buffers[key] = sketch
            elif kind == PARAM and self._latest.get(param) == sketch:
                step.repeated.append(param)  # as most experts of a large pool are
            elif kind == PARAM:
                step.params[param] = self._latest[param] = sketch
