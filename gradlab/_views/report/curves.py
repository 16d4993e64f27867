"""Data for the curves by layer and step."""

import math
from typing import Any

from gradlab._analysis.replay import replay
from gradlab._support.wording import printable
from gradlab._trace.record import Record
from gradlab._views.layers import HEALTHY_RATIO, Layer, by_layer
from gradlab._views.report.sampling import rounded, spread

_STEPS, _POINTS = 200, 30_000  # the second counts layers times steps


def curves(record: Record) -> dict[str, Any] | None:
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
