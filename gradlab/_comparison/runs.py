"""One run as a comparison sees it: steps of named vectors, with the ranks' parts added up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from gradlab._comparison.result import Incomparable
from gradlab._trace.events import Backward, Gap, Step
from gradlab._trace.model import Grads, ParamId, SiteId, Stats
from gradlab._trace.record import Record
from gradlab._trace.sketches import BUCKETS, Flow, ParamSketch, Sketch, StepSketch, Tap

Vector = np.ndarray
Vectors = dict[str, Vector]
# The module's name, then the tap's call, side and position.
TapKey = tuple[str, int, str, int]


@dataclass
class Frame:
    """One step, by parameter name. A gradient that is None counts as zero."""

    grads: Vectors = field(default_factory=dict)
    weights: Vectors = field(default_factory=dict)
    after: Vectors = field(default_factory=dict)
    products: Vectors = field(default_factory=dict)  # the weights times the gradient
    pushes: Vectors = field(default_factory=dict)  # the update times the gradient
    ratios: dict[str, float] = field(default_factory=dict)  # |update| / |weights|, without sketches
    bits: dict[str, tuple[int, ...]] = field(default_factory=dict)
    taps: dict[TapKey, Tap] = field(default_factory=dict)
    loss: float | None = None
    backward: SiteId | None = None
    update: SiteId | None = None
    random: tuple[int, ...] = ()


class Run:
    """The records of a run's ranks. Sites and nodes are those of the first."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records, self.record = records, records[0]
        self.params = {
            record.params[param].name: record.params[param]
            for record in reversed(records)
            for param in _lasting(record)
        }

    @property
    def has_sketches(self) -> bool:
        whole = len(self.records) >= self.record.world_size
        return whole and all(r.sketches and "sketches" not in r.missed for r in self.records)

    @cached_property
    def sketched(self) -> dict[int, Frame]:
        steps = set.intersection(*({*record.sketches} for record in self.records))
        return {
            step: _frame([(record, record.sketches[step]) for record in self.records])
            for step in sorted(steps)
        }

    @cached_property
    def normed(self) -> dict[int, Frame]:
        """The steps that the record kept, with each gradient's norm and sum for its sketch."""
        record, frames, frame = self.record, dict[int, Frame](), Frame()
        grads: Grads = {}
        for event in (event for event in record.events if not event.loop):
            if isinstance(event, Gap):
                frame = Frame()
            elif isinstance(event, Backward) and event.accumulates:
                frame.backward = event.site
                if event.value is not None and record.world_size == 1:
                    frame.loss = (frame.loss or 0.0) + event.value
            elif isinstance(event, Step) and event.effective:
                step, frame = frames.setdefault(event.step, frame), Frame()
                step.update = event.site
                for param in event.params:
                    info = record.params[param]
                    if (stats := grads.get(param)) is not None and stats.unread:
                        raise Incomparable(f"the gradient of `{info.name}` could not be read")
                    step.grads[info.name] = _summary(stats, math.prod(info.shape))
                    if event.measured and record.world_size == 1:
                        step.ratios[info.name] = event.update_ratios.get(param, 0.0)
            grads.update(event.grads)
        return frames

    def count(self, kind: type, step: int) -> int:
        return sum(type(e) is kind and e.step == step for e in self.record.events)


def _lasting(record: Record) -> list[ParamId]:
    """The parameters, without the inputs that merely required grad."""
    stepped = {p for event in record.events if isinstance(event, Step) for p in event.params}
    params = record.params.items()
    if sketched := {param for step in record.sketches.values() for param in step.params}:
        return sorted(stepped | sketched)  # nor those that sharding replaced
    return [key for key, info in params if info.owned or not info.plain or key in stepped]


def _summary(stats: Stats | None, size: int) -> Vector:
    """The sum is scaled so that it is never larger than the norm."""
    if stats is None:
        return np.zeros(2)
    return np.array([stats.norm] if stats.brief else [stats.norm, stats.sum / max(1, size) ** 0.5])


def _frame(ranks: list[tuple[Record, StepSketch]]) -> Frame:
    first = ranks[0][1]
    frame = Frame(backward=first.backward, update=first.update, random=first.random)
    losses = [step.loss for _, step in ranks if step.loss is not None]
    frame.loss = sum(losses) / len(losses) if losses else None
    shards: dict[str, dict[int, ParamSketch]] = {}
    taps: dict[TapKey, list[Tap]] = {}
    for record, step in ranks:
        for param, part in step.params.items():
            # Replicas have the same start, and the first stands for all.
            shards.setdefault(record.params[param].name, {}).setdefault(part.start, part)
        for tap in step.taps:
            key: TapKey = record.modules[tap.module].name, tap.call, tap.side, tap.position
            if step is first or key in taps:
                taps.setdefault(key, []).append(tap)
    for name, by_start in shards.items():
        parts = [*by_start.values()]
        frame.weights[name] = _sum([part.weights for part in parts])
        frame.grads[name] = _sum([part.grad for part in parts])
        frame.bits[name] = tuple(map(sum, zip(*(part.bits for part in parts), strict=True)))
        if all(part.after for part in parts):
            frame.after[name] = _sum([part.after for part in parts])
        if all(part.product_after for part in parts):
            frame.products[name] = _sum([part.product for part in parts])
            frame.pushes[name] = _sum([p.product_after for p in parts]) - frame.products[name]
    frame.taps = {k: _joined(same) for k, same in taps.items() if len({t.width for t in same}) == 1}
    return frame


def _sum(sketches: list[Sketch]) -> Vector:
    return sum((np.array(sketch) for sketch in sketches if sketch), np.zeros(BUCKETS))


def _joined(taps: list[Tap]) -> Tap:
    """The ranks' gradients are averaged later, so each one's counts for its share."""
    grads = [tap.grad for tap in taps if tap.grad is not None]
    grad = _total(grads, len(taps)) if grads else None
    return replace(taps[0], value=_total([tap.value for tap in taps], 1), grad=grad)


def _total(flows: list[Flow], divisor: int) -> Flow:
    sums = _sum([flow.sketch for flow in flows]) / divisor
    squares = sum(flow.squares for flow in flows) / divisor**2
    return Flow(tuple(sums), squares, sum(flow.count for flow in flows))
