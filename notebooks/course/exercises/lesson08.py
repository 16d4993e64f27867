"""Lesson 8: a VAE and diffusion."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector as flat

from course.checking import exercise, require, same


@exercise("8.1", hint="Draw standard noise first. Then scale it and shift it.")
def reparameterized(draw: Callable[..., Tensor]) -> str:
    mean = torch.randn(500, 8, requires_grad=True)
    log_std = (torch.rand(500, 8) - 1.5).requires_grad_()
    latents = draw(mean, log_std)
    require(latents.shape == mean.shape, f"The draw has the shape {tuple(latents.shape)}.")
    require(latents.requires_grad, "The draw is cut off from the graph.")
    offset = (latents - mean).detach()
    noise = offset / log_std.detach().exp()
    spread = min(noise.std(0).mean(), noise.std(1).mean())  # shared noise has none along one axis
    require(
        abs(noise.mean()) < 0.1 and abs(spread - 1) < 0.1,
        f"In units of std, your draws lie {noise.mean():.2f} from the mean with a spread of"
        f" {spread:.2f}. A normal distribution gives 0 and 1.",
        "Each element needs its own `randn`, and the std is `log_std.exp()`.",
    )
    near = (noise.abs() < 1).float().mean()
    require(
        abs(near - 0.683) < 0.04,
        f"{near:.0%} of your draws lie within one std of the mean. Of normal ones, 68% do.",
        "The noise must come from `randn`.",
    )
    require(
        not same(draw(mean, log_std), latents),
        "A second call gave the very same draw.",
        "Draw new noise in every call, and set no seed there.",
    )
    grads = torch.autograd.grad(latents.sum(), (mean, log_std), materialize_grads=True)
    wanted = {"mean": torch.ones_like(mean), "log_std": offset}
    for (name, expected), grad in zip(wanted.items(), grads, strict=True):
        require(grad.any(), f"The values are right, but the gradient of `{name}` is all zero.")
        require(same(grad, expected, 1e-4), f"The gradient of `{name}` is not that of the draw.")
    return "The draws have the right mean and spread, and gradient reaches both inputs."


@exercise("8.2", hint="Add two parts that make up `latents`. Only one of them is in the graph.")
def a_tenth(for_denoiser: Callable[..., Tensor]) -> str:
    encoder, denoiser = nn.Linear(4, 3), nn.Linear(3, 3)
    x, noise = torch.randn(16, 4), torch.randn(16, 3)

    def gradients(passed_on: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        latents = encoder(x)
        given = passed_on(latents)
        require(same(given, encoder(x)), "The denoiser got other values than the latents.")
        recon, loss = latents.square().mean(), (denoiser(given + noise) - noise).square().mean()
        options = {"retain_graph": True, "materialize_grads": True}
        first, second = (torch.autograd.grad(t, encoder.weight, **options) for t in (recon, loss))
        return first[0], second[0]

    (recon, loss), (whole_recon, whole_loss) = gradients(for_denoiser), gradients(lambda z: z)
    share = (loss * whole_loss).sum() / whole_loss.square().sum()
    require(
        same(loss, 0.1 * whole_loss, 1e-4),
        f"The encoder got {share:.0%} of the noise loss's gradient.",
    )
    require(
        same(recon, whole_recon),
        "The reconstruction's gradient changed too.",
        "The decoder reads the same `latents`. Leave them as they are, and return a new tensor.",
    )
    return "The denoiser got the same latents, and the encoder 10% of the noise loss's gradient."


@exercise("8.3", hint="Return the sum of all three losses, with the latents detached.")
def one_module(answer: tuple[Callable[..., Any], ...]) -> str:
    everything, build, losses = answer
    nets = dict(zip(("encoder", "decoder", "denoiser"), build(), strict=True))
    module = everything(*nets.values())
    held = set(module.parameters())
    for name, net in nets.items():
        require(
            held.issuperset(net.parameters()),
            f"`parameters()` leaves out the {name}, so an engine would never update it.",
            "Keep each network in an attribute of its own, or all in an `nn.ModuleList`.",
        )
    torch.manual_seed(1)
    module().backward()
    torch.manual_seed(1)  # the same noise again
    total = sum(losses(*nets.values(), detach=True).values())
    for name, net in nets.items():
        grads = [p.grad for p in net.parameters()]
        require(all(grad is not None for grad in grads), f"The {name}'s `.grad` is None.")
        wanted = flat(torch.autograd.grad(total, list(net.parameters()), retain_graph=True))
        gap = (flat(grads) - wanted).norm() / wanted.norm()
        require(same(flat(grads), wanted), f"The {name}'s gradient is off by {gap:.0%}.")
    return "One module holds all three networks, and one backward pass gives each its gradient."
