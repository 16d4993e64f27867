"""The command line that the case scripts and `gradlab run` share. Needs no torch."""

import argparse
import contextlib
import math
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

BACKWARD = ("loss1", "loss2", "sum", "twice", "retain")
ALIASES = dict(zip("abcd", BACKWARD, strict=False))
SETUPS = ("two-prepares", "wrapper", "two-accelerators")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def above_zero(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")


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

DIFFUSION: dict[str, dict[str, Any]] = {
    "--latents": {
        "choices": ("attached", "detached"),
        "default": "attached",
        "help": "whether the diffusion loss reaches the VAE's encoder (default attached)",
    },
    "--optimizers": {
        "type": int,
        "choices": (1, 2),
        "default": 1,
        "help": "one over both models (the default), or one for each",
    },
    "--snr-gamma": {
        "type": above_zero,
        "metavar": "G",
        "help": "weight the noise loss by min-SNR, commonly with 5 (default: no weighting)",
    },
    "--accumulate": {
        "type": positive,
        "default": 2,
        "metavar": "N",
        "help": "batches for each optimizer step (default 2)",
    },
    "--mixed-precision": {
        "choices": ("no", "bf16"),
        "default": "no",
        "help": "bf16 runs the forward passes under autocast",
    },
    "--stop-after": {
        "type": positive,
        "metavar": "N",
        "help": "save and stop after step N of the schedule",
    },
    "--resume": {"choices": ("latest",), "help": "continue from the latest checkpoint in --out"},
}

ZERO: dict[str, dict[str, Any]] = {
    "--setup": {"choices": SETUPS, "help": "train only this set-up (default: compare all three)"},
}

EVERY = OPTIONS | DIFFUSION | ZERO
EVERY["--out"] = {
    "type": Path,
    "default": Path("gradlab-out"),
    "metavar": "DIR",
    "help": "folder for the files that the case writes (default gradlab-out)",
}


def parse(
    description: str | None, flags: Collection[str] = OPTIONS, **defaults: object
) -> argparse.Namespace:
    """Read `flags` from the command line; the other options keep their defaults."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quiet", action="store_true", help="print no summary")
    for flag, spec in EVERY.items():
        if (name := destination(flag)) in defaults:
            spec = spec | {"default": defaults[name]}
            spec["help"] = spec["help"].split(" (default")[0] + " (default %(default)s)"
        if flag in flags:
            parser.add_argument(flag, **spec)
        else:
            parser.set_defaults(**{name: spec.get("default")})
    return parser.parse_args()


def refuse(problem: str) -> NoReturn:
    """End a script over wrong usage or input."""
    print(f"error: {problem}", file=sys.stderr)
    sys.exit(2)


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
