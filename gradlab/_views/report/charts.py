"""Data for the charts over time, sampled so that the page stays small however long the run."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from gradlab._analysis.replay import replay
from gradlab._support.wording import counted, listing, printable
from gradlab._trace.record import Record
from gradlab._views.layers import HEALTHY_RATIO, Layer, by_layer
from gradlab._views.report.losses import HeatMap

Item = TypeVar("Item")
_STEPS, _SHARE_STEPS = 200, 100
_FEWEST_STEPS = 30  # of shares; to keep that many, modules are left out instead
_POINTS = 30_000  # in one chart, over all its lines


def curves(record: Record) -> dict[str, Any] | None:
    """Each layer's gradient norm and update ratio."""
    steps, layers = [*replay(record)], by_layer(record)
    if not steps or not layers:
        return None
    shown = _chosen(layers, max(4, min(_STEPS, _POINTS // len(layers))))
    return {
        "steps": [steps[index] for index in shown],
        "of": max(record.steps, steps[-1] + 1),
        "healthy": HEALTHY_RATIO,
        "has_frozen": any(not (p.trainable or p.transient) for p in record.params.values()),
        "layers": [
            {
                "name": printable(layer.name),
                "norms": [rounded(layer.norms[index]) for index in shown],
                "ratios": [rounded(layer.ratios[index]) for index in shown],
                "unread": layer.unread,
                "latest": {
                    "norms": _latest(steps, layer.norms),
                    "ratios": _latest(steps, layer.ratios),
                },
            }
            for layer in layers
        ],
    }


def _chosen(layers: list[Layer], room: int) -> list[int]:
    """Evenly spaced steps, and those either side of where a gradient stops, starts or breaks."""
    count = len(layers[0].norms)
    if count <= room:
        return [*range(count)]
    states = [
        [None if n is None else (n > 0, math.isfinite(n)) for n in norms]
        for norms in zip(*(layer.norms for layer in layers), strict=True)
    ]
    turns = [index for index in range(1, count) if states[index] != states[index - 1]]
    edges = {index - side for index in turns[: room // 4] for side in (0, 1)}
    return sorted({*edges, *spread(range(count), room - len(edges))})


def _latest(steps: list[int], values: list[float | None]) -> tuple[int, float | None] | None:
    """The last value, with its step."""
    known = [(step, value) for step, value in zip(steps, values, strict=True) if value is not None]
    return (known[-1][0], rounded(known[-1][1])) if known else None


def shares_over_time(record: Record, heat: HeatMap) -> dict[str, Any] | None:
    samples, terms, pairs = heat.attribution.run.samples, heat.attribution.run.terms, heat.pairs
    if len(samples) < 2 or not terms:
        return None
    room = _POINTS // (len(terms) + len(pairs))
    most = max(1, room // min(len(samples), _FEWEST_STEPS))
    outermost = set(sorted(heat.rows, key=lambda row: row.depth)[:most])
    modules = {"all parameters": tuple(record.params)}
    parts = (row.routes.part for row in heat.rows if row in outermost)
    modules |= {part.name: part.params for part in parts}
    shown = spread(samples, max(2, min(_SHARE_STEPS, room // len(modules))))
    steps_out, modules_out = len(samples) - len(shown), len(heat.rows) - len(outermost)
    omitted = {"attributed step": steps_out, "inner module": modules_out}
    return {
        "steps": [shares.step for shares in shown],
        "left_out": listing([counted(count, noun) for noun, count in omitted.items() if count]),
        "terms": [*map(printable, terms)],
        "pairs": [printable(f"{pair.first} with {pair.second}") for pair in pairs],
        "modules": [
            {
                "name": printable(name),
                "norms": [[rounded(s.norm(term, params)) for s in shown] for term in terms],
                "cosines": [
                    [rounded(s.cosine(pair.first, pair.second, params)) for s in shown]
                    for pair in pairs
                ],
            }
            for name, params in modules.items()
        ],
    }


def spread(items: Sequence[Item], limit: int) -> list[Item]:
    """At most `limit` evenly spaced items, the first and the last among them."""
    if len(items) <= limit:
        return list(items)
    return [items[index * (len(items) - 1) // (limit - 1)] for index in range(limit)]


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.3g}")
