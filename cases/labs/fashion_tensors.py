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
        pixels = fashion_mnist._read_idx(folder, f"{part}-images-idx3-ubyte", (SIDE, SIDE))
        labels = fashion_mnist._read_idx(folder, f"{part}-labels-idx1-ubyte", ())
    except fashion_mnist.DataError as error:
        options.refuse(str(error))
    images = torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(-1, 1, SIDE, SIDE)
    if len(images) != len(labels):
        options.refuse(f"{folder} holds {len(images)} {part} images but {len(labels)} labels")
    if max(labels) >= len(fashion_mnist.CLASSES):
        options.refuse(f"{folder} holds the label {max(labels)}; the classes are 0 to 9")
    return images.float().div_(127.5).sub_(1), torch.tensor([*labels])
