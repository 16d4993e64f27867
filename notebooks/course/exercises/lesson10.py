"""Lesson 10: loss scaling, master weights and the bytes that training takes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear
from torch.nn.utils import parameters_to_vector

from course.checking import exercise, gradient_in, is_number, outputs_of, require, same, shown


@exercise("10.1", hint="`scaler.unscale_(optimizer)` turns `.grad` into the true gradient.")
def unscale_then_clip(train_step: Callable[..., object]) -> str:
    model = nn.Linear(8, 3)
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=1.0), outputs_of(model)
    arrived: list[Tensor] = []
    model.weight.register_hook(lambda grad: arrived.append(grad.norm()))

    def step(x: Tensor, y: Tensor, scale: float) -> Tensor:
        before = parameters_to_vector(model.parameters()).detach()
        scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=1)
        train_step(model, optimizer, scaler, x, y)
        require(outputs[-1].dtype == torch.float16, "The model ran in float32.", "Keep `autocast`.")
        require(
            scaler.get_scale() != scale,
            "The scaler never got to adjust its scale.",
            "Keep the loss scaling, and end the step with `scaler.update()`.",
        )
        return before - parameters_to_vector(model.parameters()).detach()

    # One gradient on each side of the limit. Under the last scale, a leftover would show.
    for spread, scale in ((10.0, 256.0), (0.1, 1024.0), (0.1, 4.0)):
        x, y = spread * torch.randn(16, 8), torch.randint(3, (16,))
        weights = [p.detach().clone().requires_grad_() for p in model.parameters()]
        cross_entropy(linear(x, *weights), y).backward()
        norm = nn.utils.clip_grad_norm_(weights, 1.0)
        expected = parameters_to_vector(p.grad for p in weights)
        left = gradient_in(model)
        applied = step(x, y, scale)
        right = same(applied, expected, tolerance=0.02)
        require(
            right or left is None or not same(applied, expected + left / scale, tolerance=0.02),
            "The first step is right, but a later one also applied what the last left in `.grad`.",
            "Keep `optimizer.zero_grad()`.",
        )
        require(
            right,
            f"For a true gradient of norm {norm:.3g}, the optimizer got one of norm"
            f" {applied.norm():.3g}. It should get {expected.norm():.3g}.",
        )
        require(
            arrived[-1] > scale / 2 * weights[0].grad.norm(),
            "`backward` ran on a loss that was not scaled.",
            "Keep `scaler.scale(loss)`.",
        )
    require(
        not step(x, y, scale=2.0**40).any(),
        "When the scaled gradient overflowed, the optimizer still stepped, and ruined the weights.",
        "`scaler.step(optimizer)` skips such a step, and `optimizer.step()` does not.",
    )
    return "A large gradient was clipped to 1, small ones arrived whole, and Inf was skipped."


@exercise("10.2", hint="Apply the update to `master`, then round `master` into `weight`.")
def master_weights(update: Callable[..., object]) -> str:
    master, slope = torch.tensor([1.0, 2.0]), torch.tensor([1.0, -2.0])
    weight = nn.Parameter(master.bfloat16())
    expected = master.clone()
    for lr in [0.001] * 50 + [0.0005] * 50:
        (weight * slope).sum().backward()
        update(weight, master, lr)
        expected -= lr * slope
        left = weight.grad
        require(left is None or not left.any(), "`.grad` is not cleared.", "Keep the last line.")
    require(
        same(master, expected, tolerance=1e-3),
        f"After 100 steps `master` is {shown(master)}. In float32, SGD gets to {shown(expected)}.",
        "Take `lr` times the gradient off `master`, and only then round `master` into `weight`.",
    )
    require(weight.dtype == torch.bfloat16, f"`weight` is now {weight.dtype}, not bfloat16.")
    require(
        torch.equal(weight, master.bfloat16()),
        f"`master` got to {shown(master)}, but the model would compute with {shown(weight)}.",
    )
    return f"100 small updates added up to {shown(master)}, and `weight` followed: {shown(weight)}."


@exercise("10.3", hint="Every parameter has a weight. Which have a gradient and two averages?")
def mostly_frozen(answer: object) -> str:
    # On the meta device, tensors have a size and take no memory.
    frozen = nn.Parameter(torch.empty(9 * 10**8, device="meta"), requires_grad=False)
    trained = nn.Parameter(torch.empty(10**8, device="meta"))
    optimizer = torch.optim.Adam([frozen, trained])
    (frozen.sum() + trained.sum()).backward()
    optimizer.step()
    weights = (frozen.nbytes + trained.nbytes) / 1e9
    grads = sum(p.grad.nbytes for p in (frozen, trained) if p.grad is not None) / 1e9
    state = sum(t.nbytes for each in optimizer.state.values() for t in each.values()) / 1e9
    require(is_number(answer, weights + grads + state), f"PyTorch does not hold {answer} GB.")
    return f"{weights:g} GB of weights, {grads:g} of gradients and {state:g} for Adam."
