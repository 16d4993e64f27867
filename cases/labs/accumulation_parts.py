"""The accumulation lab's instruments, its extra models and its figure."""

import copy
from typing import Self

import torch
from matplotlib.figure import Figure
from memory_parts import DEVICE, gradient, panels
from tensor_memory import Meter
from torch import Tensor, nn


class Trial:
    """One optimizer step on a copy of a model. Keeps the gradient that the step applied."""

    def __init__(self, model: nn.Module) -> None:
        self.model = copy.deepcopy(model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.optimizer.register_step_pre_hook(self._before_step)
        self.model.register_forward_hook(self._after_forward)
        self.activations = 0  # the most that a forward pass left in memory
        self._meter = Meter()

    def __enter__(self) -> Self:
        self._meter.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._meter.__exit__(*error)

    def _timeline(self) -> list[int]:
        return self._meter.timeline(without=[p.grad for p in self.model.parameters()])

    def _after_forward(self, *_: object) -> None:
        self.activations = max(self.activations, self._timeline()[-1])

    def _before_step(self, *_: object) -> None:
        self.timeline = self._timeline()
        self.gradient = gradient(self.model.parameters())


def normalized(kind: str) -> nn.Module:
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(8) if kind == "batch" else nn.GroupNorm(2, 8)
    layers = [nn.Conv2d(1, 8, 5, stride=3, bias=False), norm, nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(512, 10)).to(DEVICE)


def sentences(count: int) -> tuple[nn.Module, Tensor, Tensor]:
    """A next-token model, and padded sequences sorted by length, as a bucketing loader gives."""
    torch.manual_seed(0)
    tokens = torch.randint(50, (count, 33))
    lengths = torch.randint(1, 33, (count, 1)).sort(dim=0).values
    targets = tokens[:, 1:].masked_fill(torch.arange(32) >= lengths, -100)
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50))
    return model.to(DEVICE), tokens[:, :-1].to(DEVICE), targets.to(DEVICE)


def draw(
    trials: dict[str, Trial], broken: dict[str, float], cured: dict[str, float], rounding: float
) -> Figure:
    figure, (memory, gaps) = panels(2)
    for (name, trial), style in zip(trials.items(), ("-", "-", ":"), strict=True):
        megabytes = torch.tensor(trial.timeline) / 1e6
        memory.plot(torch.linspace(0, 100, len(megabytes)), megabytes, style, label=name)
    note = "(small spikes: a gradient on its way into .grad)"
    memory.set(title=f"Live tensors, without weights and .grad\n{note}", ylabel="MB")
    memory.set_xlabel("progress through the step, %")
    memory.legend()
    for label, values, color in (("broken", broken, "C3"), ("cured", cured, "C2")):
        if values:
            gaps.semilogy([*values], [*values.values()], "o", color=color, ms=9, label=label)
    gaps.axhline(rounding, color="gray", linestyle="--", label="limit for rounding")
    gaps.set(title="Gap to the whole batch's gradient", ylabel="share of its norm", xmargin=0.25)
    gaps.legend()
    return figure
