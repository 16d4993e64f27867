"""The two spirals that lesson 11 classifies, and its pictures of them."""

import math
from collections.abc import Callable

import torch
from IPython.display import Image
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from torch import Tensor

from course.plots import picture

_CLASSES = LinearSegmentedColormap.from_list("classes", ["#0072B2", "white", "#D55E00"])
_SIDE = torch.linspace(-1.2, 1.2, 80)


def two_spirals() -> tuple[Tensor, Tensor]:
    """100 noisy points, of shape (100, 2), and the spiral that each lies on, 0 or 1."""
    generator = torch.Generator().manual_seed(0)
    radius, labels = torch.linspace(0, 1, 100).sqrt(), torch.randint(2, (100,), generator=generator)
    angle = 2 * math.pi * radius + math.pi * labels
    noise = 0.05 * torch.randn(100, 2, generator=generator)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1) + noise, labels


@torch.no_grad()
def boundaries(predict: Callable[[Tensor], Tensor], shown: int = 4) -> Image:
    """The first members' decisions. `predict` maps points to logits: (members, points, 2)."""
    points, labels = two_spirals()
    chances = predict(torch.cartesian_prod(_SIDE, _SIDE)).softmax(-1)[:shown, :, 1]
    right = (predict(points).argmax(-1) == labels).sum(1)
    figure = Figure(figsize=(8, 2.3), layout="constrained")
    for member, axes in enumerate(figure.subplots(1, len(chances), squeeze=False)[0]):
        chance = chances[member].view(len(_SIDE), -1).T.numpy()
        axes.contourf(_SIDE, _SIDE, chance, levels=10, cmap=_CLASSES, vmin=0, vmax=1, alpha=0.3)
        axes.scatter(*points.T.tolist(), c=labels.tolist(), cmap=_CLASSES, s=9)
        axes.set_title(f"member {member}: {right[member]} right", fontsize=10)
        axes.set(aspect="equal", xticks=[], yticks=[])
    return picture(figure, "each member's decisions on the two spirals")
