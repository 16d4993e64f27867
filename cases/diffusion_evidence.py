"""What latent_diffusion.py measures about itself, kept apart so that its loop stays plain."""

from argparse import Namespace
from collections.abc import Callable, Sequence

import torch
from accelerate import Accelerator
from claims import Report
from torch import Tensor, nn

_WIRING = """\
images --> encoder --> latents --+--> decoder --> reconstruction + 0.1 KL
                                 |
                        attached or detached
                                 |
                                 +--> add noise --> UNet --> noise MSE
                                                     ^
class name --> frozen CLIP text encoder -------------+

The VAE (encoder and decoder) and the UNet train on the sum of both losses."""


def describe_wiring(
    report: Report, losses: Callable[[bool], dict[str, Tensor]], vae: nn.Module, unet: nn.Module
) -> None:
    """Take each loss's gradient on one batch, with the latents attached and then detached."""
    parts = {"encoder": vae.encoder, "decoder": vae.decoder, "UNet": unet}
    grads = {}
    for latents in ("attached", "detached"):
        with torch.random.fork_rng():  # the same noise both times
            terms = losses(latents == "detached")
        for name, loss in {**terms, "both": terms["diffusion"] + terms["vae"]}.items():
            grads[latents, name] = _gradients(loss, parts)

    def norms(latents: str, loss: str) -> list[str]:
        return ["None" if g is None else f"{g.norm():.3g}" for g in grads[latents, loss].values()]

    def gap(part: str, one: tuple[str, str], other: tuple[str, str]) -> float:
        actual, expected = grads[one][part], grads[other][part]
        if actual is None or expected is None:
            return float("nan")
        return float((actual - expected).norm() / expected.norm())

    report.section("The wiring", _WIRING)
    report.section(
        "Which loss trains what",
        "The norm of each loss's gradient, on one batch at the initial weights. None means that"
        " the loss does not reach that part.",
        columns=["loss", *parts],
        rows=[
            ["noise MSE, latents attached", *norms("attached", "diffusion")],
            ["noise MSE, latents detached", *norms("detached", "diffusion")],
            ["reconstruction + 0.1 KL", *norms("attached", "vae")],
        ],
    )
    report.section(
        "Which to choose",
        "Attached, the encoder also learns to make the noise easy to predict, which it can do by"
        " putting less of the image into the latents. Detach unless you want that. Detaching"
        " changes no loss value, and a second optimizer does not stand in for the"
        " detach: the graph decides what reaches .grad.",
    )
    alone, close = ("attached", "vae"), 1e-4
    attached, detached = (grads[key, "diffusion"]["encoder"] for key in ("attached", "detached"))
    norm = float("nan") if attached is None else float(attached.norm())
    report.above("attached: noise MSE's gradient on the encoder", norm, 0)
    report.equal("detached: that gradient is None (1 = yes)", detached is None, 1)
    report.above(
        "attached: it alters encoder's total grad (gap)",
        gap("encoder", ("attached", "both"), alone),
        close,
    )
    report.at_most(
        "detached: encoder's grad is the VAE loss's (gap)",
        gap("encoder", ("detached", "both"), alone),
        close,
    )
    report.at_most(
        "the UNet's grad is the same either way (gap)",
        gap("UNet", ("detached", "both"), ("attached", "both")),
        close,
    )


def weights(models: dict[str, nn.Module]) -> dict[str, Tensor]:
    """A flat copy of each model's weights."""
    return {
        name: torch.cat([p.detach().flatten() for p in model.parameters()])
        for name, model in models.items()
    }


def describe_training(
    report: Report,
    args: Namespace,
    accelerator: Accelerator,
    history: dict[int, dict[str, float]],
    models: dict[str, nn.Module],
    initial: dict[str, Tensor],
    optimizers: Sequence[torch.optim.Optimizer],
    max_norm: float,
) -> None:
    first, last, ranks = min(history), max(history), accelerator.num_processes
    shown = sorted({round(first + (last - first) * n / 4) for n in range(5)})
    keys = ("loss/diffusion", "loss/vae", "lr", "norm")
    setting = [
        f"Latents {args.latents}",
        "one optimizer" if len(optimizers) == 1 else "an optimizer for each model",
        f"{args.accumulate} x {args.batch_size} images a step",
        "bf16 autocast" if accelerator.mixed_precision == "bf16" else "float32",
        f"{ranks} DDP ranks" if ranks > 1 else "1 process",
        *([f"min-SNR at {args.snr_gamma:g}"] if args.snr_gamma else []),
        *([f"resumed after step {first - 1}"] if args.resume else []),
    ]
    report.section(
        "Training",
        ", ".join(setting) + ".",
        columns=["step", "noise MSE", "VAE loss", "learning rate", "unclipped grad norm"],
        rows=[[step, *(f"{history[step][key]:.3g}" for key in keys)] for step in shown],
    )
    report.facts["history"] = [{"step": step, **row} for step, row in history.items()]

    final = weights(models)
    moved = {name: float((final[name] - initial[name]).norm()) for name in models}
    if last > 1 or history[last]["lr"]:  # the warm-up starts at a rate of 0
        report.above("the VAE's weights move (distance)", moved["vae"], 0)
        report.above("the UNet's weights move", moved["unet"], 0)
    # No optimizer holds the text encoder, so a gradient that reached it would still be there.
    reached = sum(p.grad is not None for p in models["text encoder"].parameters())
    report.equal("frozen text encoder: tensors with a gradient", reached, 0)
    counts = [float(s["step"]) for optimizer in optimizers for s in optimizer.state.values()]
    farthest = max(counts, key=lambda count: abs(count - last), default=0)
    report.equal("Adam steps: one for each accumulation window", farthest, last)
    largest = max(row["norm/clipped"] for row in history.values())
    report.at_most("largest gradient norm after clipping", round(largest, 4), max_norm)
    if ranks > 1:
        copies = accelerator.gather(torch.cat([*final.values()])[None])
        report.equal("largest weight gap between ranks", float((copies - copies[0]).abs().max()), 0)


def _gradients(loss: Tensor, parts: dict[str, nn.Module]) -> dict[str, Tensor | None]:
    """Each part's gradient, flat, or None where the loss does not reach. Leaves .grad alone."""
    inputs = [p for part in parts.values() for p in part.parameters()]
    grads = iter(torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True))
    result = {}
    for name, part in parts.items():
        own = [g.flatten() for _ in part.parameters() if (g := next(grads)) is not None]
        result[name] = torch.cat(own).double() if own else None
    return result
