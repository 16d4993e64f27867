"""Lesson 6: several optimizers, and a GAN."""

from collections import OrderedDict
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.nn.utils import parameters_to_vector as flat

from course.checking import Wrong, exercise, require, same

RATE = 0.1


@exercise("6.1", hint="Every parameter belongs in exactly one optimizer. Their rates add up.")
def one_optimizer_each(make_optimizers: Callable[..., Any]) -> str:
    layers = OrderedDict(body=nn.Linear(3, 4), norm=nn.LayerNorm(4), head=nn.Linear(4, 1))
    model = nn.Sequential(layers).double()
    made = make_optimizers(model)
    optimizers = [made] if isinstance(made, torch.optim.Optimizer) else list(made)
    held = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    for step in range(2):  # momentum shows only in the second
        model.zero_grad()
        model(torch.randn(8, 3).double()).square().mean().backward()
        before = {n: (p.detach().clone(), p.grad.clone()) for n, p in model.named_parameters()}
        for optimizer in optimizers:
            optimizer.step()
        for name, parameter in model.named_parameters():
            start, grad = before[name]
            update, wanted = start - parameter.detach(), 0.1 if name.startswith("head") else 0.01
            holders = sum(p is parameter for p in held)
            require(holders, f"`{name}` gets a gradient, but is in no optimizer.")
            rate = update.norm() / grad.norm()
            require(holders == 1, f"`{name}` is updated {holders} times, at {rate:.3g} in all.")
            require(
                same(update, wanted * grad),
                f"In step {step}, `{name}` did not move by {wanted} times its gradient: its rate"
                f" was {rate:.3g}.",
                "Use plain SGD, at 0.1 for `head` and 0.01 for the rest.",
            )
    return "Each parameter was updated once: `body` and `norm` at 0.01, and `head` at 0.1."


def _gan() -> tuple[nn.Module, nn.Module]:
    discriminator = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
    return nn.Linear(1, 1).double(), discriminator.double()


def _gradient(loss: Tensor, model: nn.Module) -> Tensor:
    return flat(torch.autograd.grad(loss, list(model.parameters())))


@exercise("6.2", hint="`d_loss` must stop at `fake`, and `g_loss` must pass through it.")
def discriminator_first(gan_step: Callable[..., object]) -> str:
    generator, discriminator = _gan()
    optimizers = [torch.optim.SGD(m.parameters(), lr=RATE) for m in (generator, discriminator)]
    for step in range(3):
        real, noise = 2 + torch.randn(16, 1).double(), torch.randn(16, 1).double()
        old_g, old_d = (deepcopy(m).requires_grad_() for m in (generator, discriminator))
        try:
            gan_step(generator, discriminator, *optimizers, real, noise)
        except RuntimeError as error:
            if "a second time" not in str(error):
                raise
            raise Wrong("Both losses went back through the generator's graph.") from None
        d_loss = (softplus(-old_d(real)) + softplus(old_d(old_g(noise)))).mean()
        g_loss = softplus(-discriminator(old_g(noise))).mean()
        turns = [
            ("discriminator", "d_loss", d_loss, old_d, discriminator),
            ("generator", "g_loss", g_loss, old_g, generator),
        ]
        for name, loss_name, loss, old, new in turns:
            applied = (flat(old.parameters()) - flat(new.parameters())) / RATE
            wanted = _gradient(loss, old)
            require(applied.any(), f"Step {step} did not move the {name}.")
            require(
                same(applied, wanted),
                f"In step {step}, the {name}'s update was"
                f" {(applied - wanted).norm() / wanted.norm():.0%} off `{loss_name}`'s gradient.",
                f"Which `backward` calls have reached the {name} since its last `zero_grad`?",
            )
    return "For three steps, each model applied the gradient of its own loss, and nothing else."


@exercise("6.3", hint="Gradient passes through a frozen layer, and leaves nothing in it.")
def only_the_generator(generator_backward: Callable[..., object]) -> str:
    generator, discriminator = _gan()
    noise = torch.randn(16, 1).double()
    wanted = _gradient(softplus(-discriminator(generator(noise))).mean(), generator)
    written: list[Tensor] = []  # a look at `.grad` afterwards would miss one that was cleared
    for parameter in discriminator.parameters():
        parameter.register_post_accumulate_grad_hook(written.append)
        parameter.grad = torch.ones_like(parameter)  # as its own loss may have left it
    generator_backward(generator, discriminator, noise)
    grads = [p.grad for p in generator.parameters()]
    require(all(grad is not None for grad in grads), "The generator's `.grad` is None.")
    require(same(flat(grads), wanted), "The generator's `.grad` is not the gradient of `g_loss`.")
    require(not written, f"`backward` wrote {len(written)} gradients into the discriminator.")
    require(
        all(same(p.grad, torch.ones_like(p)) for p in discriminator.parameters()),
        "The discriminator's `.grad` held a gradient of its own, and lost it.",
        "Nothing reaches that `.grad` now, so there is nothing to clear.",
    )
    require(
        all(p.requires_grad for p in discriminator.parameters()),
        "The discriminator is still frozen, so its own turn would train nothing.",
        "Unfreeze it after `backward`.",
    )
    return "The generator got its whole gradient, and nothing was written into the discriminator."
