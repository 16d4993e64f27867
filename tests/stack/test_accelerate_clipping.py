"""Accelerate's clipping, which never reaches torch's when it finds no gradient."""

import itertools

import pytest
import torch
from accelerate import Accelerator
from torch import nn

import gradlab


def train(given, early=False):
    """The findings, and the largest norm that a step applied."""
    torch.manual_seed(0)
    accelerator, norms = Accelerator(cpu=True), []
    with gradlab.watch() as trace:
        model = nn.Linear(4, 1)
        used_up = itertools.chain(model.parameters())
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(used_up, lr=0.01))
        for _ in range(4):
            loss = (model(torch.randn(8, 4)) - 9).square().mean()
            if early:
                accelerator.clip_grad_norm_(given(model, used_up), 1.0)
            accelerator.backward(loss)
            if not early:
                accelerator.clip_grad_norm_(parameters=given(model, used_up), max_norm=1.0)
            norms.append(nn.utils.get_total_norm([p.grad for p in model.parameters()]).item())
            optimizer.step()
            optimizer.zero_grad()
    return trace.findings(), max(norms)


@pytest.mark.parametrize(
    ("given", "early", "says"),
    [
        (lambda model, used_up: used_up, False, "no parameters"),
        (lambda model, _: [p for p in model.parameters() if p.dim() > 2], False, "no parameters"),
        (lambda model, _: model.parameters(), True, "before backward"),
    ],
)
def test_nothing_to_clip(given, early, says):
    (finding,), norm = train(given, early)
    assert norm > 2
    assert finding.rule == "clip-ineffective" and says in finding.message


def test_a_fresh_generator_is_clipped():
    findings, norm = train(lambda model, _: model.parameters())
    assert norm == pytest.approx(1.0, rel=1e-4)
    assert not findings
