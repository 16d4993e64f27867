"""Lesson 7: Accelerate, and two ranks."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from accelerate import Accelerator, PartialState
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

from course.checking import Wrong, exercise, is_number, require, same, shown
from course.ranks import RANKS, launch


class _Counting(Accelerator):
    """Counts the use of what it prepares, since going around it changes no gradient here."""

    def __init__(self) -> None:
        super().__init__(cpu=True)
        self.used: Counter[str] = Counter()
        self.loader: DataLoader | None = None

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        wrapper = nn.Sequential(model)  # a new object, as DDP's wrapper is
        wrapper.register_forward_hook(lambda *_: self.used.update(["model"]))
        return super().prepare_model(wrapper, *args, **kwargs)

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return model[0] if isinstance(model, nn.Sequential) else model

    def prepare_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().prepare_optimizer(*args, **kwargs)
        step = optimizer.step

        def counted(*args: Any, **kwargs: Any) -> Any:
            self.used["optimizer"] += 1
            return step(*args, **kwargs)

        optimizer.step = counted
        return optimizer

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> DataLoader:
        self.loader = super().prepare_data_loader(*args, **kwargs)
        return self.loader

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.used["backward"] += 1
        if self.loader is not None and self.gradient_state.active_dataloader is self.loader:
            self.used["loader"] += 1
        super().backward(loss, **kwargs)

    def gather(self, tensor: Tensor) -> Tensor:
        """Between ranks, only the values travel."""
        if self.num_processes == 1:
            return tensor
        return torch.cat([torch.atleast_1d(tensor.detach())] * self.num_processes)

    def reduce(self, tensor: Tensor, reduction: str = "sum", scale: float = 1.0) -> Tensor:
        total = scale * (tensor + (self.num_processes - 1) * tensor.detach())
        return total / self.num_processes if reduction == "mean" else total


@contextmanager
def _as_rank(rank: int, ranks: int) -> Iterator[_Counting]:
    """An accelerator that takes itself for one of several ranks, with no other process."""
    accelerator = _Counting()
    place = {"num_processes": ranks, "process_index": rank, "local_process_index": rank}
    with patch.multiple(accelerator.state, **place), patch.multiple(PartialState(), **place):
        yield accelerator


@exercise("7.1", hint="Pass all three to `accelerator.prepare`, and use what it returns.")
def moved_to_accelerate(train: Callable[..., object]) -> str:
    batches = [(torch.randn(2, 2), torch.randn(2, 1)) for _ in range(3)]
    start = nn.Linear(2, 1, bias=False)
    reference = deepcopy(start)
    for x, target in batches:
        (grad,) = torch.autograd.grad(mse_loss(reference(x), target), reference.weight)
        reference.weight.data -= 0.1 * grad

    for rank, ranks in ((0, 1), (0, 2), (1, 2)):
        # Every rank is dealt the same batches, so DDP's mean is each rank's own gradient.
        rows = [row for batch in batches for _ in range(ranks) for row in zip(*batch, strict=True)]
        model = deepcopy(start)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with _as_rank(rank, ranks) as accelerator:
            train(accelerator, model, optimizer, DataLoader(rows, batch_size=2))
        if ranks == 1:
            _require_all_prepared(accelerator.used)
        seen = f"is {shown(model.weight)}, and plain torch's is {shown(reference.weight)}."
        right = same(model.weight, reference.weight)
        require(
            right or ranks > 1,
            f"Your weight {seen}",
            "Each batch needs one `zero_grad`, one `backward` and one `step`.",
        )
        require(
            right,
            f"That is right on one rank. But as rank {rank} of {ranks}, your weight {seen}",
            "DDP already takes the mean over the ranks. Every rank runs backward on its own plain"
            " loss, and every rank steps.",
        )
    return (
        "Everything went through Accelerate. Alone, and playing each of two ranks, it reached"
        f" plain torch's {shown(model.weight)}."
    )


def _require_all_prepared(used: Counter[str]) -> None:
    require(used["model"], "No prepared model was called, so ranks would not average gradients.")
    require(
        used["backward"],
        "`accelerator.backward` was never called, so it could not scale the loss.",
        "It takes the place of `loss.backward()`.",
    )
    require(used["loader"], "No prepared loader was read, so every rank would get every batch.")
    require(used["optimizer"], "No prepared optimizer took a step.")


def _gradient(weight: float, targets: list[float]) -> Tensor:
    w = torch.tensor(weight, requires_grad=True)
    return torch.autograd.grad((w - torch.tensor(targets)).square().mean(), w)[0]


@exercise("7.2", hint="Work out each rank's own gradient first. DDP then takes their mean.")
def uneven_batches(answer: object) -> str:
    first, second = _gradient(0.0, [1.0, 1.0, 1.0]), _gradient(0.0, [5.0])
    require(
        not is_number(answer, _gradient(0.0, [1.0, 1.0, 1.0, 5.0])),
        "That is the gradient of one batch with all four examples.",
        "DDP never learns how many examples a rank had.",
    )
    require(not is_number(answer, first + second), "That is the sum of the ranks' gradients.")
    require(is_number(answer, (first + second) / 2), f"The ranks do not get {answer}.")
    return f"The ranks' own gradients are {shown(first)} and {shown(second)}, and count equally."


@exercise("7.3", hint="Keep the names `accelerator` and `model`, and save the script again.")
def one_model_on_two_ranks(script: str) -> str:
    require(Path(script).is_file(), f"There is no {script}.", "Run the cell that writes it.")
    try:
        ranks = launch(script)
    except RuntimeError as error:
        raise Wrong(f"The launch failed: {error}") from None
    require(all(rank["grads"] for rank in ranks), "A rank never took a step.")
    for rank in ranks:
        seen = f"The world size is {rank['world_size']}, and `model` is a `{rank['wrapper']}`."
        require(rank["world_size"] == RANKS, seen, "See the table of launches above.")
        require(
            rank["wrapper"] == "DistributedDataParallel",
            seen,
            "Only `prepare` wraps a model. Keep what it returns as `model`.",
        )
    weight, wanted = 0.0, []
    for _ in range(4):
        wanted.append(_gradient(weight, [1.0, 3.0]).item())
        weight -= 0.25 * wanted[-1]
    for index, rank in enumerate(ranks):
        grads = torch.tensor(rank["grads"])
        require(
            same(grads, torch.tensor(wanted)),
            f"{seen} But rank {index} stepped on {shown(grads)}, where the means over both ranks"
            f" are {shown(torch.tensor(wanted))}.",
            "Call the wrapper itself, on batches from the prepared loader.",
        )
        require(is_number(rank["weight"], weight), f"Rank {index} ended at {rank['weight']:.4g}.")
    return f"{seen} Both ranks stepped on the mean gradient, and ended at {weight:.4g}."
