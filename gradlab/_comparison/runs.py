"""One run as a comparison sees it: each step as arrays, with the ranks' parts added up."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gradlab._comparison.result import Row
from gradlab._trace.events import Step
from gradlab._trace.model import ParamId, SiteId
from gradlab._trace.record import COMPILED_REGION, Record
from gradlab._trace.sketches import (
    AFTER,
    BUCKETS,
    GRAD,
    PARTS,
    PRODUCT,
    PRODUCT_AFTER,
    WEIGHTS,
    Flow,
    Precision,
    StepSketch,
    Tap,
    TensorSketch,
    coarsest,
)

# The module's name, then the tap's call, side and position.
TapKey = tuple[str, int, str, str]
_ABSENT = TensorSketch(0, 0.0, (0,) * len(PARTS), bytes(8 * len(PARTS) * BUCKETS))
Holders = dict[int, TensorSketch]  # by rank


@dataclass
class Frame:
    """One step, by row and then by part. A gradient that is None counts as zero."""

    sums: np.ndarray
    bits: np.ndarray  # 0 for a part that was not taken
    units: np.ndarray
    loss: float | None = None
    backward: SiteId | None = None
    update: SiteId | None = None
    turns: np.ndarray | None = None  # if optimizers took turns, each with passes of its own

    def has(self, part: int) -> np.ndarray:
        return self.bits[:, part] != 0

    def leading_to(self, following: "Frame") -> "Frame":
        """With the following step's weights as those after its update."""
        sums, bits = self.sums.copy(), self.bits.copy()
        sums[:, AFTER], bits[:, PRODUCT_AFTER] = following.weights, 0
        return dataclasses.replace(self, sums=sums, bits=bits)

    @property
    def weights(self) -> np.ndarray:
        return self.sums[:, WEIGHTS]

    @property
    def grads(self) -> np.ndarray:
        return self.sums[:, GRAD]

    @property
    def after(self) -> np.ndarray:
        return self.sums[:, AFTER]

    @property
    def moves(self) -> np.ndarray:
        return self.after - self.weights

    @property
    def pushes(self) -> np.ndarray:
        """The update times the gradient, element by element."""
        return self.sums[:, PRODUCT_AFTER] - self.sums[:, PRODUCT]


class Run:
    """The records of a run's ranks, in order."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records, self.record = records, records[0]
        self.params = {
            record.params[param].name: record.params[param]
            for record in reversed(records)
            for param in _lasting(record)
        }
        self._buffer_names: list[dict[int, str]] = [{} for _ in records]
        self.buffers: dict[str, tuple[int, ...]] = {}  # their shapes
        for record, names in zip(records, self._buffer_names, strict=True):
            for step in record.sketches.values():
                for key, buffer in step.new_buffers.items():
                    names[key] = f"{record.modules[buffer.module].name}.{buffer.attribute}"
                    self.buffers.setdefault(names[key], buffer.shape)

    @cached_property
    def has_sketches(self) -> bool:
        whole = len(self.records) >= self.record.world_size
        return whole and all(r.sketches and "sketches" not in r.missed for r in self.records)

    @cached_property
    def stored(self) -> Precision:
        return coarsest(*(info.dtype for info in self.params.values())) or "float32"

    @cached_property
    def precision(self) -> Precision:
        return coarsest(self.stored, *(record.precision for record in self.records)) or "float32"

    @property
    def is_compiled(self) -> bool:
        return COMPILED_REGION in self.record.unseen

    @cached_property
    def sketched(self) -> list[int]:
        """The steps that every rank has, and then the end."""
        return sorted(set.intersection(*({*record.sketches} for record in self.records)))

    def on_ranks(self, step: int) -> list[StepSketch]:
        return [record.sketches[step] for record in self.records]

    def of_rank(self, rank: int) -> Record:
        return self.records[rank % len(self.records)]

    def parts_in(self, step: int) -> int:
        """Into how many the step's batch was split, by micro-batches and ranks."""
        return sum(own.passes for own in self.on_ranks(step))

    @cached_property
    def tensors(self) -> dict[int, dict[str, Holders]]:
        """By name, for the steps that were sketched tensor by tensor."""
        found: dict[int, dict[str, Holders]] = defaultdict(lambda: defaultdict(dict))
        for rank, record in enumerate(self.records):
            latest: dict[ParamId, TensorSketch] = {}
            for number, step in sorted(record.sketches.items()):
                latest |= step.params
                for param in sorted((*step.params, *step.repeated)):
                    found[number][record.params[param].name][rank] = latest[param]
                for key, sketch in step.buffers.items():
                    found[number][self._buffer_names[rank][key]][rank] = sketch
        return dict(found)

    @cached_property
    def unlike_replicas(self) -> dict[str, set[int]]:
        """For each tensor, the ranks that at some step hold another than the first rank does."""
        found = defaultdict(set)
        for step in self.tensors.values() if len(self.records) > 1 else ():
            for name, holders in step.items():
                first: dict[int, TensorSketch] = {}
                for rank, own in holders.items():
                    if first.setdefault(own.start, own).bits != own.bits:
                        found[name].add(rank)
        return dict(found)

    def frame(self, step: int, rows: list[Row], is_a: bool) -> Frame:
        steps, tensors, parts = self.on_ranks(step), self.tensors.get(step, {}), []
        for row in rows:
            if row.kind in ("param", "buffer"):
                parts.append(_whole(tensors.get(row.in_a if is_a else row.name, {}), row.rank))
            else:
                parts.append(_sum([getattr(own, row.kind) or _ABSENT for own in steps]))
        sums = np.frombuffer(b"".join(part.sums for part in parts))
        losses = [own.loss for own in steps if own.loss is not None]
        return Frame(
            sums.reshape(len(rows), len(PARTS), BUCKETS),
            np.array([part.bits for part in parts]),
            np.array([part.unit for part in parts]),
            sum(losses) / len(losses) if losses else None,
            steps[0].backward,
            steps[0].update,
            np.array(turns) if any(turns := [part.turn for part in parts]) else None,
        )

    def taps(self, step: int, rank: int | None = None) -> dict[TapKey, Tap]:
        """One rank's, or else those of all together, with the first rank's sites and nodes."""
        taps: dict[TapKey, list[Tap]] = {}
        records = self.records if rank is None else [self.of_rank(rank)]
        for record in records:
            for tap in record.sketches[step].taps if step in record.sketches else ():
                key: TapKey = record.modules[tap.module].name, tap.call, tap.side, tap.position
                if record is records[0] or key in taps:
                    taps.setdefault(key, []).append(tap)
        return {key: _joined(same) for key, same in taps.items()}


class Pair(NamedTuple):
    """Two runs. B's first step is A's `first_step`, and all steps go by A's numbers."""

    a: Run
    b: Run
    first_step: int = 0

    @property
    def precision(self) -> Precision:
        return coarsest(self.a.precision, self.b.precision) or "float32"

    @property
    def steps(self) -> list[int]:
        """Those that both have sketched, and their end if they end together."""
        theirs = {step + self.first_step for step in self.b.sketched}
        ends = self.a.record.steps, self.b.record.steps + self.first_step
        together = ends[0] == ends[1] and self.a.record.stopped_early == self.b.record.stopped_early
        last = max(0, min(ends) - (not together))
        return [step for step in self.a.sketched if step in theirs and step <= last]

    def first_ranks(self, step: int) -> tuple[StepSketch, StepSketch]:
        return self.a.record.sketches[step], self.b.record.sketches[step - self.first_step]

    def frames(self, step: int, rows: list[Row]) -> tuple[Frame, Frame]:
        return self.a.frame(step, rows, True), self.b.frame(step - self.first_step, rows, False)

    def is_by_tensor(self, step: int) -> bool:
        return step in self.a.tensors and step - self.first_step in self.b.tensors

    def same(self, step: int, *digests: str) -> bool:
        """Whether these are equal on every rank."""
        ours, theirs = self.a.on_ranks(step), self.b.on_ranks(step - self.first_step)
        return all(
            getattr(ours[rank % len(ours)].digests, name)
            == getattr(theirs[rank % len(theirs)].digests, name)
            for rank in range(max(len(ours), len(theirs)))
            for name in digests
        )

    def same_data(self, step: int) -> bool:
        runs = (self.a, step), (self.b, step - self.first_step)
        totals = (sum(own.digests.data for own in run.on_ranks(n)) % 2**32 for run, n in runs)
        return len({*totals}) == 1

    def settings_apart(self, step: int) -> dict[str, tuple[tuple[float, ...], ...]]:
        """The optimizers' settings that differ, with A's values and B's."""
        if not (self.a.has_sketches and self.b.has_sketches):
            return {}
        ours, theirs = self.first_ranks(step)
        both = (
            (k, v, theirs.settings[k]) for k, v in ours.settings.items() if k in theirs.settings
        )
        return {name: (first, second) for name, first, second in both if first != second}


def _lasting(record: Record) -> list[ParamId]:
    """The parameters, without the inputs that merely required grad."""
    stepped = {p for event in record.events if isinstance(event, Step) for p in event.params}
    params = record.params.items()
    if sketched := {param for step in record.sketches.values() for param in step.params}:
        return sorted(stepped | sketched)  # nor those that sharding replaced
    return [key for key, info in params if info.owned or not info.plain or key in stepped]


def _whole(holders: Holders, rank: int) -> TensorSketch:
    """Replicas have the same start. The first stands for all, unless this rank has its own."""
    if len(holders) < 2:
        return next(iter(holders.values()), _ABSENT)
    shards = {own.start: own for own in reversed(holders.values())}
    if rank in holders:
        shards[holders[rank].start] = holders[rank]
    return _sum([*shards.values()])


def _sum(parts: list[TensorSketch]) -> TensorSketch:
    if len(parts) == 1:
        return parts[0]
    sums = np.sum([np.frombuffer(part.sums) for part in parts], axis=0)
    bits = tuple(map(sum, zip(*(part.bits for part in parts), strict=True)))
    return replace(parts[0], bits=bits, sums=sums.tobytes())


def _joined(taps: list[Tap]) -> Tap:
    """The ranks' gradients are averaged later, so each one's counts for its share."""
    if len(taps) == 1:
        return taps[0]
    grads = [tap.grad for tap in taps if tap.grad]
    joined = replace(taps[0], value=reduce(add, (tap.value for tap in taps)), grad=None)
    joined.calls = sum(tap.calls for tap in taps)
    joined.width *= len({tap.width for tap in taps}) == 1
    for rows in ("live", "scored"):
        flows = [getattr(tap, rows) for tap in taps]
        setattr(joined, rows, reduce(add, flows) if all(flows) else None)
    if grads:
        grad, ranks = reduce(add, grads), len(taps)
        joined.grad = Flow(
            tuple(x / ranks for x in grad.sketch), grad.squares / ranks**2, grad.count
        )
    return joined
