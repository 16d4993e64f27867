"""Workloads that have as many of one thing as their argument says. `lora` does that for layers."""

import copy
import itertools

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from workloads.base import Workload, training, workload


@workload
def parameters(count: int = 500) -> Workload:
    """Many parameter tensors, and next to no graph."""
    model = nn.ParameterList(torch.randn(8) for _ in range(count))
    return training(model, lambda: torch.cat([*model]).square().sum())


def chain_loss(layers: nn.ModuleList) -> Tensor:
    hidden = torch.randn(4, 4)
    for layer in layers:
        hidden = hidden + 0.01 * layer(hidden).tanh()
    return hidden.square().mean()


@workload
def optimizers(count: int = 50) -> Workload:
    """An optimizer for each parameter."""
    layers = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(count))
    trained = [(layer, torch.optim.SGD(layer.parameters(), 0.01)) for layer in layers]

    def step() -> None:
        chain_loss(layers).backward()
        for _, optimizer in trained:
            optimizer.step()
            optimizer.zero_grad()

    return Workload(step, trained)


@workload
def clip_calls(count: int = 100) -> Workload:
    """Each parameter is clipped on its own."""
    layers = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(count))
    optimizer = torch.optim.SGD(layers.parameters(), 0.01)

    def step() -> None:
        optimizer.zero_grad()
        chain_loss(layers).backward()
        for weight in layers.parameters():
            nn.utils.clip_grad_norm_(weight, 1.0)
        optimizer.step()

    return Workload(step, [(layers, optimizer)])


@workload
def time_steps(count: int = 125) -> Workload:
    """A recurrent model whose loss has a term for each time step, all from one line."""
    model = nn.ModuleDict({"cell": nn.GRUCell(8, 32), "readout": nn.Linear(32, 8)})

    def loss() -> Tensor:
        frames, state, total = torch.randn(count + 1, 8, 8), torch.zeros(8, 32), 0
        for frame, following in itertools.pairwise(frames):
            state = model.cell(frame, state)
            total = total + mse_loss(model.readout(state), following)
        return total / count

    return training(model, loss)


@workload
def tasks(count: int = 8) -> Workload:
    """One trunk, with a head and a named loss term for each task."""
    trunk = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh())
    heads = nn.ModuleDict({f"task{index}": nn.Linear(32, 1) for index in range(count)})

    def loss() -> Tensor:
        x = torch.randn(16, 16)
        features = trunk(x)
        losses = {name: mse_loss(head(features), x[:, :1]) for name, head in heads.items()}
        return sum(losses.values())

    return training(nn.ModuleDict({"trunk": trunk, "heads": heads}), loss)


@workload
def clients(count: int = 10) -> Workload:
    """A round of federated averaging. Each client trains a copy, with an optimizer of its own."""
    shared = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
    shared.append(nn.Linear(32, 1))

    def step() -> None:
        mean = {name: torch.zeros_like(value) for name, value in shared.state_dict().items()}
        for _ in range(count):
            model = copy.deepcopy(shared)
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for batch in torch.randn(2, 16, 16):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            for name, value in model.state_dict().items():
                mean[name] += value / count
        shared.load_state_dict(mean)

    return Workload(step, trained=[])
