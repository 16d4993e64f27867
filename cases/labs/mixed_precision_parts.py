"""The mixed-precision lab's model, its sample operations and its figure."""

from collections import OrderedDict

import torch
from matplotlib.figure import Figure
from memory_parts import DEVICE, panels
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss


def classifier() -> nn.Sequential:
    torch.manual_seed(0)
    layers = OrderedDict(
        flatten=nn.Flatten(),
        fc1=nn.Linear(784, 32),
        norm=nn.LayerNorm(32),
        gelu=nn.GELU(),
        fc2=nn.Linear(32, 10),
    )
    return nn.Sequential(layers).to(DEVICE)


def lost(actual: Tensor, exact: Tensor) -> float:
    """The share of values that are zero and should not be."""
    return float((actual[exact != 0] == 0).double().mean())


def operations() -> dict[str, tuple[Tensor, Tensor]]:
    """Each operation's result on fp16 inputs: as they are, and under autocast."""
    ones = torch.ones(40_000, 10, dtype=torch.float16, device=DEVICE)
    row, labels = ones[0], ones[:, 0].long()
    calls = {
        "matrix product": lambda: (ones[:1] @ ones[:1].T).squeeze(),
        "mse_loss, off by 300": lambda: mse_loss(301 * row, row),
        "cross_entropy, sum of 40,000": lambda: cross_entropy(ones, labels, reduction="sum"),
        "prod of ten 4s": lambda: torch.prod(4 * row),
    }
    under_autocast = torch.autocast(DEVICE.type, torch.float16)
    return {name: (call(), under_autocast(call)()) for name, call in calls.items()}


def draw(exact: Tensor, small: dict[str, Tensor], moves: dict[str, list[float]]) -> Figure:
    figure, (sizes, drift) = panels(2)
    bins = torch.logspace(-12, -4, 65).tolist()
    sizes.hist(exact.abs(), bins, color="lightgray", label="all, in float32")
    for name, color in (("fp16", "C3"), ("fp16, scaled", "C2")):
        gone = exact[small[name] == 0].abs()
        sizes.hist(gone, bins, color=color, label=f"lost in {name}: {len(gone):,}")
    sizes.axvline(2**-24, color="black", linestyle="--", label="smallest fp16 number")
    sizes.set(title="Which gradient values underflow", xscale="log", ylabel="values")
    sizes.set_xlabel("size of the true gradient")
    sizes.legend(loc="upper left")
    for (name, moved), style in zip(moves.items(), ("-", "--", "C3-"), strict=False):
        drift.plot(range(len(moved) + 1), [0, *moved], style, label=name)
    drift.set(title="LayerNorm's weights", xlabel="step", ylabel="mean distance from 1.0")
    drift.locator_params(axis="x", integer=True)
    drift.legend()
    return figure
