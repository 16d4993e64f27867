"""The 8-bit Adam lab's model, four ways to round a tensor to bytes, and its figure."""

from collections.abc import Callable
from functools import cache, partial

import torch
from matplotlib.figure import Figure
from memory_parts import DEVICE, panels
from torch import Tensor, nn

BLOCK = 256


def classifier() -> nn.Sequential:
    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers).to(DEVICE)


@cache
def quantizers() -> dict[str, Callable[[Tensor], Tensor]]:
    """Each rounds non-negative values to 8 bits and back. The last is what 8-bit Adam does."""
    from bitsandbytes.functional import create_dynamic_map

    codes = {"even": torch.linspace(0, 1, 256), "dynamic": create_dynamic_map(signed=False)}
    return {
        f"{scope}, {name} levels": partial(method, levels=levels.to(DEVICE))
        for name, levels in codes.items()
        for scope, method in (("the tensor", _whole), ("each block", _blockwise))
    }


def _whole(values: Tensor, levels: Tensor) -> Tensor:
    scale = values.max().clamp_min(torch.finfo(values.dtype).tiny)
    nearest = torch.bucketize(values / scale, (levels[1:] + levels[:-1]) / 2)
    return levels[nearest] * scale


def _blockwise(values: Tensor, levels: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_blockwise, quantize_blockwise

    return dequantize_blockwise(*quantize_blockwise(values, code=levels, blocksize=BLOCK))


def relative_errors(rounded: Tensor, exact: Tensor) -> Tensor:
    return (rounded / exact - 1)[exact > 0].abs().cpu()


def typical_error(rounded: Tensor, exact: Tensor) -> float:
    return float(relative_errors(rounded, exact).mean())


def draw(losses: dict[str, list[float]], exact: Tensor, rounded: dict[str, Tensor]) -> Figure:
    figure, (curves, errors) = panels(2)
    for (name, curve), style in zip(losses.items(), ("-", "--", "C3-"), strict=False):
        curves.plot(curve, style, label=name)
    curves.set(title="Training loss", xlabel="step", ylabel="cross-entropy", ylim=(0, 4))
    curves.legend()
    shares = torch.linspace(0.01, 0.999, 200)
    for (name, values), style in zip(rounded.items(), ("C3-", "C3--", "C2-", "C2--"), strict=True):
        errors.semilogy(
            100 * shares, relative_errors(values, exact).quantile(shares), style, label=name
        )
    errors.set(title="Rounding the second moment", ylabel="relative error")
    errors.set_xlabel("percentile of the values")
    errors.legend(title="one scale for")
    return figure
