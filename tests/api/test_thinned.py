"""A thinned trace says what it did not measure, rather than giving a wrong answer."""

import pytest
import torch
from torch import nn

import gradlab
from gradlab._analysis.route_table import route_table
from gradlab.testing import assert_grad_sums


def train(steps):
    weight = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (weight * torch.tensor([3.0, 4.0])).sum()
        loss.backward()
        optimizer.step()


@pytest.fixture(scope="module")
def trace():
    with gradlab.watch() as trace:
        train(120)
    return trace


@pytest.mark.parametrize("name", ["sum", "absmax", "head"])
def test_a_light_snapshot_has_only_its_norm(trace, name):
    light, full = trace.grads(step=-1)["weight"], trace.grads(step=0)["weight"]
    assert (light.norm, light.zero, light.finite) == (5, False, True)
    assert repr(light) == "Snapshot(norm=5.0, zero=False, finite=True)"
    assert f"{name}={getattr(full, name)}" in repr(full)
    with pytest.raises(ValueError, match=rf"`{name}`.*deep=range\(118, 120\)"):
        getattr(light, name)


def test_the_advice_gets_what_was_missing():
    with gradlab.watch(deep=range(118, 120)) as trace:
        train(120)
    assert trace.grads(step=119)["weight"].head == (3, 4)
    assert trace.moved(119) == {"weight": True}
    assert "weight" in trace.graph(119).source


@pytest.mark.parametrize("step", [45, 119], ids=["dropped", "light"])
@pytest.mark.parametrize("member", ["moved", "graph"])
def test_what_needs_a_traced_step_says_so(trace, member, step):
    with pytest.raises(LookupError, match=rf"step {step} .*deep=range"):
        getattr(trace, member)(step)


def test_sums_are_not_asserted_on_norms(trace):
    with pytest.raises(ValueError, match="deep=range"):
        assert_grad_sums(trace, {"weight": 0.0}, step=-1)
    with pytest.raises(AssertionError, match="set, not None"):
        assert_grad_sums(trace, {"weight": None}, step=-1)
    assert_grad_sums(trace, {"weight": None}, step=-1, check=1)


def test_a_light_step_plots_its_norm_and_casts_no_doubt_on_routes(trace):
    assert [text.get_text() for text in trace.plot(-1).axes[2].texts] == ["5"]
    assert route_table(trace._record).caveats == []


def test_the_fixture_traces_every_step(gradlab_trace):
    train(50)
    assert_grad_sums(gradlab_trace, {"weight": 7.0}, step=45)
