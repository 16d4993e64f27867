"""One run as a comparison sees it: steps of named vectors, with the ranks' parts added up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce

import numpy as np
from msgspec.structs import replace

from gradlab._analysis.replay import StepState, by_loop, replay
from gradlab._comparison.result import Incomparable
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import ParamId, SiteId, Stats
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
        ranks = [(record, _with_repeats(record.sketches)) for record in self.records]
        steps = set.intersection(*({*record.sketches} for record in self.records))
        return {
            step: _frame([(record, sketches[step]) for record, sketches in ranks])
            for step in sorted(steps)
        }

    @cached_property
    def normed(self) -> dict[int, Frame]:
        """The steps that the record kept. Each gradient's norm and sum stand in for its sketch."""
        record = by_loop(self.record)[0]
        states = replay(record).values()
        return {state.step: _frame_of_norms(record, state) for state in states if state.updates}

    def passes_in(self, step: int) -> int:
        return sum(isinstance(e, Backward) and e.step == step for e in self.record.events)


def _with_repeats(sketches: dict[int, StepSketch]) -> dict[int, StepSketch]:
    """The steps with an entry for every parameter, in the order of the parameters."""
    latest: dict[ParamId, ParamSketch] = {}
    whole = {}
    for number, step in sorted(sketches.items()):
        latest |= step.params
        params = sorted({*step.params, *step.repeated})
        whole[number] = replace(step, params={param: latest[param] for param in params})
    return whole


def _lasting(record: Record) -> list[ParamId]:
    """The parameters, without the inputs that merely required grad."""
    stepped = {p for event in record.events if isinstance(event, Step) for p in event.params}
    params = record.params.items()
    if sketched := {param for step in record.sketches.values() for param in step.params}:
        return sorted(stepped | sketched)  # nor those that sharding replaced
    return [key for key, info in params if info.owned or not info.plain or key in stepped]


def _frame_of_norms(record: Record, state: StepState) -> Frame:
    """The gradients are those that the updates applied, after any clipping."""
    frame, is_alone = Frame(update=state.updates[-1].site), record.world_size == 1
    for backward in state.passes:
        if backward.id < state.updates[0].id:
            frame.backward = backward.site
            if backward.value is not None and is_alone:
                frame.loss = (frame.loss or 0.0) + backward.value
    for update in state.updates:
        for param in update.params:
            info, stats = record.params[param], state.index.grad_before(update.id, param)
            if stats is not None and stats.unread:
                raise Incomparable(f"the gradient of `{info.name}` could not be read")
            frame.grads[info.name] = _summary(stats, math.prod(info.shape))
            if update.measured and is_alone:
                frame.ratios[info.name] = update.update_ratios.get(param, 0.0)
    return frame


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
    vectors = [np.array(sketch) for sketch in sketches if sketch]
    return reduce(np.add, vectors) if vectors else np.zeros(BUCKETS)


def _joined(taps: list[Tap]) -> Tap:
    """The ranks' gradients are averaged later, so each one's counts for its share."""
    grads = [tap.grad for tap in taps if tap.grad is not None]
    grad = _total(grads, len(taps)) if grads else None
    return replace(taps[0], value=_total([tap.value for tap in taps], 1), grad=grad)


def _total(flows: list[Flow], divisor: int) -> Flow:
    sums = _sum([flow.sketch for flow in flows]) / divisor
    squares = sum(flow.squares for flow in flows) / divisor**2
    return Flow(tuple(sums), squares, sum(flow.count for flow in flows))
