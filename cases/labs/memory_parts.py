"""What the memory labs share: a device, data, comparisons of gradients, and their wording."""

import argparse
from collections.abc import Iterable
from typing import Any

import fashion_mnist
import hardware
import torch
from claims import Report
from matplotlib.figure import Figure
from torch import Tensor

import gradlab

DEVICE = hardware.choose()


def add_variant(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "--variant",
        choices=("all", "correct"),
        default="all",
        help="correct leaves out the deliberate mistakes (default all)",
    )
    return parser


def fashion(count: int) -> tuple[Tensor, Tensor]:
    """The first images, scaled to [-1, 1], and their labels."""
    pixels, labels = (
        torch.frombuffer(bytearray(b), dtype=torch.uint8) for b in fashion_mnist.read()
    )
    images = pixels.view(-1, 1, 28, 28)[:count] / 127.5 - 1
    return images.to(DEVICE), labels[:count].to(DEVICE, torch.long, copy=True)


def gradient(parameters: Iterable[Tensor]) -> Tensor:
    """Every `.grad` as one float64 vector. None counts as zeros."""
    grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in parameters)
    return torch.cat([grad.flatten() for grad in grads]).cpu().double()


def gap(actual: Tensor, expected: Tensor) -> float:
    """The distance between two vectors, as a share of the expected one's length."""
    return float((actual - expected).norm() / expected.norm())


def size(count: float) -> str:
    """Bytes in decimal units: 1 GB is 1e9."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.{1 if count >= 10 * scale else 2}f} {unit}"
    return f"{count:.0f} B"


def panels(count: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(5.6 * count, 4.2), layout="constrained")
    axes = figure.subplots(1, count)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def show_mistake(report: Report, title: str, text: str, trace: gradlab.Trace, rule: str) -> None:
    """Quote what gradlab found, and claim that `rule` is among it."""
    found = [finding for finding in trace.findings() if finding.rule == rule]
    report.section(f"The classic mistake: {title}", text, quote=str(found[0]) if found else "")
    report.above(f"the mistake draws {rule} (findings)", len(found), 0)
