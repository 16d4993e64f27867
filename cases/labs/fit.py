"""Train the fixture's CNN with the Keras-style template in fit_loop.py, and test the template.

From a notebook: notebook_launcher(fit.main, (["--epochs", "3"],), num_processes=2)
"""

import argparse
import copy
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import lab_setup

import fashion_tensors
import hardware
import options
import requirements
import torch
from accelerate import Accelerator
from accelerate.utils import is_torch_xla_available, set_seed
from claims import Report
from matplotlib.figure import Figure
from networks import Net
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import gradlab

if problem := requirements.missing("torchmetrics"):
    options.refuse(problem)

from fit_loop import Logs, Result, Trainer
from torchmetrics.classification import MulticlassAccuracy


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = lab_setup.parser(__doc__)
    add, count = parser.add_argument, {"type": options.positive, "metavar": "N"}
    add("--data", **options.OPTIONS["--data"])
    add("--epochs", **count, help="at most N epochs (default 12, or 3 with --data)")
    add("--patience", **count, default=2, help="stop after N epochs with no gain (default 2)")
    add("--batch-size", **count, default=32, help="shared out over the ranks (default 32)")
    add("--losses", type=int, choices=(1, 2), default=1, help="2 adds a penalty on large logits")
    add("--optimizers", type=int, choices=(1, 2), default=1, help="2 gives the last layer its own")
    add("--mixed-precision", choices=("no", "bf16", "fp16"), help="(default: Accelerate's setting)")
    add("--variant", choices=("all", "correct"), default="all", help="correct: no mistake")
    args = parser.parse_args(argv)
    args.epochs = args.epochs or (3 if args.data else 12)
    return args


def datasets(folder: Path | None) -> list[TensorDataset]:
    """Training, validation and test sets. Odd sizes give the metrics a ragged last batch."""
    if folder is None:
        parts = (tensor.split([352, 79, 81]) for tensor in fashion_tensors.training_set())
        return [TensorDataset(*part) for part in zip(*parts, strict=True)]
    images, labels = fashion_tensors.training_set(folder)
    held = len(labels) // 12 + 1
    train, validation = (
        TensorDataset(images[s], labels[s]) for s in (slice(held, None), slice(held))
    )
    return [train, validation, TensorDataset(*fashion_tensors.test_set(folder))]


def objective(model: nn.Module, batch: Any, terms: int) -> Result:
    images, labels = batch
    logits = model(images)
    losses = {"cross_entropy": cross_entropy(logits, labels, reduction="none")}
    if terms == 2:
        losses["z_loss"] = 1e-2 * logits.logsumexp(1).square()
    return Result(losses, logits, labels)


def build(accelerator: Accelerator, args: argparse.Namespace, kind: type = Trainer) -> Trainer:
    set_seed(0)
    model = Net()
    parameters = [*model.parameters()]
    groups = [parameters] if args.optimizers == 1 else [parameters[:-2], parameters[-2:]]
    optimizers = [torch.optim.Adam(group, lr=1e-3) for group in groups]
    return kind(
        accelerator,
        model,
        partial(objective, terms=args.losses),
        optimizers,
        schedulers=[torch.optim.lr_scheduler.CosineAnnealingLR(o, args.epochs) for o in optimizers],
        metrics={"accuracy": MulticlassAccuracy(10, average="micro")},
    )


def plain_scores(model: nn.Module, data: TensorDataset, terms: int) -> tuple[float, int]:
    """The mean loss and the number right, with no ranks, padding or metric objects."""
    loss, right = 0.0, 0
    with torch.no_grad():
        for batch in DataLoader(data, 256):
            result = objective(model, batch, terms)
            loss += float(sum(result.losses.values()).sum())
            right += int((result.predictions.argmax(1) == result.targets).sum())
    return loss / len(data), right


def gradient_gap(trainer: Trainer, batch: tuple[Tensor, ...]) -> float:
    """How far the gradient of one `step`, over all ranks, is from plain PyTorch's on the batch."""
    accelerator, plain, seen = trainer.accelerator, Net(), []
    plain.load_state_dict(accelerator.unwrap_model(trainer.model).state_dict())
    loss = sum(trainer.objective(plain, batch).losses.values()).mean()
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*plain.parameters()])])
    for optimizer in trainer.optimizers:
        optimizer.optimizer.register_step_pre_hook(
            lambda inner, *_: seen.extend(
                copy.deepcopy(p.grad) for p in inner.param_groups[0]["params"]
            )
        )
    share = (tensor.chunk(accelerator.num_processes)[accelerator.process_index] for tensor in batch)
    trainer.step([tensor.to(accelerator.device) for tensor in share])
    actual = torch.cat([gradient.flatten().cpu() for gradient in seen])
    return float((actual - expected).norm() / expected.norm())


def weight_gap(trainer: Trainer) -> float:
    """The largest difference between a weight on rank 0 and the same weight on another rank."""
    weights = nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    copies = trainer.accelerator.gather(weights[None])
    return float((copies - copies[0]).abs().max())


class Forgetful(Trainer):
    """The classic mistake, when overriding `step`: nothing clears the gradients."""

    def step(self, batch: Any) -> Result:
        result = self.objective(self.model, batch)
        self.accelerator.backward(sum(loss.mean() for loss in result.losses.values()))
        for optimizer in self.optimizers:
            optimizer.step()
        return result


def draw(history: list[Logs], best_epoch: int) -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    epochs = [logs["epoch"] for logs in history]
    for axis, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        axis.plot(epochs, [logs[name] for logs in history], "o-", label="training")
        axis.plot(epochs, [logs[f"val_{name}"] for logs in history], "s-", label="validation")
        axis.axvline(best_epoch, color="gray", linestyle=":", label="best checkpoint")
        axis.set(title=name.capitalize(), xlabel="epoch")
        axis.locator_params("x", integer=True)
        axis.legend()
    return figure


def main(argv: Sequence[str] | None = None) -> Report:
    args, report = parse(argv), Report()
    launched = int(os.environ.get("WORLD_SIZE", 1))
    train, validation, test = sets = datasets(args.data)
    if args.batch_size % launched or args.batch_size > len(train):
        options.refuse(f"--batch-size must divide by {launched} ranks and be at most {len(train)}")
    # Ranks with no device each must be told so, or they train as unsynchronised copies.
    on_cpu = hardware.choose(launched, torch.float32).type == "cpu" and not is_torch_xla_available()
    accelerator = Accelerator(cpu=on_cpu, mixed_precision=args.mixed_precision)
    ranks, checkpoint = accelerator.num_processes, args.out / "fit-best.pt"
    loader = partial(DataLoader, batch_size=args.batch_size // ranks)

    # This is all that a user of the template writes.
    trainer = build(accelerator, args)
    history = trainer.fit(
        loader(train, shuffle=True),
        loader(validation),
        epochs=args.epochs,
        patience=args.patience,
        checkpoint=checkpoint,
    )
    tested = trainer.evaluate(loader(test))

    wrapper = type(trainer.model).__name__
    report.facts |= {"ranks": ranks, "wrapper": wrapper, "history": history, "test": tested}
    report.section(
        "History",
        f"{wrapper} on {ranks} {accelerator.device.type} process{'es' * (ranks > 1)}, mixed"
        f" precision: {accelerator.mixed_precision}. {len(train):,} images to train on,"
        f" {len(validation):,} to validate and {len(test):,} to test. Epoch {trainer.best_epoch}"
        f" had the lowest validation loss, and its weights score {tested['accuracy']:.2%} on the"
        " test set.",
        columns=["epoch", "rate", "loss", "accuracy", "val. loss", "val. accuracy"],
        rows=[
            [h["epoch"], f"{h['lr']:.2e}"]
            + [f"{h[key]:.3f}" for key in ("loss", "accuracy", "val_loss", "val_accuracy")]
            for h in history
        ],
    )

    # The references below are float32, so half precision is held to its own rounding.
    tolerance = 1e-4 if accelerator.mixed_precision == "no" else 0.1
    best = min(history, key=lambda logs: logs["val_loss"])
    saved = Net()
    saved.load_state_dict(torch.load(checkpoint, map_location="cpu", weights_only=True))
    best_gap = abs(plain_scores(saved, validation, args.losses)[0] / best["val_loss"] - 1)
    test_loss, right = plain_scores(saved, test, args.losses)
    counted = [history[-1]["samples"], history[-1]["val_samples"], tested["samples"]]
    step_gap = gradient_gap(build(accelerator, args), train[: args.batch_size])

    if launched > 1:
        report.equal("ranks that train together", ranks, launched)
        report.equal("largest weight gap between ranks", weight_gap(trainer), 0)
    report.at_most("a step's gradient equals plain PyTorch's", step_gap, tolerance)
    report.equal("samples that the metrics counted", sum(counted), sum(map(len, sets)))
    report.at_most(
        "test loss equals a plain loop's", abs(tested["loss"] / test_loss - 1), tolerance
    )
    if accelerator.mixed_precision == "no":
        report.equal(
            "test images right, as in a plain loop", round(tested["accuracy"] * len(test)), right
        )
    report.at_most("the checkpoint has the best val. loss", best_gap, tolerance)
    due = min(args.epochs, best["epoch"] + args.patience)
    report.equal("epochs run: best + patience, or all", len(history), due)
    report.above("test accuracy", tested["accuracy"], 0.88 if len(train) > 50_000 else 0.3)

    if args.variant == "all":
        few = accelerator.prepare(loader(TensorDataset(*train[: 6 * args.batch_size])))
        norms, found = {}, {}
        for kind in (Trainer, Forgetful):
            other = build(accelerator, args, kind)
            with gradlab.watch(model=other.model) as trace:
                other.epoch(few, True, kind.__name__)
            norms[kind.__name__] = trace.scalars()["grad/norm"]
            found[kind] = trace.findings(select=["stale-gradient"])
        report.section(
            "Mistake: a custom step with no zero_grad",
            "Every update then uses the sum of all gradients so far. The loss may still fall, so"
            " the history hides it. gradlab reports:",
            quote="\n".join(f"{f.severity}[{f.rule}]: {f.message}" for f in found[Forgetful]),
            columns=["step of", f"gradient norm at step {len(few)}"],
            rows=norms.items(),
        )
        report.equal("with zero_grad: gradlab's warnings", len(found[Trainer]), 0)
        report.above("no zero_grad: gradlab's warnings", len(found[Forgetful]), 0)

    if accelerator.is_main_process:
        report.figure(draw(history, trainer.best_epoch), script=__file__)
        report.files["best weights"] = str(checkpoint)
    return report


if __name__ == "__main__":
    report = main()
    sys.exit(report.show())
