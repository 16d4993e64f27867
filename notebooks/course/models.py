"""Models and data that several lessons start from."""

from importlib import import_module

import torch
from torch import Tensor, nn

from course import paths  # noqa: F401

X, TARGET = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0]])  # the tiny models' one example


def tiny_models() -> tuple[nn.Linear, nn.Linear]:
    """`model` adds its two inputs, with weights [1, 1]. `model2` doubles its one, with weight 2."""
    model, model2 = nn.Linear(2, 1, bias=False), nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 1.0)
    nn.init.constant_(model2.weight, 2.0)
    return model, model2


def fashion_batch(size: int, start: int = 0) -> tuple[Tensor, Tensor]:
    """Fashion-MNIST images scaled to [-1, 1], of shape (size, 1, 28, 28), and their labels."""
    dataset = import_module("fashion_mnist")
    pixels, labels = dataset.read(dataset.BUNDLED)
    if not 0 <= start < start + size <= len(labels):
        raise ValueError(f"there are {len(labels)} images, so none is number {start + size - 1}")
    rows = slice(start, start + size)
    images = torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(-1, 1, 28, 28)
    return images[rows] / 127.5 - 1, torch.tensor(list(labels[rows]))
