"""Losses, gradient norms and update ratios over the steps that a trace holds, in one pass."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gradlab._analysis.inputs import mere_inputs
from gradlab._analysis.loops import by_loop
from gradlab._analysis.shares import attributed_steps
from gradlab._analysis.vitals import loss_label, passes_at
from gradlab._trace.events import Backward, Event, Step
from gradlab._trace.model import Grads, ParamId, SiteId, joint_norm
from gradlab._trace.record import Record
from gradlab._views.sizes import layer_of

HEALTHY_RATIO = 1e-3  # the usual rule of thumb for |change| / |weight|


@dataclass
class Moment:
    """The gradients and update ratios of one step."""

    step: int
    grads: Grads = field(default_factory=dict)  # at Check3
    ratios: dict[ParamId, float] = field(default_factory=dict)
    measured: set[ParamId] = field(default_factory=set)  # compared before and after their update
    values: list[tuple[SiteId | None, float]] = field(default_factory=list)  # of its passes

    @property
    def params(self) -> set[ParamId]:
        return self.grads.keys() | self.ratios.keys()

    def ratio(self, param: ParamId) -> float | None:
        """Zero for a weight that had a gradient and was seen not to move."""
        stats = self.grads.get(param)
        stood = param in self.measured and stats is not None and math.isfinite(stats.norm)
        return self.ratios.get(param, 0.0 if stood else None)

    def losses(self, labels: Mapping[SiteId | None, tuple[str, float]]) -> dict[str, float]:
        """The mean of each loss over the step's passes, by key. See `loss_label`."""
        values = defaultdict(list)
        for site, value in self.values:
            name, factor = labels[site]
            values[f"loss/{name}"].append(value * factor)
        return {key: sum(own) / len(own) for key, own in values.items()}


@dataclass(frozen=True)
class Layer:
    """One value for each moment: None where there was no gradient, or no measured update."""

    name: str
    norms: list[float | None]
    ratios: list[float | None]
    unread: bool  # its latest gradient is there, but could not be read


def history(record: Record) -> list[Moment]:
    """In order. Where several loops ran at once, a moment has the step of that number of each."""
    moments: dict[int, Moment] = {}
    for moment in (m for loop in by_loop(record) for m in replay(record, loop.events, {})):
        joined = moments.setdefault(moment.step, moment)
        if joined is not moment:
            joined.grads |= moment.grads
            joined.ratios |= moment.ratios
            joined.measured |= moment.measured
            joined.values += moment.values
    return [moments[step] for step in sorted(moments)]


def replay(record: Record, events: Iterable[Event], before: Grads) -> list[Moment]:
    """A parameter leaves once a namesake has a gradient: it would keep its last one for ever."""
    moments: dict[int, Moment] = {}
    holders = record.by_name(before)
    current = {param: before[param] for param in holders.values()}
    after_backward: Grads = {}
    applied: set[ParamId] = set()
    for event in events:
        for param, stats in event.grads.items():
            name = record.params[param].name
            if param not in current:
                if name in holders and stats is None and holders[name] > param:
                    continue
                current.pop(holders.get(name, param), None)
                holders[name] = param
            current[param] = stats
        backward = isinstance(event, Backward) and event.accumulates
        if not backward and not (isinstance(event, Step) and event.effective):
            continue
        if begins := event.step not in moments:
            moments[event.step] = Moment(event.step)
            applied.clear()
        moment = moments[event.step]
        if backward:
            after_backward = dict(current)
            if isinstance(event, Backward) and event.value is not None:
                moment.values.append((event.site, event.value))
        # What an optimizer has applied stands, whatever another's backward pass adds later.
        if backward or begins:
            moment.grads.update(item for item in after_backward.items() if item[0] not in applied)
        if isinstance(event, Step):
            applied.update(event.params)
            moment.ratios.update(event.update_ratios)
            moment.measured.update(event.params if event.measured else ())
    return list(moments.values())


def history_records(record: Record) -> list[dict[str, object]]:
    lasting = {key for key, info in record.params.items() if not info.transient}
    newest = record.by_name(lasting)
    moments = history(record)
    sites = dict.fromkeys(site for moment in moments for site, _ in moment.values)
    labels = {site: loss_label(record, passes_at(record, site)) for site in sites}
    losses = {moment.step: moment.losses(labels) for moment in moments}
    shares = {split.step: split for split in attributed_steps(record)}
    # Every record has every key.
    columns = dict.fromkeys(key for own in losses.values() for key in own)
    terms = dict.fromkeys(term for split in shares.values() for term in split.terms)
    return [
        {
            "step": moment.step,
            "layer": layer_of(record, key),
            "parameter": name,
            "norm": joint_norm([stats]) if (stats := moment.grads.get(key)) else None,
            "update_ratio": moment.ratios.get(key),
            **(columns | losses[moment.step]),
            **{
                f"share/{term}": shares[moment.step].share(term, [key])
                if moment.step in shares
                else None
                for term in terms
            },
        }
        for moment in moments
        for name, key in (newest | record.by_name(lasting & moment.params)).items()
    ]


def by_layer(record: Record, moments: list[Moment]) -> list[Layer]:
    """A layer's ratio is its largest parameter's: a bias that starts at zero would swamp it."""
    members: dict[str, list[ParamId]] = {}
    inputs = mere_inputs(record)
    for key, info in sorted(record.params.items()):
        if info.trainable and key not in inputs:
            members.setdefault(layer_of(record, key), []).append(key)
    trained = set().union(*members.values())
    # An older namesake may still have the gradient that it was dropped with.
    present = [record.by_name(trained & moment.params) for moment in moments]
    layers = []
    for name, params in members.items():
        names = record.by_name(params)
        largest = max((record.params[key] for key in params), key=lambda p: math.prod(p.shape)).name
        norms, ratios, unread = [], [], False
        for moment, held in zip(moments, present, strict=True):
            newest = {own: held[own] for own in names if own in held}
            parts = [stats for key in newest.values() if (stats := moment.grads.get(key))]
            norms.append(joint_norm(parts) if parts else None)
            unread = any(stats.unread for stats in parts)
            ratios.append(moment.ratio(newest[largest]) if largest in newest else None)
        layers.append(Layer(name, norms, ratios, unread))
    return layers
