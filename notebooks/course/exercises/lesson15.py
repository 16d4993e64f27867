"""Lesson 15: refactor a step, and prove it."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import cross_entropy, softplus

from course.checking import exercise, gradient, gradient_in, require, same


@exercise("15.1", hint="Sum each part's losses, and divide by the count of the whole batch.")
def accumulated_step(accumulate: Callable[..., object]) -> str:
    for ignored in (0, 3, 5):
        model = nn.Linear(6, 4)
        x, labels = torch.randn(16, 6), torch.randint(4, (16,))
        labels[:ignored] = -100
        expected, sizes = gradient(cross_entropy(model(x), labels), model), []
        model.register_forward_pre_hook(lambda _, args, sizes=sizes: sizes.append(len(args[0])))
        accumulate(model, x, labels)
        require(max(sizes, default=0) <= 6, "Your step gives the model more than 6 rows at once.")
        require(
            same(gradient_in(model), expected),
            f"With {ignored} of 16 labels ignored, your gradient is not the whole batch's.",
        )
    return "With and without ignored labels, your step gave the whole batch's gradient."


@exercise(
    "15.2", hint="The slope of softplus is sigmoid(x). The chain rule multiplies it by `grad`."
)
def softplus_backward(function: type[torch.autograd.Function]) -> str:
    x, weights = torch.randn(9, requires_grad=True), torch.randn(9)
    result = function.apply(x)
    require(same(result.detach(), softplus(x).detach()), "Your forward pass is not softplus.")
    got, expected = (torch.autograd.grad(y @ weights, x)[0] for y in (result, softplus(x)))
    require(same(got, expected), "Your forward pass is right, and its gradient is not.")
    return "Your backward pass gives the gradient of torch's own softplus."
