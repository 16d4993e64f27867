"""Lesson 4: detach."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from course.checking import exercise, gradient, require, require_value, same, shown


@exercise("4.1", hint="Cut where the features enter the probe, and nowhere else.")
def harmless_probe(total: Callable[..., Tensor]) -> str:
    body, head, probe = nn.Linear(3, 4), nn.Linear(4, 1), nn.Linear(4, 1)
    x, target = torch.randn(8, 3), torch.randn(8, 1)
    main, probing = mse_loss(head(body(x)), target), mse_loss(probe(body(x)), target)
    loss = total(body, head, probe, x, target)
    for name, model, own in (("body", body, main), ("head", head, main), ("probe", probe, probing)):
        got = gradient(loss, model)
        require(got is not None, f"`{name}` gets no gradient.")
        source = "the main loss" if own is main else "the probe's loss"
        require(same(got, gradient(own, model)), f"`{name}` is not trained by {source} alone.")
    require_value(loss, main + probing)
    return "`body` and `head` learn from the main loss alone, and the probe from its own."


@exercise("4.2", hint="The clean answer is a target. A target needs its value and no history.")
def one_sided(consistency: Callable[..., Tensor]) -> str:
    model, clean = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.randn(8, 3)
    noisy = clean + torch.randn(8, 3)
    loss = consistency(model, clean, noisy)
    got = gradient(loss, model)
    both, towards_noisy, towards_clean = (
        gradient(mse_loss(first, second), model)
        for first, second in (
            (model(noisy), model(clean)),
            (model(clean), model(noisy).detach()),
            (model(noisy), model(clean).detach()),
        )
    )
    require(got is not None, "The model gets no gradient at all.")
    require(not same(got, both), "Gradient flows through both answers.")
    require(not same(got, towards_noisy), "Only the clean answer moves: the wrong one is cut.")
    require(same(got, towards_clean), "The gradient is not that of the mean squared error.")
    require_value(loss, mse_loss(model(noisy), model(clean)))
    return "Gradient flows through the noisy answer only."


@exercise("4.3", hint="Start from `z`, and add the difference that rounding makes as a constant.")
def rounding(straight_through: Callable[[Tensor], Tensor]) -> str:
    z, upstream = torch.tensor([0.3, 1.6, -2.2], requires_grad=True), torch.tensor([1.0, 2.0, 3.0])
    before = z.detach().clone()
    result = straight_through(z)
    require(
        z.equal(before),
        f"`z` itself changed, from {shown(before)} to {shown(z)}.",
        "If `z` is a weight, small updates must add up in it. Return a new tensor.",
    )
    require(same(result, z.round()), f"For {shown(z)} the value is {shown(result)}.")
    require(result.requires_grad, "The result is cut off from `z` altogether.")
    result.backward(upstream)
    require(same(z.grad, upstream), f"A gradient of {shown(upstream)} came out as {shown(z.grad)}.")
    return f"The value is {shown(result)}, and the gradient passed through unchanged."
