"""Fashion-MNIST as tensors: images in [-1, 1] of shape (n, 1, 28, 28), and their labels."""

from pathlib import Path

import fashion_mnist
import options
import torch
from fashion_mnist import SIDE
from torch import Tensor


def training_set(folder: Path = fashion_mnist.BUNDLED) -> tuple[Tensor, Tensor]:
    return _load(folder, "train")


def test_set(folder: Path) -> tuple[Tensor, Tensor]:
    return _load(folder, "t10k")


def _load(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    try:
        pixels, labels = fashion_mnist.read(folder, part)
    except fashion_mnist.DataError as error:
        options.refuse(str(error))
    images = torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(-1, 1, SIDE, SIDE)
    if max(labels) >= len(fashion_mnist.CLASSES):
        options.refuse(f"{folder} holds the label {max(labels)}; the classes are 0 to 9")
    return images.float().div_(127.5).sub_(1), torch.tensor([*labels])
