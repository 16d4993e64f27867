"""Activation checkpointing trades memory for recomputation, and leaves the gradient as it was."""

import math
import sys
import warnings
from functools import partial

import lab_setup

import torch
from checkpointing_parts import DEPTHS, batch, chain, draw, exponent, measure
from claims import Report
from memory_parts import add_variant, gap, show_mistake, size
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import gradlab

args = add_variant(lab_setup.parser(__doc__)).parse_args()
report = Report()


def store_all(layers: nn.Sequential, x: Tensor) -> Tensor:
    return layers(x)


def store_sqrt(layers: nn.Sequential, x: Tensor) -> Tensor:
    """Keep the input of every sqrt(n)-th layer. Backward reruns one segment at a time."""
    stride = math.isqrt(len(layers))
    for start in range(0, len(layers), stride):
        x = checkpoint(layers[start : start + stride], x, use_reentrant=False)
    return x


def store_none(layers: nn.Sequential, x: Tensor) -> Tensor:
    """Backward recomputes each layer's input from the very start."""
    if len(layers) > 1:
        x = checkpoint(partial(store_none, layers[:-1]), x, use_reentrant=False)
    return layers[-1](x)


strategies = {"all": store_all, "every sqrt(n)-th": store_sqrt, "none": store_none}
runs = {name: [measure(forward, n) for n in DEPTHS] for name, forward in strategies.items()}
peaks = {name: [run.peak for run in series] for name, series in runs.items()}
reruns = {name: [run.recomputed for run in series] for name, series in runs.items()}
columns = ["activations stored", *(f"{n} layers" for n in DEPTHS)]
report.section(
    "Peak activation memory",
    "Backward needs each layer's activations. A checkpoint keeps only its input, and computes the"
    " rest again when backward arrives. These are live tensor bytes, without weights and .grad.",
    columns=columns,
    rows=[[name, *map(size, values)] for name, values in peaks.items()],
)
report.section(
    "Layer forwards run again during backward",
    "Storing every sqrt(n)-th costs one more forward pass. Storing none costs about n * n / 2.",
    columns=columns,
    rows=[[name, *values] for name, values in reruns.items()],
)
for name in ("every sqrt(n)-th", "none"):
    gaps = [gap(a.gradient, b.gradient) for a, b in zip(runs[name], runs["all"], strict=True)]
    report.equal(f"{name}: gap to the plain gradient", max(gaps), 0)
report.above("all: memory grows as n to the power", exponent(peaks["all"]), 0.9)
report.above("sqrt: memory grows as n to the power", exponent(peaks["every sqrt(n)-th"]), 0.35)
report.at_most("sqrt: and that power is at most", exponent(peaks["every sqrt(n)-th"]), 0.55)
report.at_most("none: memory grows as n to the power", exponent(peaks["none"]), 0.05)
report.equal("all: forwards run again", reruns["all"][-1], 0)
report.equal("sqrt: forwards run again", reruns["every sqrt(n)-th"][-1], DEPTHS[-1])
report.above("none: reruns grow as n to the power", exponent(reruns["none"]), 1.9)

if args.variant == "all":
    body, head = chain(2), chain(1)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
    with gradlab.watch(body=body, head=head) as trace, warnings.catch_warnings(action="ignore"):
        for _ in range(3):
            optimizer.zero_grad()
            hidden = checkpoint(body, batch(), use_reentrant=True)
            loss = head(hidden).square().mean()
            loss.backward()
            optimizer.step()
    seen = "Data does not require grad, so the checkpointed layers drop out of the graph."
    show_mistake(report, "a reentrant checkpoint on the input", seen, trace, "graph-cut")

report.figure(draw(peaks, reruns))
sys.exit(report.show())
