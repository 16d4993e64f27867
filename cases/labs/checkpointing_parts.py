"""The checkpointing lab's model, its measurement and its figure."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from matplotlib.figure import Figure
from memory_parts import DEVICE, gradient, panels
from tensor_memory import Meter
from torch import Tensor, nn

DEPTHS = (4, 9, 16, 25, 49)
WIDTH = 32


class Layer(nn.Linear):
    def __init__(self) -> None:
        super().__init__(WIDTH, WIDTH, bias=False)
        nn.init.orthogonal_(self.weight)  # so that the gradient survives any depth
        self.calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return super().forward(x).tanh()


@dataclass
class Run:
    peak: int
    recomputed: int
    gradient: Tensor


def chain(depth: int) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(Layer() for _ in range(depth))).to(DEVICE)


def batch() -> Tensor:
    return torch.randn(1024, WIDTH, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def measure(forward: Callable[[nn.Sequential, Tensor], Tensor], depth: int) -> Run:
    layers, x = chain(depth), batch()
    with Meter() as meter:
        forward(layers, x).sum().backward()
    peak = max(meter.timeline(without=[p.grad for p in layers.parameters()]))
    return Run(peak, sum(layer.calls for layer in layers) - depth, gradient(layers.parameters()))


def exponent(values: list[int]) -> float:
    """The p of value = c * n ** p, at the greatest depths, where constants matter least."""
    if not values[-2]:
        return 0.0
    return math.log(values[-1] / values[-2]) / math.log(DEPTHS[-1] / DEPTHS[-2])


def draw(peaks: dict[str, list[int]], reruns: dict[str, list[int]]) -> Figure:
    figure, (memory, work) = panels(2)
    for name in peaks:
        memory.plot(DEPTHS, [peak / 1e6 for peak in peaks[name]], "o-", label=f"store {name}")
        work.plot(DEPTHS, reruns[name], "o-", label=f"store {name}")
    memory.set(title="Peak activation memory", xlabel="layers, n", ylabel="MB", ylim=0)
    work.set(title="Layer forwards run again", xlabel="layers, n", ylabel="forwards")
    memory.legend()
    work.legend()
    return figure
