"""The two plots that the lessons draw."""

import io
from collections.abc import Mapping, Sequence

from IPython.display import Image
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")  # Okabe-Ito
_DASHES = ("-", "--", ":", "-.")  # so that curves which coincide can both be seen
_BESIDE = {"frameon": False, "loc": "upper left", "bbox_to_anchor": (1, 1)}


def lines(
    curves: Mapping[str, Sequence[float]],
    title: str,
    xlabel: str = "step",
    x: Sequence[float] | None = None,
) -> Image:
    axes = _axes(title, height=3.2)
    for index, (label, values) in enumerate(curves.items()):
        positions = range(len(values)) if x is None else x
        style = {"color": _COLOURS[index % len(_COLOURS)], "ls": _DASHES[index % len(_DASHES)]}
        axes.plot(positions, values, label=label, linewidth=2, **style)
    axes.set_xlabel(xlabel)
    if x is None:
        axes.locator_params(axis="x", integer=True)
    axes.legend(**_BESIDE)
    return picture(axes.figure, title)


def bars(
    values: Mapping[str, float],
    title: str,
    xlabel: str = "",
    limit: tuple[str, float] | None = None,
    log: bool = False,
) -> Image:
    """`limit` is a label and a value to draw a line at."""
    axes = _axes(title, height=1.1 + 0.36 * len(values))
    drawn = axes.barh(list(values), list(values.values()), color="#89CBF0", log=log)
    axes.bar_label(
        drawn,
        fmt=lambda value: f"{value:,.0f}" if 1e3 <= value < 1e7 else f"{value:.3g}",
        padding=3,
    )
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel(xlabel)
    if limit:
        axes.axvline(limit[1], color=_COLOURS[1], linestyle="--", label=limit[0], zorder=0)
        axes.legend(**_BESIDE)
    return picture(axes.figure, title)


def _axes(title: str, height: float) -> Axes:
    axes = Figure(figsize=(8, height), layout="constrained").add_subplot(title=title)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def picture(figure: Figure, alt: str) -> Image:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=180)
    return Image(buffer.getvalue(), retina=True, alt=alt)
