"""One small training, which each stack runs in its own way, and its plain form to compare with."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import gradlab

FAULTS = {"no zero_grad": "stale-gradient", "detach": "graph-cut", "left out": "not-optimized"}
STEPS, FAULTY_STEPS = 23, 5  # the last steps of a correct run are steady


class Net(nn.Module):
    def __init__(self, fault=None, seed=0, outputs=1):
        super().__init__()
        torch.manual_seed(seed)
        self.cuts = fault == "detach"
        self.side, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)
        self.up, self.down, self.head = nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, outputs)

    def forward(self, x):
        side = self.side(x)
        hidden = self.down(torch.tanh(self.up(self.norm(x))))
        return self.head(hidden + (side.detach() if self.cuts else side))


def trained(model, fault):
    left_out = fault == "left out"
    return [p for name, p in model.named_parameters() if not (left_out and "side" in name)]


def adam(params):
    return torch.optim.Adam(params, lr=0.01, foreach=False)


def batch(step, part=0):
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(100 * step + part))
    return x, x.sum(1, keepdim=True)


def plain_gradients(model, parts=1, build=lambda model: [adam(model.parameters())], skip=0):
    """In each step, on one process, for the mean loss over that many parts of the data."""
    optimizers, found = build(model), []
    for step in range(skip + STEPS):
        model.zero_grad()
        for part in range(parts):
            x, y = batch(step, part)
            (mse_loss(model(x), y) / parts).backward()
        found.append({name: p.grad.clone() for name, p in model.named_parameters()})
        for optimizer in optimizers:
            optimizer.step()
    return found[skip:]


def assert_judged(train, fault, expected, rules=FAULTS, prefix="model.", **options):
    """`train(fault, steps)` draws that fault's rule alone, or nothing and the plain gradients."""
    with gradlab.watch(**options) as trace:
        train(fault, FAULTY_STEPS if fault else STEPS)
    assert trace._record.failure is None
    assert trace._record.steps == (FAULTY_STEPS if fault else STEPS)
    found = trace.findings()
    assert [finding.rule for finding in found] == ([rules[fault]] if fault else []), found
    for step in () if fault else (0, 3, STEPS - 1):
        recorded = trace.grads(4, step)
        for name, grad in expected()[step].items():
            snapshot = recorded[prefix + name]
            assert snapshot.norm == pytest.approx(grad.norm().item(), rel=2e-3), (step, name)
            if step == 0:
                first = grad.flatten()[:5].tolist()
                assert snapshot.head == pytest.approx(first, rel=1e-3, abs=1e-6), name
            if step == 0 and options.get("tensors"):
                torch.testing.assert_close(snapshot.tensor, grad, rtol=1e-3, atol=1e-6)
    return trace
