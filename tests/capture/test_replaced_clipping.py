"""torch_xla's `clip_grad_norm_`, imitated. tests/stack/test_xla.py has the real one."""

import inspect
import sys
from types import ModuleType

import pytest
import torch
from torch import nn

import gradlab
from gradlab._capture.torch_internals import XLA_REPLACEMENTS


def clip_grad_norm_(parameters, max_norm: float, norm_type=2.0):
    grads = [parameter.grad for parameter in parameters]
    total = torch.stack([grad.norm(norm_type) for grad in grads]).norm(norm_type)
    for grad in grads:
        grad.detach().mul_((max_norm / total).clamp(max=1))
    return total


def test_it_is_one_clip_however_it_was_imported_and_is_left_as_it_was(monkeypatch):
    module = ModuleType(XLA_REPLACEMENTS)
    module.clip_grad_norm_ = clip_grad_norm_
    monkeypatch.setitem(sys.modules, XLA_REPLACEMENTS, module)
    code, signature = clip_grad_norm_.__code__, inspect.signature(clip_grad_norm_)
    weight = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], lr=1)
    with gradlab.watch() as trace:
        (weight * torch.tensor([3.0, 4.0])).sum().backward()
        assert clip_grad_norm_(iter([weight]), max_norm=1) == 5
        assert inspect.signature(clip_grad_norm_) == signature
        optimizer.step()
    assert weight.tolist() == pytest.approx([-0.6, -0.8])
    assert [row["event"] for row in trace.timeline()] == ["backward", "clip", "step"]
    assert clip_grad_norm_.__code__ is code
    assert (vars(clip_grad_norm_), clip_grad_norm_.__kwdefaults__) == ({}, None)
