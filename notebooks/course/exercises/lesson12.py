"""Lesson 12: resuming, and a fit loop."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import parameters_to_vector

from course.checking import exercise, is_number, require, same


@exercise("12.1", hint="Build all three objects first. Then load their states, and the RNG's.")
def exact_resume(restore: Callable[..., Any]) -> str:
    x, y = torch.randn(8, 4), torch.randn(8, 1)

    def step(model: nn.Module, optimizer: Any, scheduler: Any) -> tuple[Tensor, float, Tensor]:
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        grad = torch.cat([p.grad.flatten() for p in model.parameters()])
        rate = optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()
        return grad, rate, parameters_to_vector(model.parameters())

    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    run = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    for _ in range(10):
        step(**run)
    saved = copy.deepcopy({name: part.state_dict() for name, part in run.items()})
    saved["RNG"] = torch.get_rng_state()
    start = parameters_to_vector(model.parameters())
    unbroken = [step(**run) for _ in range(5)]

    resumed = restore(saved)
    loaded = parameters_to_vector(resumed[0].parameters())
    require(torch.equal(loaded, start), "The model does not have the saved weights.")
    require(resumed[0].training, "The model is in eval mode.", "Training goes on with dropout.")
    for number, (due_grad, due_rate, due_weights) in enumerate(unbroken, 10):
        grad, rate, weights = step(*resumed)
        require(
            torch.equal(grad, due_grad),
            f"Step {number} has the right weights and another gradient: dropout drew another mask.",
            "Restore the RNG after the last line that draws from it. What fills a new layer?",
        )
        require(
            math.isclose(rate, due_rate),
            f"Step {number} has the right gradient, but a learning rate of {rate:.3g} where the"
            f" unbroken run has {due_rate:.3g}.",
            "Making a scheduler sets the optimizer's rate to that of step 0. Load both after that.",
        )
        require(
            torch.equal(weights, due_weights),
            f"Step {number} has the right gradient and learning rate, but another update.",
            "Adam's running averages are in the optimizer's state.",
        )
    return "In five more steps, every gradient and weight equals the unbroken run's, bit for bit."


@exercise("12.2", hint="It takes `eval`, `no_grad`, and the mode that `model.training` had before.")
def harmless_validation(evaluate: Callable[..., object]) -> str:
    x, y = torch.randn(16, 4), torch.randint(3, (16,))
    graphs: list[bool] = []
    for training in (True, False):
        layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3)
        model = nn.Sequential(*layers)
        cross_entropy(model(x), y).backward()
        grads = [p.grad.clone() for p in model.parameters()]
        reference = copy.deepcopy(model).eval()
        expected = cross_entropy(reference(x), y).item()
        model.train(training)
        layers[-1].register_forward_hook(lambda _, __, out: graphs.append(out.requires_grad))

        with torch.enable_grad():  # an answer that leaves autograd off must not break the notebook
            loss = evaluate(model, x, y)
            still_on = torch.is_grad_enabled()
        require(
            is_number(loss, expected),
            f"You returned {torch.as_tensor(loss).item():.4g}. With dropout off and BatchNorm's"
            f" stored statistics, the loss is {expected:.4g}.",
            "`no_grad` does not change what a layer computes. The model's mode does.",
        )
        require(
            not any(graphs),
            "The loss is right, but the forward pass built a graph.",
            "`eval` does not switch autograd off.",
        )
        require(
            still_on,
            "Autograd is still off afterwards, so the next `backward` would raise.",
            "`with torch.no_grad():` switches it back on by itself.",
        )
        came, left = ("train", "eval") if training else ("eval", "train")
        require(
            all(module.training == training for module in model.modules()),
            f"A model that came in {came} mode left in {left} mode.",
            "Note `model.training` first, and hand it to `model.train` at the end.",
        )
        require(
            all(map(torch.equal, model.state_dict().values(), reference.state_dict().values())),
            "The weights or BatchNorm's statistics changed.",
        )
        require(
            all(map(same, (p.grad for p in model.parameters()), grads)),
            "`.grad` changed, so the next `step` would apply the wrong gradient.",
            "Validation needs neither `backward` nor `zero_grad`.",
        )
    return "The loss is right, no graph was built, and the mode, statistics and `.grad` are intact."
