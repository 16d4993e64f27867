"""Gradient sizes and update ratios by layer: at one check, and over the steps."""

import math
import sys
from collections import defaultdict
from dataclasses import dataclass, field

from gradlab._analysis.inputs import mere_inputs
from gradlab._analysis.replay import StepState, replay
from gradlab._trace.model import Grads, ParamId, Stats, joint_norm
from gradlab._trace.record import Record

HEALTHY_RATIO = 1e-3  # the usual rule of thumb for |change| / |weight|


@dataclass(frozen=True)
class Size:
    """One layer's gradient at one check. None, zero and non-finite ones have no norm to draw."""

    label: str
    norm: float | None = None


@dataclass
class Layer:
    """One value for each kept step: None where there was no gradient, or no measured update."""

    name: str
    norms: list[float | None] = field(default_factory=list)
    ratios: list[float | None] = field(default_factory=list)
    unread: bool = False  # its latest gradient is there, but could not be read


def layer_of(record: Record, param: ParamId) -> str:
    info = record.params[param]
    return info.name if info.module is None else record.modules[info.module].name


def layer_sizes(record: Record, grads: Grads) -> dict[str, Size]:
    layers = defaultdict(list)
    for param in record.by_name(grads).values():
        layers[layer_of(record, param)].append(grads[param])
    return {layer: _size(members) for layer, members in layers.items()}


def _size(members: list[Stats | None]) -> Size:
    present = [stats for stats in members if stats is not None]
    if not present:
        return Size("None")
    missing = len(members) - len(present)
    note = f" ({missing} of {len(members)} None)" if missing else ""
    if not all(stats.finite for stats in present):
        return Size("NaN or Inf" + note)
    if any(stats.unread for stats in present):
        return Size("not read" + note)
    if all(stats.zero for stats in present):
        return Size("all zero" + note)
    # At the ends of float64's range a norm overflows or underflows though the values do not.
    norm = min(math.hypot(*(max(s.norm, s.absmax) for s in present)), sys.float_info.max)
    return Size(f"{norm:.3g}{note}", norm)


def by_layer(record: Record) -> list[Layer]:
    """A layer's ratio is its largest parameter's: a bias that starts at zero would swamp it."""
    sizes: dict[str, dict[str, int]] = defaultdict(dict)
    inputs, states = mere_inputs(record), replay(record).values()
    for key, info in sorted(record.params.items()):
        if info.trainable and key not in inputs:
            sizes[layer_of(record, key)][info.name] = math.prod(info.shape)
    layers = []
    for name, members in sizes.items():
        layer, largest = Layer(name), max(members, key=members.__getitem__)
        for state in states:
            params = [state.params[member] for member in members if member in state.params]
            grads = [stats for param in params if (stats := state.grads.get(param))]
            layer.norms.append(joint_norm(grads) if grads else None)
            layer.ratios.append(_ratio(state, largest))
            layer.unread = any(stats.unread for stats in grads)
        layers.append(layer)
    return layers


def _ratio(state: StepState, name: str) -> float | None:
    """Zero for a weight that had a gradient and was seen not to move."""
    if (param := state.params.get(name)) is None:
        return None
    stats = state.grads.get(param)
    stood_still = param in state.measured and stats is not None and math.isfinite(stats.norm)
    return state.ratios.get(param, 0.0 if stood_still else None)
