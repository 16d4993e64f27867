"""`assert_same_grads`."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from gradlab.testing import assert_same_grads


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 2))


def step_of(model, factor=1.0, dtype=None):
    def step():
        x = torch.randn(32, 4) + random.random() + np.random.rand()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            y = model(x)
        (factor * y.float().square().mean()).backward()

    return step


def test_the_model_and_the_generators_are_left_as_they_were(model):
    model[0].weight.grad = grad = torch.ones(6, 4)
    before = [torch.get_rng_state(), *(value.clone() for value in model.state_dict().values())]
    python = random.getstate()

    def messy():
        step_of(model, 2)()
        model.eval().requires_grad_(False)[0].weight.add_(1)

    assert assert_same_grads(step_of(model), step_of(model), model) == "identical"
    with pytest.raises(AssertionError, match="scaled: B's gradient is 2 times A's"):
        assert_same_grads(step_of(model), messy, model)
    assert all(map(torch.equal, before, [torch.get_rng_state(), *model.state_dict().values()]))
    assert model[0].weight.grad is grad and grad.eq(1).all() and model[3].bias.grad is None
    assert model[1].training and model[0].weight.requires_grad and random.getstate() == python


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_half_a_percent_is_a_fault_in_any_precision(model, dtype):
    assert assert_same_grads(step_of(model), step_of(model, 1, dtype), model) == (
        "rounding" if dtype else "identical"
    )
    with pytest.raises(AssertionError, match=r"1\.005 times"):
        assert_same_grads(step_of(model), step_of(model, 1.005, dtype), model)


def test_a_run_in_float64_leaves_no_trace_in_any_model(model):
    teacher, before = (
        nn.Linear(4, 2).requires_grad_(False),
        [value.clone() for value in model.state_dict().values()],
    )

    def step(distance):
        x = model.cache = model[0](torch.randn(32, 4))
        distance(model[1:](x), teacher(x[:, :4])).backward()

    addresses = [weight.data_ptr() for weight in (teacher.weight, model[0].weight)]
    rewritten = partial(step, lambda y, target: (y - target).norm() ** 2 / 64)
    assert assert_same_grads(partial(step, nn.MSELoss()), rewritten, model) == "rounding"
    for value, old in zip(model.state_dict().values(), before, strict=True):
        torch.testing.assert_close(value, old, rtol=0, atol=0)
    assert teacher.weight.dtype is torch.float32
    assert [weight.data_ptr() for weight in (teacher.weight, model[0].weight)] == addresses
    assert not hasattr(model, "cache")


def test_a_sensitive_model_is_settled_in_float64():
    torch.manual_seed(0)
    model, x = nn.Linear(64, 8), torch.randn(8, 64)

    def step(parts):
        y = sum(model(x * (torch.arange(64) % parts == part)) for part in range(parts))
        (100_000 * (y - (parts - 1) * model.bias)).sin().sum().backward()

    grads = []
    for parts in (1, 4):
        step(parts)
        grads.append(model.weight.grad)
        model.zero_grad()
    assert torch.dist(*grads) > 2e-3 * grads[0].norm()  # beyond float32's own allowance
    assert assert_same_grads(lambda: step(1), lambda: step(4), model) == "rounding"


def test_a_wrong_weight_gradient_is_found_although_it_flows_nowhere(model):
    def hooked():
        with model[3].weight.register_hook(lambda grad: grad * 1.03):
            step_of(model)()

    with pytest.raises(AssertionError, match=r"`model.3.weight`\s+is\s+off\s+by\s+3%"):
        assert_same_grads(step_of(model), hooked, model)


def test_what_a_step_does_to_the_gradients_after_its_pass_counts(model):
    def clipped():
        step_of(model)()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)

    with pytest.raises(AssertionError, match="the runs clip differently"):
        assert_same_grads(step_of(model), clipped, model)


def test_a_nan_in_one_step_fails(model):
    with pytest.raises(AssertionError, match=r"finite\s+in\s+one\s+run\s+only"):
        assert_same_grads(step_of(model), step_of(model, float("nan")), model)


def test_steps_that_cannot_be_compared(model):
    batches = torch.Generator().manual_seed(0)

    def next_batch():
        model(torch.randn(8, 4, generator=batches)).square().sum().backward()

    with pytest.raises(RuntimeError, match="A is not repeatable"):
        assert_same_grads(next_batch, next_batch, model)
    with pytest.raises(RuntimeError, match="new_step gave no parameter a gradient"):
        assert_same_grads(next_batch, lambda: None, model)
    with pytest.raises(TypeError, match="old_step must be a function"):
        assert_same_grads(torch.ones(1), next_batch, model)
