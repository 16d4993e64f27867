"""What a workload is, and the training loop that most of them use."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

EVALUATE_EVERY, EVALUATION_BATCHES = 15, 2


@dataclass
class Workload:
    """One step of a training loop, and the models that it trains, each with its optimizer."""

    step: Callable[[], None]
    trained: list[tuple[nn.Module, Optimizer]]


WORKLOADS: dict[str, Callable[..., Workload]] = {}


def workload(build: Callable[..., Workload]) -> Callable[..., Workload]:
    """Make a workload known by the name of the function that builds it."""
    WORKLOADS[build.__name__] = build
    return build


def training(
    model: nn.Module,
    batch_loss: Callable[[], Tensor],
    optimizer: Optimizer | None = None,
    clip: bool = False,
    evaluate: bool = False,
) -> Workload:
    """The usual loop, with AdamW unless an optimizer is given.

    With `evaluate`, every 15th step ends with two batches in eval mode, under `no_grad`.
    """
    if optimizer is None:
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    steps_done = itertools.count(1)

    def step() -> None:
        batch_loss().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if evaluate and next(steps_done) % EVALUATE_EVERY == 0:
            model.eval()
            with torch.no_grad():
                for _ in range(EVALUATION_BATCHES):
                    batch_loss().item()
            model.train()

    return Workload(step, [(model, optimizer)])


def counting_tokens(rows: int, vocabulary: int) -> Tensor:
    """Rows that count up from a random token, so that they can be learned. 12 to 23 tokens long."""
    starts = torch.randint(vocabulary, (rows, 1))
    length = int(torch.randint(12, 24, ()))
    return (starts + torch.arange(length)) % vocabulary
