"""The few figures that say whether a run learns. Every view and rule takes them from here."""

import dataclasses
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from gradlab._analysis.columns import telling_marks
from gradlab._analysis.curves import curves_of, ends, joined, length
from gradlab._analysis.loops import by_loop
from gradlab._analysis.memo import once
from gradlab._analysis.terms import loss_name, named_total, naming_stack, stem, terms
from gradlab._support.name_patterns import fold_names
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import NodeId, OptimizerId, ParamId, SiteId
from gradlab._trace.progress import Curve
from gradlab._trace.record import Record

Trend = Literal["falls", "flat", "climbs"]
_ENTRIES_APART = 8  # of one list of terms
_ENOUGH_FOR_A_TREND = 20
_SPREADS = 5  # by which one value must differ from a mean
_SPIKE, _FEW_SPIKES = 20, 3  # times the usual loss; in so many spans
_FLAT = 0.01  # of the loss's size


@dataclass(frozen=True)
class Change:
    """A quantity in the first and the last step in which it was measured."""

    name: str
    first: float
    last: float
    first_step: int
    last_step: int


@dataclass(frozen=True)
class TermChange(Change):
    """One term of a loss, unweighted."""

    averaged: bool  # over its repeats in a pass, such as time steps


@dataclass(frozen=True)
class Loss:
    """All the passes on one line. `start` and `end` are means over a tenth of the finite ones."""

    name: str
    first: float
    last: float
    start: float | None
    end: float | None
    trend: Trend | None  # None if the run is too short to tell
    passes: int
    non_finite: int
    terms: list[TermChange]  # from traced steps


@dataclass(frozen=True)
class Rate:
    """An optimizer's learning rate; with several groups, the highest."""

    optimizer: str
    first: float
    last: float
    low: float
    high: float
    groups: int


@dataclass(frozen=True)
class Clipping:
    """The calls on one line."""

    calls: int
    bites: int
    kept: float | None  # the mean factor of those that bit


@dataclass(frozen=True)
class Tensors:
    """The parameters that one pattern stands for."""

    pattern: str
    tensors: int
    elements: int


@dataclass(frozen=True)
class Vitals:
    """A run at a glance. The field names are JSON keys."""

    losses: list[Loss]
    learning_rates: list[Rate]
    update_ratios: list[Change]  # by optimizer; see `update_ratio`
    clipping: list[Clipping]
    trains: list[Tensors]  # they had a gradient, and an update at a rate above zero
    idle: list[Tensors]  # they require grad, and lack one or the other
    frozen: list[Tensors]


@once
def vitals(record: Record) -> Vitals:
    found = Vitals([], [], [], [], *_parameters(record))
    for loop in by_loop(record):
        updates = [event for event in loop.events if isinstance(event, Step) and event.effective]
        by_optimizer = defaultdict(list)
        for update in updates:
            by_optimizer[update.optimizer].append(update)
        found.losses.extend(_losses(loop))
        for curve in curves_of(loop):
            if curve.kind == "clip":
                found.clipping.append(_clipping(curve))
            elif curve.kind != "loss" and curve.optimizer is not None and curve.spans:
                own = by_optimizer[curve.optimizer]
                found.learning_rates.append(_rate(loop, curve, curve.optimizer, own))
        for key, ratios in update_ratios(loop, updates).items():
            (first_step, first), (last_step, last) = ratios[0], ratios[-1]
            name = "by hand" if key is None else record.optimizers[key].name
            found.update_ratios.append(Change(name, first, last, first_step, last_step))
    return found


def trend(curve: Curve) -> Trend | None:
    """From the first part of the run to the last, beyond its noise."""
    if length(curve) < _ENOUGH_FOR_A_TREND or curve.non_finite:
        return None
    # The tenths are shown beside the word, which must not contradict them.
    found, (start, end) = _direction(curve), ends(curve, 10)
    return "flat" if found == ("falls" if start.mean < end.mean else "climbs") else found


def _direction(curve: Curve) -> Trend | None:
    # A spike is loss-spike's to tell, and would drown any trend in its noise.
    usual = _SPIKE * statistics.median(abs(span.total / span.count) for span in curve.spans)
    limit = max(usual, _SPIKE * abs(curve.first))
    calm = [span for span in curve.spans if span.high <= limit]
    if calm[-1:] == curve.spans[-1:] and len(curve.spans) - len(calm) <= _FEW_SPIKES:
        curve = replace(curve, spans=calm)
    start, end = ends(curve, 3)
    if not math.isfinite(start.spread + end.spread):
        return None
    if abs(end.mean - start.mean) > _FLAT * abs(start.mean) and start.differs_from(end):
        return "falls" if start.mean > end.mean else "climbs"
    # A change that is over in a few steps shows only against the very first value.
    if abs(end.mean - curve.first) > max(_FLAT * abs(curve.first), _SPREADS * end.spread):
        return "falls" if curve.first > end.mean else "climbs"
    return "flat"


def update_ratio(record: Record, step: Step) -> float | None:
    """The step's `typical_ratio`: 0 if nothing moved, and None if that was not measured."""
    return 0.0 if step.measured and not step.moved else typical_ratio(record, step.update_ratios)


def typical_ratio(record: Record, ratios: Mapping[ParamId, float]) -> float | None:
    """|change| / |weight| of the median tensor among those that moved, each counted by its size.

    A mean would be swamped by the biases that start at zero.
    """
    finite = ((ratio, param) for param, ratio in ratios.items() if math.isfinite(ratio))
    sized = [(ratio, math.prod(record.params[param].shape)) for ratio, param in sorted(finite)]
    left = sum(size for _, size in sized) / 2
    return next((ratio for ratio, size in sized if (left := left - size) <= 0), None)


def update_ratios(
    record: Record, updates: Iterable[Step]
) -> dict[OptimizerId | None, list[tuple[int, float]]]:
    """For each optimizer, the steps that were measured and their `update_ratio`."""
    found = defaultdict(list)
    passes = (event for event in record.events if type(event) is Backward and not event.scale)
    bad = (b.id for b in passes if any(s is not None and not s.finite for s in b.grads.values()))
    spoiled = next(bad, math.inf)  # weights that are NaN stay so, which is no update of size 0
    for step in updates:
        if (ratio := update_ratio(record, step)) is not None and (ratio or step.id < spoiled):
            found[step.optimizer].append((step.step, ratio))
    return dict(found)


def loss_label(record: Record, passes: list[Backward]) -> tuple[str, float]:
    """A name for the passes on one line, and the factor that turns their values into that loss's.

    What is differentiated may be the named loss divided by an accumulation count, for instance.
    """
    traced = [backward for backward in passes if len(backward.roots) == 1]
    if not traced:
        return loss_name(record, passes[0]) if passes else "loss", 1.0
    name, factors = loss_name(record, traced[0]), []
    for backward in traced:
        value = _value(record, named_total(record, backward))
        if value and backward.value and math.isfinite(factor := value / backward.value):
            factors.append(factor)
    if not all(math.isclose(factor, factors[0], rel_tol=0.02) for factor in factors):
        return f"{name} (rescaled)", 1.0
    return name, float(f"{factors[0]:.6g}") if factors else 1.0


def _value(record: Record, node: NodeId) -> float | None:
    value = record.nodes[node].evidence.get("curves", record.nodes[node].value)
    return None if value is None else float(value)


@once
def passes_at(record: Record, site: SiteId | None) -> list[Backward]:
    return [
        e for e in record.events if isinstance(e, Backward) and e.site == site and e.accumulates
    ]


def _losses(record: Record) -> Iterator[Loss]:
    """Namesakes are told apart by the lines that compute them, as in the routes."""
    found = [(c.site, _loss(record, c)) for c in curves_of(record) if c.kind == "loss"]
    stacks = [tuple(_computed_at(record, site, loss.name)) for site, loss in found]
    namesakes: dict[str, dict[tuple[SiteId, ...], None]] = defaultdict(dict)
    for (_, loss), stack in zip(found, stacks, strict=True):
        namesakes[loss.name][stack] = None
    marks = {
        (name, stack): mark
        for name, own in namesakes.items()
        if len(own) > 1
        for stack, mark in zip(own, telling_marks(record, [*own]), strict=True)
    }
    for (_, loss), stack in zip(found, stacks, strict=True):
        yield dataclasses.replace(loss, name=loss.name + marks.get((loss.name, stack), ""))


def _computed_at(record: Record, site: SiteId | None, name: str) -> list[SiteId]:
    """For the loss that is backpropagated at this site. If it was never traced, that site's."""
    traced = next((b for b in passes_at(record, site) if len(b.roots) == 1), None)
    made = [] if traced is None else naming_stack(record, named_total(record, traced), name)
    return made or record.stack(site)


def _loss(record: Record, curve: Curve) -> Loss:
    passes = passes_at(record, curve.site)
    name, factor = loss_label(record, passes)
    start, end = (level.mean * factor for level in ends(curve, 10)) if curve.spans else (None, None)
    direction = trend(curve)
    if factor < 0 and direction in ("falls", "climbs"):  # the loss is maximized
        direction = "climbs" if direction == "falls" else "falls"
    first, last = curve.first * factor, curve.last * factor
    parts = _terms(record, [backward for backward in passes if backward.roots])
    return Loss(name, first, last, start, end, direction, length(curve), curve.non_finite, parts)


def _terms(record: Record, traced: list[Backward]) -> list[TermChange]:
    """Those that the first and the last traced pass share, if the loss has several.

    The repeats of one, such as the entries of a long list of time steps, are averaged.
    """
    outer = [terms(record, backward) for backward in traced[:1] + traced[-1:]]
    entries = Counter(map(stem, {term.name for own in outer for term in own}))
    values: list[dict[str, list[float]]] = []
    for own in outer:
        repeats: dict[str, list[float]] = defaultdict(list)
        values.append(repeats)
        for term in own:
            if (value := _value(record, term.node)) is not None:
                listed = stem(term.name)
                repeats[listed if entries[listed] > _ENTRIES_APART else term.name].append(value)
    if not values or len(values[1]) < 2:
        return []
    (first, last), steps = values, (traced[0].step, traced[-1].step)
    shared = {name: (first[name], last[name]) for name in first if name in last}
    return [
        TermChange(name, sum(a) / len(a), sum(b) / len(b), *steps, len(a) > 1 or len(b) > 1)
        for name, (a, b) in shared.items()
    ]


def _rate(record: Record, curve: Curve, key: OptimizerId, own: list[Step]) -> Rate:
    whole = joined(curve.spans)
    groups = max((len(step.evidence.get("learning_rates", ())) for step in own), default=1)
    return Rate(record.optimizers[key].name, curve.first, curve.last, whole.low, whole.high, groups)


def _clipping(curve: Curve) -> Clipping:
    calls, total = length(curve), sum(span.total for span in curve.spans)
    kept = max(0.0, total - (calls - curve.bites)) / curve.bites if curve.bites else None
    return Clipping(calls, curve.bites, kept)


def _parameters(record: Record) -> tuple[list[Tensors], list[Tensors], list[Tensors]]:
    """A tensor of no module counts only if it is stepped, or is a trainable `Parameter`."""
    steps = [e for e in record.events if isinstance(e, Step) and e.effective]
    live = (s for s in steps if set(s.evidence.get("learning_rates", ())) != {0})
    held = {record.params[key].name for key in set().union(*(step.params for step in steps))}
    updated = {record.params[key].name for key in set().union(*(step.params for step in live))}
    given = {key for event in record.events for key, stats in event.grads.items() if stats}
    fed = {record.params[key].name for key in given}
    known = record.by_name(key for key, info in record.params.items() if not info.transient)
    infos = {name: record.params[key] for name, key in known.items()}
    kinds: tuple[list[str], list[str], list[str]] = [], [], []
    for name, info in infos.items():
        if info.module is not None or name in held or (info.trainable and not info.plain):
            kinds[2 if not info.trainable else 0 if name in updated and name in fed else 1].append(
                name
            )
    trains, idle, frozen = (
        [
            Tensors(pattern, len(names), sum(math.prod(infos[name].shape) for name in names))
            for pattern, names in fold_names(kind, infos).items()
        ]
        for kind in kinds
    )
    return trains, idle, frozen
