"""Lesson 2: one model, two losses."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from course.checking import exercise, gradient, is_number, require, require_value, same, shown
from course.models import X, tiny_models


def _losses() -> tuple[nn.Module, Tensor, Tensor]:
    model, _ = tiny_models()
    output = model(X)
    return model, (output - 1).square().mean(), (output - 4).square().mean()


@exercise("2.1", hint="Alone, the two losses gave 12 and -6. A weight multiplies its loss's share.")
def cancelling_weight(weight: float) -> str:
    model, loss1, loss2 = _losses()
    first, second = gradient(loss1, model), gradient(loss2, model)
    require(
        is_number(weight, -second.sum() / first.sum()),
        f"That leaves a gradient of {shown(weight * first + second)}.",
    )
    return f"{weight} times {shown(first)} cancels {shown(second)}."


@exercise("2.2", hint="Which part of the total is still a tensor, with a graph behind it?")
def weighted_total(total: Callable[..., Tensor]) -> str:
    model, _ = tiny_models()
    # Two inputs, so that no multiple of one loss's gradient can stand in for the other's.
    loss1, loss2 = (model(X) - 1).square().mean(), (model(X.flip(1)) - 4).square().mean()
    first = gradient(loss1, model)
    loss = total(loss1, loss2)
    require(isinstance(loss, Tensor), f"The total is a {type(loss).__name__}, which has no graph.")
    wanted, got = first + 0.1 * gradient(loss2, model), gradient(loss, model)
    require(not same(got, first), f"The gradient is {shown(got)}, as from `loss1` alone.")
    require(
        same(got, wanted),
        f"The gradient is {shown(got)}, and should be {shown(wanted)}.",
        "Count `loss1` once, and a tenth of `loss2`.",
    )
    require_value(loss, loss1 + 0.1 * loss2)
    return f"The gradient is {shown(got)}: all of `loss1`'s and a tenth of `loss2`'s."


@exercise(
    "2.3", hint='Compare gradients, not values: `parts.norm("loss1", "model")` is one length.'
)
def balancing_weight(balance: Callable[..., float]) -> str:
    for size in (3, 5):
        model = nn.Sequential(nn.Linear(size, 4), nn.Tanh(), nn.Linear(4, 2))
        output = model(torch.randn(8, size))
        loss1, loss2 = mse_loss(output, torch.randn(8, 2)), size * output.abs().mean()
        first, second = gradient(loss1, model).norm(), gradient(loss2, model).norm()
        weight = balance(loss1, loss2, model)
        require(
            is_number(weight, first / second),
            f"With your weight the two lengths are {first:.3g} and {weight * second:.3g}.",
        )
    return "On two random models, your weight made the two gradients equally long."
