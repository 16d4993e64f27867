"""Matplotlib figures. They avoid pyplot, mathtext and automatic layout, which are slow to start."""

import io
import math
import sys
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gradlab._trace.checks import CHECKS, grads_at
from gradlab._trace.model import Grads, Stats
from gradlab._trace.record import Record

_BAR = "#89CBF0"
_WORDS = {"None": "#767676", "all zero": "#005A8C", "NaN or Inf": "#B03A00"}
# Inches
_ROW, _PANEL, _TOP, _BOTTOM, _CHARACTER = 0.32, 1.9, 0.95, 0.7, 0.085


class _InlineFigure(Figure):
    """Displays in a notebook that has never imported pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


@dataclass(frozen=True)
class _Size:
    """One layer's gradient at one check. Only an ordinary gradient has a norm to draw."""

    label: str
    norm: float | None = None


def checks_figure(record: Record, step: int = 0) -> Figure:
    """Each layer's gradient norm at Check1-4. Raises LookupError if the step never began."""
    columns = {check: _sizes(record, grads_at(record, check, step)) for check in (1, 2, 3)}
    try:
        columns[4] = _sizes(record, grads_at(record, 4, step))
    except LookupError:
        columns[4] = {}
    layers = list(dict.fromkeys(layer for column in columns.values() for layer in column))
    powers = [math.log10(s.norm) for c in columns.values() for s in c.values() if s.norm]
    low = math.floor(min(powers, default=0)) - 1
    high = math.floor(max(powers, default=0)) + 1

    left = 0.3 + _CHARACTER * max(map(len, layers), default=0)
    width = left + _PANEL * len(CHECKS) + 0.15
    height = _TOP + _ROW * max(len(layers), 1) + _BOTTOM
    figure = _InlineFigure(figsize=(width, height))
    figure.subplots_adjust(
        left / width, _BOTTOM / height, 1 - 0.15 / width, 1 - _TOP / height, wspace=0.08
    )
    figure.suptitle(f"Gradient size by layer, step {step}", y=1 - 0.12 / height, weight="bold")
    figure.supxlabel("L2 norm of .grad (log scale)", y=0.1 / height, fontsize=10)
    for check, moment in CHECKS.items():
        axes = figure.add_subplot(1, len(CHECKS), check)
        # A given y saves matplotlib from measuring every label to place the title.
        axes.set_title(f"Check{check}\n{moment}", fontsize=10, y=1)
        _panel(axes, layers, columns[check], low, high)
    figure.axes[0].set_yticks(range(len(layers)), layers, parse_math=False)
    return figure


def _panel(axes: Axes, layers: list[str], sizes: dict[str, _Size], low: int, high: int) -> None:
    axes.set(xlim=(low, high), ylim=(max(len(layers), 1) - 0.5, -0.5), xticks=[], yticks=[])
    axes.tick_params(axis="y", length=0)
    for spine in axes.spines.values():
        spine.set_color("#BBBBBB")
    if not sizes:
        axes.text(0.5, 0.5, "not reached", ha="center", va="center", transform=axes.transAxes)
    for row, layer in enumerate(layers):
        if size := sizes.get(layer):
            colour = _WORDS.get(size.label.partition(" (")[0], "black")
            axes.text(low + (high - low) * 0.03, row, size.label, va="center", size=9, color=colour)
    bars = {row: s.norm for row, layer in enumerate(layers) if (s := sizes.get(layer)) and s.norm}
    if bars:
        widths = [math.log10(norm) - low for norm in bars.values()]
        axes.barh(list(bars), widths, left=low, height=0.72, color=_BAR)
        ticks = range(low + 1, high, math.ceil((high - low - 1) / 3))
        axes.set_xticks(ticks, [f"1e{power}" for power in ticks], fontsize=8)


def _sizes(record: Record, grads: Grads) -> dict[str, _Size]:
    layers: dict[str, list[Stats | None]] = {}
    for param in sorted(grads):
        info = record.params[param]
        layer = info.name if info.module is None else record.modules[info.module].name
        layers.setdefault(layer, []).append(grads[param])
    return {layer: _size(members) for layer, members in layers.items()}


def _size(members: list[Stats | None]) -> _Size:
    present = [stats for stats in members if stats is not None]
    if not present:
        return _Size("None")
    missing = len(members) - len(present)
    note = f" ({missing} of {len(members)} None)" if missing else ""
    if not all(stats.finite for stats in present):
        return _Size("NaN or Inf" + note)
    if all(stats.zero for stats in present):
        return _Size("all zero" + note)
    # At the ends of float64's range a norm overflows or underflows though the values do not.
    norm = min(math.hypot(*(max(s.norm, s.absmax) for s in present)), sys.float_info.max)
    return _Size(f"{norm:.3g}{note}", norm)
