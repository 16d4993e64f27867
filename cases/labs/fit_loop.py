"""A Keras-style training loop on Accelerate. It is a template: copy it and change it.

    trainer = Trainer(Accelerator(), model, objective, [optimizer], metrics={"accuracy": ...})
    history = trainer.fit(train_loader, validation_loader, epochs=10, patience=2)
    trainer.evaluate(test_loader)

`fit` calls `epoch`, which calls `step`; override the layer that your problem changes. Nothing here
names a device or a precision: the Accelerator decides both.
"""

import copy
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from accelerate import Accelerator
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader
from torchmetrics import Metric

Logs = dict[str, float]


class Result(NamedTuple):
    """What an objective returns for a batch. Every tensor has one row for each sample."""

    losses: dict[str, Tensor]  # already weighted, not reduced: use reduction="none"
    predictions: Tensor
    targets: Tensor


class Trainer:
    def __init__(
        self,
        accelerator: Accelerator,
        model: nn.Module,
        objective: Callable[[nn.Module, Any], Result],
        optimizers: Sequence[Optimizer],
        *,
        schedulers: Sequence[LRScheduler] = (),
        metrics: Mapping[str, Metric] | None = None,
        max_norm: float | None = None,
    ) -> None:
        """For several networks, pass one module that holds them and runs them in its `forward`.

        Schedulers step once an epoch, so a schedule means the same on any number of ranks.
        """
        self.accelerator, self.objective, self.max_norm = accelerator, objective, max_norm
        self.model, *self.optimizers = accelerator.prepare(model, *optimizers)
        self.schedulers = schedulers  # not prepared: that would step them once for each rank
        self.metrics = {name: m.to(accelerator.device) for name, m in (metrics or {}).items()}
        for metric in self.metrics.values():
            # `epoch` gives every rank all the samples. A second sync would count them twice.
            metric.distributed_available_fn = lambda: False
        self.history: list[Logs] = []
        self.best_epoch = 0
        self.console = Console(file=sys.stderr, quiet=not accelerator.is_main_process)

    def step(self, batch: Any) -> Result:
        """Learn from one batch: one backward pass on the summed losses, then every optimizer."""
        with self.accelerator.accumulate(self.model):
            result = self.objective(self.model, batch)
            self.accelerator.backward(sum(loss.mean() for loss in result.losses.values()))
            if self.max_norm and self.accelerator.sync_gradients:
                self.accelerator.clip_grad_norm_(self.model.parameters(), self.max_norm)
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return result

    def epoch(self, loader: DataLoader, training: bool, title: str) -> Logs:
        """One pass over a prepared loader. Every rank returns the same means over all samples."""
        self.model.train(training)
        for metric in self.metrics.values():
            metric.reset()
        totals: dict[str, Any] = defaultdict(float)
        samples = 0
        hidden = self.console.quiet or not (self.console.is_terminal or self.console.is_jupyter)
        for batch in track(loader, title, console=self.console, transient=True, disable=hidden):
            with torch.set_grad_enabled(training):
                result = self.step(batch) if training else self.objective(self.model, batch)
            losses = {name: loss.detach() for name, loss in result.losses.items()}
            # Accelerate pads the last batch so that all ranks have one. This drops the padding.
            losses, predictions, targets = self.accelerator.gather_for_metrics(
                (losses, result.predictions.detach(), result.targets)
            )
            samples += len(targets)
            for name, loss in losses.items():
                totals[name] += loss.float().sum()
            for metric in self.metrics.values():
                metric.update(predictions, targets)
        if not samples:
            raise ValueError(f"{title}: the loader gave no batches")
        means = {name: float(total) / samples for name, total in totals.items()}
        scores = {name: float(metric.compute()) for name, metric in self.metrics.items()}
        return {**means, "loss": sum(means.values()), **scores, "samples": samples}

    def evaluate(self, loader: DataLoader) -> Logs:
        return self.epoch(self.accelerator.prepare_data_loader(loader), False, "evaluating")

    def fit(
        self,
        train: DataLoader,
        validation: DataLoader,
        *,
        epochs: int,
        monitor: str = "val_loss",
        mode: Literal["min", "max"] = "min",
        patience: int | None = None,
        checkpoint: Path | None = None,
    ) -> list[Logs]:
        """Train until `monitor` has not improved for `patience` epochs, or for `epochs`.

        Leaves the best epoch's weights in the model, and in `checkpoint`. Returns the history.
        """
        train, validation = self.accelerator.prepare(train, validation)
        network = self.accelerator.unwrap_model(self.model)
        best_score, best_weights = math.inf, None
        self.history, self.best_epoch = [], 0
        for epoch in range(1, epochs + 1):
            logs = {"epoch": epoch, "lr": self.optimizers[0].param_groups[0]["lr"]}
            logs |= self.epoch(train, True, f"epoch {epoch}/{epochs}")
            scores = self.epoch(validation, False, "validating")
            logs |= {f"val_{name}": value for name, value in scores.items()}
            if monitor not in logs:
                raise ValueError(f"cannot monitor {monitor!r}; choose from {', '.join(logs)}")
            self.history.append(logs)
            self.log(logs)

            for scheduler in self.schedulers:
                if isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step(logs[monitor])
                else:
                    scheduler.step()

            score = logs[monitor] if mode == "min" else -logs[monitor]
            if self.agreed(score < best_score):
                best_score, self.best_epoch = score, epoch
                best_weights = copy.deepcopy(network.state_dict())
                if checkpoint:
                    self.save(best_weights, checkpoint)
            elif patience is not None and epoch - self.best_epoch >= patience:
                break
        if best_weights is not None:
            network.load_state_dict(best_weights)
        self.accelerator.wait_for_everyone()
        return self.history

    def agreed(self, decision: bool) -> bool:
        """Rank 0's decision, on every rank. A rank that stopped alone would hang the others."""
        votes = torch.tensor([int(decision)], device=self.accelerator.device)
        return bool(self.accelerator.gather(votes)[0])

    def save(self, weights: dict[str, Tensor], path: Path) -> None:
        """Write under another name first, so that a crash cannot damage the best so far."""
        draft = path.with_name(f"{path.name}.part")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.accelerator.save(weights, draft)
        if self.accelerator.is_main_process:
            draft.replace(path)

    def log(self, logs: Logs) -> None:
        """Print an epoch's line, and pass it to the Accelerator's trackers if it has any."""
        shown = ["epoch", "loss", "val_loss", *(f"val_{name}" for name in self.metrics)]
        self.console.out(*(f"{name} {logs[name]:.4g}" for name in shown), sep="  ", highlight=False)
        self.accelerator.log(logs, step=int(logs["epoch"]))
