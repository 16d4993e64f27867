"""A value that left torch is linked to a later call only where data flows from one to the other."""

import runpy
import textwrap

import pytest
import torch
from torch import nn

import gradlab

SCRIPT = """\
import random
import numpy as np, torch

class Rows(torch.utils.data.Dataset):
    def __len__(self): return 12
    def __getitem__(self, i): return torch.tensor(np.full(4, i / 12, "float32"))

class Scaled(torch.nn.Module):
    gain = random.random() + 1
    def forward(self, x, shift=0.0): return x * self.gain + shift
    def stored(self, x): return x * self.kept

def logged(h):
    print(h.mean().item())
    return h.shape[0] / 2

def measured(h):
    size = h.mean().item()
    return size * 2

def both(h):
    return random.random(), h.mean().item()

def weighted(x, weight, extra):
    print(extra)
    return x * weight

scaled, log, other = Scaled(), [], random.random()
for x in torch.utils.data.DataLoader(Rows(), 4):
    h, out = side(x), main(x)
{}
    out.square().mean().backward()
    log.append(side(x).sum().item())
"""


def status_of_side(folder, code):
    script = folder / "train.py"
    script.write_text(SCRIPT.format(textwrap.indent(code, "    ")))
    side, main = nn.Linear(4, 1), nn.Linear(4, 1)
    with gradlab.watch(side=side, main=main) as trace:
        runpy.run_path(str(script), {"side": side, "main": main})
    assert trace._record.failure is None
    assert torch.is_tensor(main.weight.grad) and side.weight.grad is None
    return {row["status"] for row in trace.routes() if row["module"] == "side"}


@pytest.mark.parametrize(
    "code",
    [
        "out = out * measured(h)",
        "_, size = both(h)\nout = out * (size + 1)",
        "out = weighted(out, h.mean().item() + 1, other)",
        "out = weighted(out, extra=other, weight=measured(h))",
        "out = scaled(out, measured(h))",
        "scaled.kept = measured(h)\nout = scaled.stored(out)",
        "out = sum(out * (v + 1) for v in h.flatten().tolist())",
        "sizes = [row.item() + 1 for row in h]\nout = out * torch.tensor(sizes)[:, None]",
        "out = out * torch.from_numpy(np.tanh(h.detach().numpy()))",
        "size = (lambda t: t.mean().item() + 1)(h)\nout = out * size",
        "size = measured(h)\ndef apply(t): return t * size\nout = apply(out)",
    ],
)
def test_value_that_comes_back(tmp_path, code):
    assert status_of_side(tmp_path, code) == {"cut"}


@pytest.mark.parametrize(
    "code",
    [
        "print(h.mean().item())",
        "out = out * logged(h)",
        "weight, size = both(h)\nout = out * weight",
        "out = weighted(out, other, h.mean().item())",
        "out = weighted(out, extra=measured(h), weight=other)",
        "scaled.kept = measured(h)\nout = scaled(out)",
        "out = out * (len(h.tolist()) / 3)",
        "array = h.detach().numpy()\nout = out * (array.shape[0] / 3)",
        "with torch.autocast('cpu', enabled=False):\n    print(h.mean().item())\nout = out * other",
    ],
)
def test_value_that_does_not(tmp_path, code):
    assert status_of_side(tmp_path, code) == {"unused"}
