"""Lesson 3: chained models."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from course.checking import exercise, gradient, gradient_in, require, require_value, same, shown
from course.models import TARGET, X, tiny_models


@exercise("3.1", hint="A loss trains every model that its value was computed from.")
def who_trains_whom(trains: dict[str, Collection[str]]) -> str:
    models = {name: nn.Linear(2, 2) for name in ("first", "second", "third")}
    value = X
    for letter, model in zip("abc", models.values(), strict=True):
        value = model(value)
        reached = {n for n, m in models.items() if gradient(value.square().sum(), m) is not None}
        named = trains[f"loss on {letter}"]
        named = {named} if isinstance(named, str) else set(named)
        for name in sorted(named - models.keys()):
            require(False, f"There is no model `{name}`.", "Use `first`, `second` and `third`.")
        for name in sorted(named ^ reached):
            verb = "gives a" if name in reached else "gives no"
            require(False, f"The loss on `{letter}` {verb} gradient to `{name}`.")
    return "Each loss reached its own model and all those before it."


@exercise("3.2", hint="Gradient must pass through `model2`, and not be stored in it.")
def fixed_judge(judged_loss: Callable[..., Tensor]) -> str:
    model, model2 = tiny_models()
    right = mse_loss(model2(model(X)), TARGET)
    wanted = gradient(right, model)
    loss = judged_loss(model, model2, X, TARGET)
    require(loss.requires_grad, "The loss has no graph behind it, so it can train nothing.")
    loss.backward()
    got = gradient_in(model)
    require(same(got, wanted), f"`model` got {shown(got)}, and should get {shown(wanted)}.")
    require(model2.weight.grad is None, f"`model2` got {shown(model2.weight.grad)}.")
    require_value(loss, right)
    return f"`model` got {shown(got)} through `model2`, whose own `.grad` is None."


@exercise("3.3", hint="An optimizer skips a parameter only if its `.grad` is None.")
def switched_off(total: Callable[..., Tensor]) -> str:
    for weight2 in (2.0, 0.5, 0.1, 1e-12, -0.5, 0.0):
        model, model2 = tiny_models()
        output = model(X)
        loss1, loss2 = mse_loss(output, TARGET), mse_loss(model2(output), TARGET)
        right = loss1 + weight2 * loss2
        trained = {"model": model, "model2": model2} if weight2 else {"model": model}
        wanted = {name: gradient(right, each) for name, each in trained.items()}
        loss = total(loss1, loss2, weight2)
        loss.backward()
        for name, each in trained.items():
            require(
                same(gradient_in(each), wanted[name]),
                f"With a weight of {weight2:g}, `{name}` got {shown(each.weight.grad)}"
                f" in place of {shown(wanted[name])}.",
                "Any weight but 0 must work as it did." if weight2 else "That leaves `loss1`.",
            )
        require_value(loss, right)
    torch.optim.AdamW(model2.parameters(), lr=0.1).step()
    require(
        same(model2.weight, tiny_models()[1].weight),
        f"`model2.weight.grad` is {shown(model2.weight.grad)},"
        f" and AdamW moved the weight from 2 to {shown(model2.weight)}.",
    )
    return "`model2.weight.grad` is None, and AdamW left the weight alone."
