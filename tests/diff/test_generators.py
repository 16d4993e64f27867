"""A model on another GPU than the current one draws from that GPU's generator."""

from types import SimpleNamespace

import pytest
import torch

from gradlab._capture.training.dumps import Dumper
from gradlab._experiments.state import torch_checksum


@pytest.fixture
def states(monkeypatch):
    """Those of two imitated GPUs, of which the first is the current one."""
    states = [torch.zeros(16, dtype=torch.uint8), torch.ones(16, dtype=torch.uint8)]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: states[device.index])
    monkeypatch.setattr(torch.cuda, "get_rng_state_all", lambda: states)
    return states


def test_a_diff_sees_its_seed(states):
    before = torch_checksum([torch.device("cuda", 1)])
    states[1] += 1
    assert torch_checksum([torch.device("cuda", 1)]) != before


def test_a_dump_holds_it(states):
    Dumper.note_generators(dumper := SimpleNamespace(), "now")
    assert [*dumper._torch] == ["cpu", "cuda", "cuda:0", "cuda:1"]
    assert torch.equal(dumper._torch["cuda:1"], states[1])
