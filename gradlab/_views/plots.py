"""Matplotlib figures. They avoid pyplot, mathtext and automatic layout, which are slow to start."""

import io
import math

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gradlab._analysis.memo import reading
from gradlab._analysis.replay import CHECKS, grads_at, replay
from gradlab._support.wording import printable
from gradlab._trace.record import Record
from gradlab._views.layers import HEALTHY_RATIO, Size, by_layer, layer_sizes

_BAR = "#89CBF0"
_WORDS = {"None": "#767676", "all zero": "#005A8C", "NaN or Inf": "#B03A00"}
_LEGEND = 16  # entries; of more layers, every n-th is named
# Inches
_ROW, _PANEL, _TOP, _BOTTOM, _CHARACTER = 0.32, 1.9, 0.95, 0.7, 0.085


class _InlineFigure(Figure):
    """Displays in a notebook that has never imported pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


@reading()
def checks_figure(record: Record, step: int = 0) -> Figure:
    """Each layer's gradient norm at Check1-4. Raises LookupError if the step never began."""
    columns = {check: layer_sizes(record, grads_at(record, check, step)) for check in (1, 2, 3)}
    try:
        columns[4] = layer_sizes(record, grads_at(record, 4, step))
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


def _panel(axes: Axes, layers: list[str], sizes: dict[str, Size], low: int, high: int) -> None:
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


@reading()
def history_figure(record: Record) -> Figure:
    """Each layer's gradient norm and update ratio by step. Raises LookupError if there is none."""
    steps = [*replay(record)]
    if not steps:
        raise LookupError("the trace holds no backward pass")
    layers = by_layer(record)
    figure = _InlineFigure(figsize=(10, 3.8))
    figure.subplots_adjust(0.07, 0.14, 0.8, 0.9, wspace=0.22)
    norms, ratios = figure.subplots(1, 2, subplot_kw={"yscale": "log", "xlabel": "step"})
    for axes in (norms, ratios):
        axes.locator_params(axis="x", integer=True)
    norms.set_title("Gradient norm at Check3")
    ratios.set_title("Update-to-weight ratio")
    ratios.axhline(HEALTHY_RATIO, color="#767676", linestyle="--", linewidth=1)
    for depth, layer in enumerate(layers):
        colour = colormaps["viridis"](0.9 * depth / max(1, len(layers) - 1))
        for axes, values in ((norms, layer.norms), (ratios, layer.ratios)):
            x, y = _curve(steps, values, layer.norms)
            axes.plot(x, y, ".-", color=colour, markersize=3, label=printable(layer.name))
    named = norms.lines[:: math.ceil(len(layers) / _LEGEND) or 1]
    legend = figure.legend(named, [str(n.get_label()) for n in named], loc="right", fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _curve(
    steps: list[int], values: list[float | None], norms: list[float | None]
) -> tuple[list[int], list[float]]:
    """The points of a line, with NaN where it breaks. An update that was not measured has none."""
    points = [
        (step, value if value and math.isfinite(value) else math.nan)
        for step, value, norm in zip(steps, values, norms, strict=True)
        if value is not None or not (norm and math.isfinite(norm))
    ]
    return [step for step, _ in points], [value for _, value in points]
