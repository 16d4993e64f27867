"""The command line that the case scripts and `gradlab run` share. Needs no torch."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

BACKWARD = ("loss1", "loss2", "sum", "twice", "retain")
ALIASES = dict(zip("abcd", BACKWARD, strict=False))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def backward_option(text: str) -> str:
    return ALIASES.get(text.lower(), text)


OPTIONS: dict[str, dict[str, Any]] = {
    "--backward": {
        "type": backward_option,
        "choices": BACKWARD,
        "default": "sum",
        "help": "how to call backward; a, b, c and d stand for the first four",
    },
    "--backend": {
        "choices": ("torch", "accelerate"),
        "default": "torch",
        "help": "plain PyTorch (the default) or Hugging Face Accelerate",
    },
    "--batch-size": {
        "type": positive,
        "default": 1,
        "metavar": "B",
        "help": "images a step, shared out over the ranks (default 1: every rank sees that image)",
    },
    "--steps": {"type": positive, "default": 1, "metavar": "N", "help": "train for N steps"},
    "--init": {
        "choices": ("constant", "xavier"),
        "default": "constant",
        "help": "weights start at 1.0 (the default) or at seeded Xavier values; biases at 0",
    },
    "--dtype": {
        "choices": ("float32", "float64", "bfloat16", "float16"),
        "default": "float32",
        "help": "of weights and images (default float32)",
    },
    "--data": {
        "type": Path,
        "metavar": "DIR",
        "help": "folder of Fashion-MNIST IDX files, gzipped or not (default: 512 bundled images)",
    },
}


def parse(description: str | None, flags: Collection[str] = OPTIONS) -> argparse.Namespace:
    """Read `flags` from the command line; the other options keep their defaults."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quiet", action="store_true", help="print no summary")
    for flag, spec in OPTIONS.items():
        if flag in flags:
            parser.add_argument(flag, **spec)
        else:
            parser.set_defaults(**{destination(flag): spec.get("default")})
    return parser.parse_args()


def destination(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def batch_problem(batch_size: int, ranks: int, images: int) -> str | None:
    """Why such a batch cannot be served, if it cannot."""
    if batch_size > images:
        return f"--batch-size {batch_size} is more than the {images} images in the data"
    if batch_size > 1 and batch_size % ranks:
        return (
            f"--batch-size {batch_size} does not divide by {ranks} ranks:"
            f" use a multiple of {ranks}, or 1 to give every rank the same image"
        )
    return None
