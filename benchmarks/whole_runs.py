"""Whole runs over unwatched ones, traced steps included, on work that is hard to watch cheaply.

Exits 1 if a target is missed. Name some workloads to run only those.
"""

import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import torch
import workloads
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.functional import cross_entropy
from workloads import Result, Step, compare

import gradlab

Row = tuple[str, float, float | None]  # a label, a ratio and its target


def training(optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor]) -> Step:
    def step() -> None:
        value = loss()
        optimizer.zero_grad()
        value.backward()
        optimizer.step()

    return step


def small_transformer() -> Step:
    """Many small operations, so that the host's time counts as it does for a GPU."""
    layer = nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
    head = nn.Flatten(), nn.Linear(16 * 128, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)
    model = nn.Sequential(nn.TransformerEncoder(layer, 2), *head)

    def loss() -> Tensor:
        logits = model(torch.randn(8, 16, 128))
        return cross_entropy(logits, torch.randint(3, (8,))) + 0.1 * logits.square().mean()

    return training(torch.optim.AdamW(model.parameters()), loss)


def two_layers(inputs: int, outputs: int, between: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), between, nn.Linear(64, outputs))


def experts() -> Step:
    """Each batch is routed to other experts, of 512."""
    gate = nn.Linear(32, 512)
    pool = nn.ModuleList(two_layers(32, 32, nn.GELU()) for _ in range(512))

    def loss() -> Tensor:
        x = torch.randn(32, 32)
        weight, choice = gate(x).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for expert in choice.unique().tolist():
            rows = (choice == expert).nonzero()[:, 0]
            mixed = mixed.index_add(0, rows, pool[expert](x[rows]) * weight[rows, None])
        return (mixed - x).square().mean()

    return training(torch.optim.SGD([*gate.parameters(), *pool.parameters()], 1e-2), loss)


def rollouts() -> Step:
    """An update after 2,000 actions, each chosen under `no_grad`."""
    actor, critic = two_layers(4, 2, nn.Tanh()), two_layers(4, 1, nn.Tanh())

    def loss() -> Tensor:
        state, rows = torch.randn(4), []
        for _ in range(2000):
            with torch.no_grad():
                policy = Categorical(logits=actor(state))
                action = policy.sample()
                rows.append((state, action, policy.log_prob(action), critic(state)))
            state = 0.9 * state + 0.1 * torch.randn(4) + 0.1 * action.item()
        states, actions, before, values = map(torch.stack, zip(*rows, strict=True))
        returns = -states.square().sum(-1)
        ratio = (Categorical(logits=actor(states)).log_prob(actions) - before).exp()
        fit = (critic(states)[:, 0] - returns).square().mean()
        return fit - (ratio * (returns - values[:, 0])).mean()

    return training(torch.optim.Adam([*actor.parameters(), *critic.parameters()]), loss)


def embedding() -> Step:
    """One bf16 gradient of 200 MB."""
    table = nn.Embedding(100_000, 1024, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(table.parameters(), 1e-2)
    return training(optimizer, lambda: table(torch.randint(100_000, (64,))).float().square().mean())


def cnn() -> Step:
    return workloads.cnn().step


def setup(workload: Callable[[], Step], watched: bool, stack: ExitStack) -> Step:
    if watched:
        stack.enter_context(gradlab.watch())
    return workload()


def measure(workload: Callable[[], Step], steps: int) -> tuple[Result, Result]:
    """The first step is left out of the times, since it loads much of torch."""
    variants = {str(watched): (partial(setup, workload, watched), 1) for watched in (False, True)}
    plain, watched = compare(variants, steps - 1, 1).values()
    return plain, watched


def total(plain: Result, watched: Result, steps: int | None = None) -> float:
    return sum(watched.times[:steps]) / sum(plain.times[:steps])


def rows_of(name: str) -> Iterator[Row]:
    if name == "small_transformer":
        plain, watched = measure(small_transformer, 600)
        ratios = [a / b for a, b in zip(watched.times, plain.times, strict=True)]
        yield "a steady step", statistics.median(ratios[100:]), 1.03
        yield "a traced step", statistics.median(ratios[2:19]), 1.5
        yield "all 600 steps", total(plain, watched), 1.05
    elif name == "cnn":
        plain, watched = measure(cnn, 1000)
        yield "the first 20 steps", total(plain, watched, 19), None
        yield "all 1,000 steps", total(plain, watched), None
    elif name == "experts":
        yield "all 200 steps", total(*measure(experts, 200)), 2
    elif name == "rollouts":
        yield "3 steps", total(*measure(rollouts, 4)), 3
    else:
        plain, watched = measure(embedding, 3)
        yield "peak memory", watched.peak_memory / plain.peak_memory, 1.1


def main() -> int:
    known, missed = ["small_transformer", "cnn", "experts", "rollouts", "embedding"], False
    if unknown := set(sys.argv[1:]).difference(known):
        sys.exit(f"no workload is called {unknown.pop()}: choose from {', '.join(known)}")
    for name in sys.argv[1:] or known:
        for label, ratio, target in rows_of(name):
            verdict = (
                f"  target {target}: {'met' if ratio <= target else 'MISSED'}" if target else ""
            )
            print(f"{name:18} {label:19} {ratio:5.2f}x{verdict}", flush=True)
            missed |= target is not None and ratio > target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
