"""The size of each layer's gradient, keeping None, zero and non-finite apart."""

import math
import sys
from dataclasses import dataclass

from gradlab._trace.model import Grads, ParamId, Stats
from gradlab._trace.record import Record


@dataclass(frozen=True)
class Size:
    """One layer's gradient at one check. Only an ordinary gradient has a norm to draw."""

    label: str
    norm: float | None = None


def layer_of(record: Record, param: ParamId) -> str:
    info = record.params[param]
    return info.name if info.module is None else record.modules[info.module].name


def layer_sizes(record: Record, grads: Grads) -> dict[str, Size]:
    layers: dict[str, list[Stats | None]] = {}
    for param in record.by_name(grads).values():
        layers.setdefault(layer_of(record, param), []).append(grads[param])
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
