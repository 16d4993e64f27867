"""What the cases share and none is about: options, device, ranks, initial weights and batches."""

import atexit
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import fashion_mnist
import hardware
import options
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class Fixture:
    """Reads the command line, and runs the same script in torch or Accelerate, on any ranks."""

    def __init__(
        self, description: str | None, flags: Collection[str] = options.OPTIONS, **defaults: object
    ) -> None:
        self.args = options.parse(description, flags, **defaults)
        self.rank = int(os.environ.get("RANK", 0))
        self.ranks = int(os.environ.get("WORLD_SIZE", 1))
        self.dtype: torch.dtype = getattr(torch, self.args.dtype)
        try:
            self.pixels, self.labels = fashion_mnist.read(self.args.data or fashion_mnist.BUNDLED)
        except fashion_mnist.DataError as error:
            options.refuse(str(error))
        if problem := options.batch_problem(self.args.batch_size, self.ranks, len(self.labels)):
            options.refuse(problem)

        self.device = hardware.choose(self.ranks)
        on_cpu = self.device == hardware.CPU
        if self.device.type == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # TF32 keeps only three digits
        if self.ranks > 1 and not on_cpu:
            torch.accelerator.set_device_index(self.device)
        if self.ranks > 1 and not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(self.device))
            atexit.register(_leave_group)

        self.accelerator = None
        if self.args.backend == "accelerate":
            from accelerate import Accelerator

            # Without cpu=True, CPU ranks would silently train as unsynchronised copies.
            self.accelerator = Accelerator(cpu=on_cpu)
        torch.manual_seed(0)

    def initialize(self, model: nn.Module) -> nn.Module:
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif self.args.init == "xavier":
                nn.init.xavier_uniform_(parameter)
            else:
                nn.init.ones_(parameter)
        return model.to(self.device, self.dtype)

    def prepare(self, *parts: Any) -> Any:
        """Wrap models and optimizers as the backend needs. One torch process needs nothing."""
        if self.accelerator:
            return self.accelerator.prepare(*parts)
        if self.ranks > 1:
            return [DistributedDataParallel(p) if isinstance(p, nn.Module) else p for p in parts]
        return parts

    def batches(self, progress: bool = True) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's share of each step's images, in file order, with their targets."""
        side, size = fashion_mnist.SIDE, self.args.batch_size
        pixels = torch.frombuffer(bytearray(self.pixels), dtype=torch.uint8).view(-1, 1, side, side)
        labels = torch.frombuffer(bytearray(self.labels), dtype=torch.uint8)
        for step in self._steps() if progress else range(self.args.steps):
            rows = torch.arange(step * size, (step + 1) * size) % len(labels)
            if size > 1:
                rows = rows.chunk(self.ranks)[self.rank]
            images = (pixels[rows] / 255 - 0.5) / 0.5
            # A column: a flat target would fail to broadcast, or do so along the wrong axis.
            target = labels[rows, None].expand(-1, 10)
            yield images.to(self.device, self.dtype), target.to(self.device, self.dtype)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """`loss.backward()`, or Accelerate's spelling of it."""
        if self.accelerator:
            self.accelerator.backward(loss, retain_graph=retain_graph)
        else:
            loss.backward(retain_graph=retain_graph)

    @contextmanager
    def averaging(self, *models: nn.Module) -> Iterator[None]:
        """Average over the ranks each `.grad` that a backward pass in the block writes.

        DDP all-reduces only the first backward after a forward. A second one adds each rank's
        own gradient to that average, and the ranks would silently drift apart.
        """
        with ExitStack() as hooks:
            if self.ranks > 1:
                for parameter in nn.ModuleList(models).parameters():
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(_average))
            yield

    def summarize(self, **models: nn.Module) -> None:
        """Print the gradients that the last step left."""
        if self.args.quiet or self.rank > 0:
            return
        for prefix, model in models.items():
            for name, parameter in getattr(model, "module", model).named_parameters(prefix):
                grad = parameter.grad
                text = "is None" if grad is None else f"sums to {grad.double().sum():.4e}"
                print(f"{name + '.grad':24} {text}")

    def _steps(self) -> Iterable[int]:
        steps = range(self.args.steps)
        if len(steps) == 1 or self.rank > 0:
            return steps
        from rich.console import Console
        from rich.progress import track

        return track(steps, f"training {self.args.backward:6}", console=Console())


def _average(parameter: Tensor) -> None:
    assert parameter.grad is not None
    dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


def _leave_group() -> None:
    if dist.is_initialized():  # Accelerate's end_training may have left it already
        dist.destroy_process_group()
