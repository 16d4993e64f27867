"""The few figures that say whether a run learns. Every view and rule takes them from here."""

import dataclasses
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from gradlab._analysis.accumulation import accumulation, divisions
from gradlab._analysis.columns import telling_marks
from gradlab._analysis.curves import curves_of, ends, joined, length
from gradlab._analysis.facts import grouped
from gradlab._analysis.inputs import latecomers, left_over
from gradlab._analysis.memo import once
from gradlab._analysis.replay import by_loop
from gradlab._analysis.terms import loss_name, named_total, naming_stack, stem, terms
from gradlab._support.name_patterns import fold_names
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import NodeId, OptimizerId, Parameter, ParamId, SiteId
from gradlab._trace.progress import UPDATERS, Curve
from gradlab._trace.record import Record

Trend = Literal["falls", "flat", "climbs"]
BY_HAND = "by hand"  # in place of an optimizer's name
_ENTRIES_APART = 8  # of one list of terms
_ENOUGH_FOR_A_TREND = 20
_SPREADS = 5  # by which one value must differ from a mean
_SPIKE, _FEW_SPIKES = 20, 3  # times the usual loss; in so many spans
_STATES = ("trains", "idle", "frozen", "loading", "writing")  # as in `Vitals`
_FLAT = 0.01  # of the loss's size


@dataclass(frozen=True)
class FirstAndLast:
    """A quantity in the first and the last step in which it was measured."""

    name: str
    first: float
    last: float
    first_step: int
    last_step: int


@dataclass(frozen=True)
class TermVitals(FirstAndLast):
    """One term of a loss, unweighted."""

    averaged: bool  # over its repeats in a pass, such as time steps


@dataclass(frozen=True)
class LossVitals:
    """All the passes on one line. `start` and `end` are means over a tenth of the finite ones.

    Where a step's loss is shared out among several passes, the figures are those of whole steps.
    """

    name: str
    first: float
    last: float
    start: float | None
    end: float | None
    trend: Trend | None  # None if the run is too short to tell
    passes: int
    non_finite: int
    terms: list[TermVitals]  # from traced steps
    window: int = 1  # the passes that add up to a step's loss
    divisor: int | None = 1  # of each of those; None if it is a count that may differ between steps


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
class ClipCounts:
    """The clipping calls on one line, and how many of them shrank the gradient (`bites`)."""

    calls: int
    bites: int
    kept: float | None  # the mean factor of those that shrank the gradient


@dataclass(frozen=True)
class Tensors:
    """The parameters that one pattern stands for."""

    pattern: str
    tensors: int
    elements: int


@dataclass(frozen=True)
class Vitals:
    """The figures of one run. The field names are JSON keys."""

    losses: list[LossVitals]
    learning_rates: list[Rate]
    update_ratios: list[FirstAndLast]  # by optimizer; see `update_ratio`
    clipping: list[ClipCounts]
    trains: list[Tensors]  # they had a gradient other than zeros, and an update at a rate above 0
    idle: list[Tensors]  # they require grad, and lack one or the other
    frozen: list[Tensors]
    loaded: list[Tensors]  # in none of those: `load_state_dict` changed them during the training
    written: list[Tensors]  # the same for other code, such as an average that is copied in


@once
def vitals(record: Record) -> Vitals:
    found = Vitals([], [], [], [], *_parameters(record))
    for loop in by_loop(record):
        updates = [event for event in loop.events if isinstance(event, Step) and event.effective]
        groups, updates_by = _counts_of_groups(updates), grouped(updates, lambda u: u.optimizer)
        found.losses.extend(_losses(loop))
        for curve in curves_of(loop):
            if curve.kind == "clip":
                found.clipping.append(_clipping(curve))
            elif curve.kind != "loss" and curve.spans:
                key, whole = curve.optimizer, joined(curve.spans)
                name = curve.updater if key is None else record.optimizers[key].name
                rates = curve.first, curve.last, whole.low, whole.high
                count = groups.get(curve.updater if key is None else key, 1)
                found.learning_rates.append(Rate(name, *rates, count))
        for key, ratios in update_ratios(loop, updates).items():
            (first_step, first), (last_step, last) = ratios[0], ratios[-1]
            names = (name for update in updates_by[key] for name in updater_names(record, update))
            name = " and ".join(dict.fromkeys(names))
            found.update_ratios.append(FirstAndLast(name, first, last, first_step, last_step))
    return found


def _counts_of_groups(updates: list[Step]) -> dict[OptimizerId | str | None, int]:
    """By optimizer, and by the class of each object that updates by hand."""
    counts: dict[OptimizerId | str | None, int] = {}
    for update in updates:
        own = {update.optimizer: update.evidence.get("learning_rates", ())}
        for key, rates in (own | update.evidence.get(UPDATERS, {})).items():
            counts[key] = max(len(rates), counts.get(key, 0))
    return counts


def updater_names(record: Record, update: Step) -> list[str]:
    """Its optimizer's name, or else the classes that were seen to make it, or else `BY_HAND`."""
    if update.optimizer is not None:
        return [record.optimizers[update.optimizer].name]
    return [*update.evidence.get(UPDATERS, ())] or [BY_HAND]


def trend(curve: Curve) -> Trend | None:
    """From the first part of the run to the last, beyond its noise."""
    if length(curve) < _ENOUGH_FOR_A_TREND or curve.non_finite:
        return None
    # The tenths are shown beside the word, which must not contradict them.
    found, (start, end) = _direction(curve), ends(curve, 10)
    return "flat" if found == ("falls" if start.mean < end.mean else "climbs") else found


def _direction(curve: Curve) -> Trend | None:
    # A few spikes are left out, as they would hide any trend. The rule loss-spike reports them.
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

    What is differentiated may be the named loss times a weight, for instance. A division among
    micro-batches is undone, whether it comes before the name or after it.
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
    factor = factors[0] if factors else 1.0
    if parts := accumulation(record, traced):
        totals = (named_total(record, backward) for backward in (traced[0], traced[-1]))
        if parts.divisor is None or any(divisions(record, key, parts.divisor) for key in totals):
            factor *= parts.passes
    return name, float(f"{factor:.6g}")


def _value(record: Record, node: NodeId) -> float | None:
    value = record.nodes[node].evidence.get("curves", record.nodes[node].value)
    return None if value is None else float(value)


@once
def passes_at(record: Record, site: SiteId | None) -> list[Backward]:
    return [
        e for e in record.events if isinstance(e, Backward) and e.site == site and e.accumulates
    ]


def _losses(record: Record) -> Iterator[LossVitals]:
    """Losses of one name are told apart by the lines that compute them, as in the routes."""
    curves = [curve for curve in curves_of(record) if curve.kind == "loss"]
    losses = [_loss(record, curve) for curve in curves]
    namesakes: dict[str, list[list[SiteId]]] = defaultdict(list)
    stacks = [_computed_at(record, c.site, x.name) for c, x in zip(curves, losses, strict=True)]
    for loss, stack in zip(losses, stacks, strict=True):
        if stack not in namesakes[loss.name]:
            namesakes[loss.name].append(stack)
    marks = {name: telling_marks(record, own) for name, own in namesakes.items() if len(own) > 1}
    for loss, stack in zip(losses, stacks, strict=True):
        mark = marks[loss.name][namesakes[loss.name].index(stack)] if loss.name in marks else ""
        yield dataclasses.replace(loss, name=loss.name + mark)


def _computed_at(record: Record, site: SiteId | None, name: str) -> list[SiteId]:
    """The stack that computes the loss of this `backward` call; if never traced, the call's own."""
    traced = next((b for b in passes_at(record, site) if len(b.roots) == 1), None)
    made = [] if traced is None else naming_stack(record, named_total(record, traced), name)
    return made or record.stack(site)


def _loss(record: Record, curve: Curve) -> LossVitals:
    passes = passes_at(record, curve.site)
    name, factor = loss_label(record, passes)
    start, end = (level.mean * factor for level in ends(curve, 10)) if curve.spans else (None, None)
    direction = trend(curve)
    if factor < 0 and direction in ("falls", "climbs"):  # the loss is maximized
        direction = "climbs" if direction == "falls" else "falls"
    first, last = curve.first * factor, curve.last * factor
    parts = _terms(record, [backward for backward in passes if backward.roots])
    loss = LossVitals(
        name, first, last, start, end, direction, length(curve), curve.non_finite, parts
    )
    return _of_whole_steps(record, passes, loss, factor)


def _of_whole_steps(
    record: Record, passes: list[Backward], loss: LossVitals, factor: float
) -> LossVitals:
    """With the first and the last full window in place of single passes, if it is accumulated."""
    shared = accumulation(record, (backward for backward in passes if len(backward.roots) == 1))
    if shared is None:
        return loss
    windows = grouped((b for b in passes if b.value is not None), lambda b: b.step).values()
    full = [[b.value or 0.0 for b in window] for window in windows if len(window) == shared.passes]
    if not full:
        return loss
    first, last = (factor * sum(values) / shared.passes for values in (full[0], full[-1]))
    last = last if math.isfinite(loss.last) else loss.last
    return dataclasses.replace(
        loss, first=first, last=last, window=shared.passes, divisor=shared.divisor
    )


def _terms(record: Record, traced: list[Backward]) -> list[TermVitals]:
    """The terms that the first and the last traced pass share, if the loss has several.

    The repeats of one, such as the entries of a long list of time steps, are averaged.
    """
    if not traced:
        return []
    ends_of_run = [terms(record, traced[0]), terms(record, traced[-1])]
    entries = Counter(map(stem, {term.name for own in ends_of_run for term in own}))
    first: dict[str, list[float]] = defaultdict(list)
    last: dict[str, list[float]] = defaultdict(list)
    for own, values in zip(ends_of_run, (first, last), strict=True):
        for term in own:
            if (value := _value(record, term.node)) is not None:
                listed = stem(term.name)
                values[listed if entries[listed] > _ENTRIES_APART else term.name].append(value)
    if len(last) < 2:
        return []
    steps = traced[0].step, traced[-1].step
    shared = {name: (first[name], last[name]) for name in first if name in last}
    return [
        TermVitals(name, sum(a) / len(a), sum(b) / len(b), *steps, len(a) > 1 or len(b) > 1)
        for name, (a, b) in shared.items()
    ]


def _clipping(curve: Curve) -> ClipCounts:
    calls, total = length(curve), sum(span.total for span in curve.spans)
    kept = max(0.0, total - (calls - curve.bites)) / curve.bites if curve.bites else None
    return ClipCounts(calls, curve.bites, kept)


def model_parameters(record: Record) -> dict[str, Parameter]:
    """By name. A tensor of no module counts only if it is stepped, or a trainable `Parameter`."""
    stepped = record.by_name(set().union(*(e.params for e in record.events if isinstance(e, Step))))
    lasting = {key for key, info in record.params.items() if not info.transient}
    known = record.by_name(lasting - latecomers(record))
    infos = {name: record.params[key] for name, key in known.items()}
    return {
        name: info
        for name, info in infos.items()
        if info.module is not None or name in stepped or (info.trainable and not info.plain)
    }


def _parameters(record: Record) -> list[list[Tensors]]:
    """Those that train, are idle, are frozen, are loaded and are written."""
    steps = (event for event in record.events if isinstance(event, Step) and event.effective)
    at_a_rate = (s.params for s in steps if set(s.evidence.get("learning_rates", ())) != {0})
    updated = record.by_name(set().union(*at_a_rate))
    grads = (item for event in record.events for item in event.grads.items())
    fed = record.by_name(
        {param for param, grad in grads if grad and not grad.zero} - left_over(record)
    )
    infos = model_parameters(record)
    every_name = [info.name for info in record.params.values() if not info.transient]

    def patterns(names: Iterable[str]) -> list[Tensors]:
        return [
            Tensors(pattern, len(own), sum(math.prod(infos[name].shape) for name in own))
            for pattern, own in fold_names(names, every_name).items()
        ]

    def state(name: str) -> str:
        info = infos[name]
        if info.trainable and name in updated and name in fed:
            return "trains"
        if info.updated_by == "loading" or (info.updated_by and name not in fed):
            return info.updated_by
        return "idle" if info.trainable else "frozen"

    names = grouped(infos, state)
    return [patterns(names.get(key, ())) for key in _STATES]
