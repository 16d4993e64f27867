"""Draws who sees whom."""

import torch
from IPython.display import Image
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from course.plots import picture

_KEY = {"does not see": "#EEEEEE", "sees": "#0072B2", "sees, and should not (x)": "#D55E00"}


def grids(by_sample: Tensor, by_position: Tensor, title: str) -> Image:
    """Each is true where its row's output sees its column's input.

    Another sample, or a later position, is marked as a leak.
    """
    figure = Figure(figsize=(8, 3.3), layout="constrained")
    figure.suptitle(title)
    panels = {
        "sample": (by_sample, by_sample.triu(1) | by_sample.tril(-1)),
        "position": (by_position, by_position.triu(1)),
    }
    for axes, (name, (seen, leaks)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        colours = ListedColormap(list(_KEY.values()))
        edges = torch.arange(len(seen) + 1) - 0.5
        kinds = seen.int() + leaks.int()
        axes.pcolormesh(edges, edges, kinds, cmap=colours, vmin=0, vmax=2, edgecolors="white")
        rows, columns = leaks.nonzero().T
        axes.scatter(columns, rows, marker="x", color="white")
        axes.set(xlabel=f"input {name}", ylabel=f"output {name}", aspect="equal")
        axes.set(xticks=range(len(seen)), yticks=range(len(seen)))
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    key = [Patch(color=colour, label=label) for label, colour in _KEY.items()]
    figure.legend(handles=key, loc="outside right center", frameon=False)
    return picture(figure, title)
