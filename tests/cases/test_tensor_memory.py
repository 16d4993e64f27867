import itertools

import pytest
import torch
from gradlab._cases.tensor_memory import Meter, tensor_bytes
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import gradlab


def one_pass():
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh())
    model(torch.randn(512, 64)).square().mean().backward()


def peak_of(work):
    with Meter() as meter:
        work()
    return meter.peak


def test_views_count_once_and_freed_tensors_leave():
    older = torch.zeros(1000)
    with Meter() as meter:
        older.add_(1).view(10, 100)
        first = torch.zeros(100)
        view, second = first[:10], torch.tensor([1.0, 2.0])
        del first
        assert meter.live == tensor_bytes(view, {"nested": [view, second]}) == 408
    del view
    assert (meter.live, meter.peak) == (8, 408)


def test_held_host_and_left_out_tensors():
    held = torch.zeros(10)
    with Meter(held) as meter:
        kept = torch.zeros(100)
        with meter.host():
            torch.zeros(1000)
    assert (meter.peak, meter.host_peak, max(meter.timeline(without=kept))) == (440, 4000, 40)


def test_resized_and_sparse_tensors():
    with Meter() as meter:
        grown = torch.empty(0)
        torch.ones(25, out=grown)
    assert meter.live == 100
    assert tensor_bytes(torch.sparse_coo_tensor([[0, 5]], [1.0, 2.0], check_invariants=True)) == 24


def test_the_peak_is_the_allocators():
    with torch.profiler.profile(profile_memory=True) as profile:
        one_pass()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    allocated = max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
    assert peak_of(one_pass) == pytest.approx(allocated, rel=0.02)


@pytest.mark.parametrize("context", [FakeTensorMode, lambda: torch.device("meta"), gradlab.watch])
def test_the_peak_is_the_same_without_data_and_under_a_watch(context):
    expected = peak_of(one_pass)
    with context():
        assert peak_of(one_pass) == expected
