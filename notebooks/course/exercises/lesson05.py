"""Lesson 5: the retain_graph error."""

import copy
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import parameters_to_vector

from course.checking import (
    exercise,
    gradient,
    gradient_in,
    outputs_of,
    require,
    require_freed,
    same,
    shown,
)
from course.models import TARGET, X, tiny_models


@exercise("5.1", hint="Gradients add, so one call can do the work of both.")
def one_pass(backward: Callable[..., object]) -> str:
    models = dict(zip(("model", "model2"), tiny_models(), strict=True))
    model, model2 = models.values()
    loss = mse_loss(model(X), TARGET) + mse_loss(model2(model(X)), TARGET)
    wanted = {name: gradient(loss, each) for name, each in models.items()}
    passes: list[object] = []
    model.weight.register_hook(passes.append)
    outputs = outputs_of(model)
    backward(model, model2, X, TARGET)
    for name, each in models.items():
        got = gradient_in(each)
        require(same(got, wanted[name]), f"`{name}` got {shown(got)}, not {shown(wanted[name])}.")
    require(len(passes) == 1, f"The gradients are right, but took {len(passes)} passes.")
    require(
        len(outputs) == 1,
        f"The gradients are right, but `model` ran {len(outputs)} times, and `backward` went back"
        " through each run.",
        "Give both losses the same `output`.",
    )
    require_freed(outputs, model)
    return f"One pass left {shown(model.weight.grad)} in `model`, from both losses."


@exercise("5.2", hint="The next batch needs the value of `state`, and none of its history.")
def truncated(train: Callable[..., object]) -> str:
    cell, state = nn.RNNCell(2, 3), torch.zeros(4, 3)
    batches = [(torch.randn(4, 2), torch.randn(4, 3)) for _ in range(4)]
    reference = copy.deepcopy(cell)
    outputs = outputs_of(cell)
    train(cell, torch.optim.SGD(cell.parameters(), lr=0.5), batches, state.clone())

    optimizer = torch.optim.SGD(reference.parameters(), lr=0.5)
    for x, target in batches:
        optimizer.zero_grad()
        state = reference(x, state.detach())
        mse_loss(state, target).backward()
        optimizer.step()
    require(
        same(*(parameters_to_vector(each.parameters()) for each in (cell, reference))),
        "It runs, but learns other weights than a network that remembers its state.",
    )
    require_freed(outputs, cell)
    return "Four batches gave the same weights as truncated backpropagation."


@exercise("5.3", hint="Which tensor is computed from a parameter once, and used in every pass?")
def rebuilt_each_time(train: Callable[..., object]) -> str:
    model, scale = nn.Linear(2, 1), nn.Parameter(torch.tensor(0.5))
    batches = [(torch.randn(4, 2), torch.randn(4, 1)) for _ in range(4)]
    reference, its_scale = copy.deepcopy((model, scale))
    outputs = outputs_of(model)
    train(model, scale, torch.optim.SGD([*model.parameters(), scale], lr=0.1), batches)

    optimizer = torch.optim.SGD([*reference.parameters(), its_scale], lr=0.1)
    for x, target in batches:
        optimizer.zero_grad()
        mse_loss(its_scale.exp() * reference(x), target).backward()
        optimizer.step()
    require(scale.item() != 0.5, "It runs, but `scale` never moves.")
    require(
        same(scale, its_scale) and same(model.weight, reference.weight),
        f"It runs, but `scale` ends at {shown(scale)} in place of {shown(its_scale)}.",
        "Each iteration must use the value that `scale` has now.",
    )
    require_freed(outputs, model)
    return f"Each iteration built its own graph, and `scale` moved from 0.5 to {shown(scale)}."
