"""Lesson 10: loss scaling, master weights and the bytes that training takes."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from course.checking import exercise, is_number, require, same, shown


@exercise("10.1", hint="`scaler.unscale_(optimizer)` turns `.grad` into the true gradient.")
def unscale_then_clip(train_step: Callable[..., object]) -> str:
    # Not the default scale, and one gradient on each side of the limit.
    for spread, scale in ((10.0, 256.0), (0.1, 1024.0)):
        model = nn.Linear(8, 3)
        reference = copy.deepcopy(model)
        x, y = spread * torch.randn(16, 8), torch.randint(3, (16,))
        cross_entropy(reference(x), y).backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        expected = parameters_to_vector(p.grad for p in reference.parameters())

        arrived: list[Tensor] = []
        model.weight.register_hook(lambda grad, seen=arrived: seen.append(grad.norm()))
        before = parameters_to_vector(model.parameters()).detach()
        scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=1)
        train_step(model, torch.optim.SGD(model.parameters(), lr=1.0), scaler, x, y)
        applied = before - parameters_to_vector(model.parameters()).detach()
        require(
            same(applied, expected, tolerance=0.02),
            f"For a true gradient of norm {norm:.3g}, the optimizer got one of norm"
            f" {applied.norm():.3g}. It should get {expected.norm():.3g}.",
        )
        require(arrived[0] > norm * scale / 100, "`backward` ran on a loss that was not scaled.")
        require(
            scaler.get_scale() != scale,
            "The scaler never got to adjust its scale.",
            "End the step with `scaler.update()`.",
        )
    return "A large gradient was clipped to 1, and a small one arrived whole."


@exercise("10.2", hint="Apply the update to `master`, then round `master` into `weight`.")
def master_weights(update: Callable[..., object]) -> str:
    master, slope = torch.tensor([1.0, 2.0]), torch.tensor([1.0, -2.0])
    weight = nn.Parameter(master.bfloat16())
    expected = master.clone()
    for _ in range(100):
        (weight * slope).sum().backward()
        update(weight, master, 0.001)
        expected -= 0.001 * slope
    require(
        same(master, expected, tolerance=1e-3),
        f"After 100 steps `master` is {shown(master)}. In float32, SGD gets to {shown(expected)}.",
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
