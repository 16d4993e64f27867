"""Lesson 1: the graph, `.grad` and the four checks."""

from collections.abc import Callable

import torch
from torch.nn.functional import mse_loss

from course.checking import exercise, is_number, require, same, shown
from course.models import TARGET, X, tiny_models


@exercise("1.1", hint="One pass gives `2 · (3w - 1) · 3`. What does the next one do to it?")
def three_passes(answer: object) -> str:
    w = torch.tensor(2.0, requires_grad=True)
    seen = []
    for _ in range(3):
        ((3 * w - 1) ** 2).backward()
        seen.append(float(w.grad))
    require(
        not is_number(answer, seen[0]),
        "That is `w.grad` after the first pass.",
        "`backward` adds to `.grad`, and nothing clears it here.",
    )
    require(is_number(answer, seen[-1]), f"PyTorch does not get {answer}.")
    return "`w.grad` went {:g}, {:g}, {:g}.".format(*seen)


@exercise("1.2", hint="`step` needs the gradient that `backward` has just left, and no older one.")
def order_of_calls(train_step: Callable[..., object]) -> str:
    model, reference = tiny_models()[0], tiny_models()[0]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        before = model.weight.detach().clone()
        train_step(model, optimizer, X, TARGET)
        (grad,) = torch.autograd.grad(mse_loss(reference(X), TARGET), reference.weight)
        reference.weight.data -= 0.01 * grad
        require(not same(model.weight, before), f"Step {step} did not move the weights.")
        require(
            same(model.weight, reference.weight),
            f"Step {step} applied a gradient of {shown((before - model.weight) / 0.01)},"
            f" but its loss has the gradient {shown(grad)}.",
        )
    return "Each of three steps applied its own gradient, and nothing else."


@exercise("1.3", hint="SGD takes `lr * weight.grad` off the weight.")
def update_by_hand(update: Callable[..., object]) -> str:
    for lr in (0.05, 0.02):
        model, reference = tiny_models()[0], tiny_models()[0]
        for each in (model, reference):
            mse_loss(each(X), TARGET).backward()
        start, grad = model.weight.detach().clone(), reference.weight.grad
        update(model.weight, lr)
        torch.optim.SGD(reference.parameters(), lr=lr).step()
        seen = (
            f"With `lr` {lr}, your weight is {shown(model.weight)},"
            f" and SGD's is {shown(reference.weight)}."
        )
        downhill = start - model.weight
        require((downhill * grad).sum() >= 0, seen, "The gradient points uphill. Go the other way.")
        require(not same(downhill, grad), seen, "That is the whole gradient. Multiply it by `lr`.")
        require(same(model.weight, reference.weight), seen)
        left = model.weight.grad
        require(
            left is None or not left.any(),
            f"The weight is right, but `.grad` still holds {shown(left)}.",
            "`zero_grad` leaves `.grad` as None.",
        )
    return f"You and `torch.optim.SGD` both moved the weight to {shown(model.weight)}."
