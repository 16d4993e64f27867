"""A training step with any of the four memory techniques. The planner runs the same code."""

import contextlib
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch
from tensor_memory import Meter
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from workloads import loss_of

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Recipe:
    """The fields run from the least intrusive technique to the most."""

    micro_batch: int | None = None  # same gradient, same arithmetic
    checkpointing: bool = False  # same gradient, one more forward pass
    adam_8bit: bool = False  # rounds the optimizer's state
    half: bool = False  # rounds the gradient, and moves the masters and their step to the host

    def __str__(self) -> str:
        names = (f"micro-batches of {self.micro_batch}", "checkpointing", "8-bit Adam", "bf16 copy")
        return " + ".join(itertools.compress(names, self.uses)) or "plain float32 Adam"

    @property
    def uses(self) -> tuple[bool, ...]:
        return bool(self.micro_batch), self.checkpointing, self.adam_8bit, self.half


class Trainer:
    """Takes over a float32 model. Train inside `with trainer.meter:` to measure the memory."""

    def __init__(self, model: nn.Module, recipe: Recipe, device: torch.device) -> None:
        self.model, self.recipe, self.device = model.train(), recipe, device
        self.working = self.masters = [p for p in model.parameters() if p.requires_grad]
        self.meter = Meter()
        if recipe.checkpointing:
            _checkpoint(model)
        if recipe.half:
            self.masters = [nn.Parameter(p.detach().to(HOST, copy=True)) for p in self.working]
            with self.meter.host():
                self.meter.hold(self.masters)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = self._place(tensor.data)
        self.meter.hold(model.parameters(), model.buffers())

    def backward(self, batch: Tensor) -> Tensor:
        """Add the batch's gradient to the masters, and return its loss."""
        losses = []
        for inputs in batch.split(self.recipe.micro_batch or len(batch)):
            loss = loss_of(self.model, self._place(inputs)) * (len(inputs) / len(batch))
            loss.backward()
            losses.append(loss.detach())
            if self.recipe.half:
                self._send_gradients()
        return sum(losses)

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        with self.meter.host() if self.recipe.half else contextlib.nullcontext():
            optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def refresh(self) -> None:
        """Round the updated masters into the working copy."""
        if self.recipe.half:
            for weight, master in zip(self.working, self.masters, strict=True):
                weight.copy_(master)

    def _send_gradients(self) -> None:
        """Micro-batches add up on the host in float32, where small terms are not rounded off."""
        with self.meter.host():
            for weight, master in zip(self.working, self.masters, strict=True):
                if weight.grad is not None:
                    grad = weight.grad.to(HOST, torch.float32)
                    master.grad = grad if master.grad is None else master.grad.add_(grad)
        self.model.zero_grad()

    def _place(self, tensor: Tensor) -> Tensor:
        halve = self.recipe.half and tensor.is_floating_point()
        return tensor.to(self.device, torch.bfloat16 if halve else tensor.dtype)


def adam(parameters: Iterable[Tensor], eight_bit: bool, lr: float = 1e-3) -> torch.optim.Optimizer:
    if eight_bit:
        from bitsandbytes.optim import Adam8bit

        return Adam8bit(parameters, lr=lr)
    return torch.optim.Adam(parameters, lr=lr, fused=True)  # fused makes no temporary tensors


def _checkpoint(model: nn.Module) -> None:
    """Use transformers' own switch, or else checkpoint the model's largest list of layers."""
    if getattr(model, "supports_gradient_checkpointing", False):
        model.activation_checkpointing_enable({"use_reentrant": False})
        return
    lists = [m for m in model.modules() if isinstance(m, nn.Sequential | nn.ModuleList)]
    layers = max(lists, key=lambda m: sum(p.numel() for p in m.parameters()), default=model)
    if isinstance(layers, nn.Sequential):
        segments = max(1, round(math.sqrt(len(layers))))
        layers.forward = partial(checkpoint_sequential, [*layers], segments, use_reentrant=False)
    else:
        for layer in layers.children():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
