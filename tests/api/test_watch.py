"""Check1-4 snapshots, against plain autograd."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import gradlab


def one_step(model, x, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.zero_grad()
    model(x).abs().pow(2).sum().backward()
    optimizer.step()


def assert_describes(snapshot, grad):
    wide = grad.to_dense().to(torch.complex128 if grad.is_complex() else torch.float64)
    assert snapshot.sum == pytest.approx(wide.sum().item(), abs=1e-6 * wide.norm().item())
    assert snapshot.norm == pytest.approx(wide.norm().item(), rel=1e-6)
    assert snapshot.absmax == pytest.approx(wide.abs().max().item())
    assert list(snapshot.head) == wide.flatten()[:5].tolist()
    assert torch.equal(snapshot.tensor, grad.to_dense())


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64]
)
@pytest.mark.parametrize("width", [3, 201])
def test_snapshot_describes_the_gradient(dtype, width):
    torch.manual_seed(0)
    model = nn.Linear(width, width, dtype=dtype)
    with gradlab.watch(tensors=True) as trace:
        one_step(model, torch.randn(2, width, dtype=dtype))
    assert_describes(trace.grads(check=3)["model.weight"], model.weight.grad)
    assert trace.moved() == {"model.weight": True, "model.bias": True}


@pytest.mark.parametrize("rows", [[0, 0, 7], [1, 5], [9]])
def test_sparse_gradient(rows):
    model = nn.Embedding(10, 3, sparse=True)
    with gradlab.watch(tensors=True) as trace:
        one_step(model, torch.tensor(rows))
    assert_describes(trace.grads()["model.weight"], model.weight.grad)


@pytest.mark.parametrize("size", [1e-30, 1e20])
@pytest.mark.parametrize("count", [4, 40_000])
def test_norm_survives_where_float32_would_not(size, count):
    weight = torch.ones(count, requires_grad=True)
    with gradlab.watch() as trace:
        (weight * size).sum().backward()
    snapshot = trace.grads()["weight"]
    assert snapshot.norm == pytest.approx(size * math.sqrt(count), rel=1e-6, abs=0)
    assert snapshot.finite and not snapshot.zero


def test_none_zero_and_non_finite_are_kept_apart():
    unused, zero, broken = (nn.Parameter(torch.zeros(2)) for _ in range(3))
    with gradlab.watch(unused=unused) as trace:
        ((zero * 0).sum() + broken.sqrt().sum()).backward()
    grads = trace.grads()
    assert grads["unused"] is None
    assert (grads["zero"].zero, grads["zero"].finite) == (True, True)
    assert (grads["broken"].zero, grads["broken"].finite) == (False, False)


def test_tied_and_frozen_parameters():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    with gradlab.watch(tensors=True) as trace:
        one_step(model, torch.ones(1, 3))
    assert trace.moved() == {"model.0.weight": True, "model.0.bias": False, "model.1.bias": True}
    assert trace.grads()["model.0.bias"] is None
    assert_describes(trace.grads()["model.0.weight"], model[0].weight.grad)


@pytest.mark.parametrize("order", ["zfbs", "fzbs", "fbsz"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_checks_follow_any_loop_order(order, set_to_none):
    weight = nn.Parameter(torch.tensor(1.0))
    optimizer = torch.optim.SGD([weight], lr=0.25)
    with gradlab.watch() as trace:
        for _ in range(3):
            for action in order:
                if action == "z":
                    optimizer.zero_grad(set_to_none)
                elif action == "f":
                    loss = weight**2
                elif action == "b":
                    loss.backward()
                else:
                    optimizer.step()
    assert trace.steps == 3
    for step, expected in enumerate([2.0, 1.0, 0.5]):
        first, second, third, fourth = (trace.grads(c, step)["weight"] for c in (1, 2, 3, 4))
        assert first == second
        assert first is None if set_to_none or step == 0 else first.zero
        assert third.sum == fourth.sum == expected


def test_a_missing_zero_grad_shows_at_check1():
    weight = nn.Parameter(torch.tensor(1.0))
    optimizer = torch.optim.SGD([weight], lr=0.0)
    with gradlab.watch() as trace:
        for _ in range(2):
            (3 * weight).backward()
            optimizer.step()
    assert [trace.grads(check, -1)["weight"].sum for check in (1, 2, 3, 4)] == [3, 3, 6, 6]
    assert trace.moved(1) == {"weight": False}


def test_clipping_comes_between_check3_and_check4():
    weight = nn.Parameter(torch.tensor(1.0))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with gradlab.watch() as trace:
        (8 * weight).backward()
        nn.utils.clip_grad_value_([weight], 2.0)
        optimizer.step()
    assert (trace.grads(3)["weight"].sum, trace.grads(4)["weight"].sum) == (8, 2)


def test_each_optimizer_has_its_own_checks():
    a, b = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor(3.0))
    first, second = torch.optim.SGD([a], lr=0.0), torch.optim.SGD([b], lr=0.0)
    with gradlab.watch() as trace:
        for optimizer, scale in ((first, 1), (second, 10)):
            optimizer.zero_grad()
            (scale * a * b).backward()
            optimizer.step()
    assert trace.steps == 1
    assert {name: s.sum for name, s in trace.grads().items()} == {"a": 3, "b": 20}
    assert list(trace.grads(optimizer="second")) == ["b"]
    with pytest.raises(LookupError, match="first"):
        trace.grads(optimizer="third")


def test_hand_written_updates_are_steps():
    def train():
        w = torch.tensor(1.0, requires_grad=True)
        for _ in range(2):
            (w**2).backward()
            w.data -= 0.25 * w.grad.data
            w.grad.data.zero_()

    with gradlab.watch() as trace:
        train()
    assert [trace.grads(3, step)["w"].sum for step in range(trace.steps)] == [2, 1]
    assert trace.grads(1, 1)["w"].zero
    assert trace.moved(1) == {"w": True}


def test_a_subclass_that_calls_super_steps_once():
    class Logged(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model = nn.Linear(2, 1)
    torch.optim.SGD(model.parameters())
    with gradlab.watch() as trace:
        one_step(model, torch.ones(1, 2), Logged(model.parameters(), lr=0.1))
    assert trace.steps == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda parts: pickle.loads(pickle.dumps(parts))])
def test_a_copied_optimizer_goes_on_counting_steps(clone):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    with gradlab.watch() as trace:
        for step in range(6):
            snapshot = clone((model, optimizer))
            if step == 3:
                model, optimizer = snapshot
            one_step(model, torch.ones(1, 2), optimizer)
    assert trace.steps == 6
    assert len(trace._record.optimizers) == 2


def test_one_changed_element_of_a_large_tensor_counts_as_moved():
    weight = nn.Parameter(torch.ones(100_000))
    with gradlab.watch() as trace:
        weight[12_346].backward()
        torch.optim.SGD([weight], lr=0.1).step()
    assert trace.moved() == {"weight": True}


def test_names_given_win_and_wrappers_leave_no_prefix():
    wrapped = nn.DataParallel(nn.Linear(2, 1))
    other = nn.Linear(1, 1, bias=False)
    with gradlab.watch(head=other) as trace:
        other(wrapped(torch.ones(1, 2))).sum().backward()
    assert set(trace.grads()) == {"wrapped.weight", "wrapped.bias", "head.weight"}


def test_plain_tensors_are_named_after_the_module_that_holds_them():
    def gain():
        return torch.ones(1, requires_grad=True)

    class Net(nn.Linear):
        shared = gain()

        def __init__(self):
            super().__init__(1, 1, bias=False)
            self.listed, self.keyed = [gain()], {"k": gain()}
            self.register_buffer("buffer", gain())

        def forward(self, x):
            return super().forward(x) * self.shared * self.listed[0] * self.keyed["k"] * self.buffer

    _hidden = Net()
    with gradlab.watch() as trace:
        _hidden(torch.ones(1)).backward()
    parts = ("weight", "shared", "listed[0]", "keyed['k']", "buffer")
    assert set(trace.grads()) == {f"Net.{part}" for part in parts}


def test_a_tensor_from_a_helper_is_named_after_its_assignment():
    def gain():
        return torch.ones(1, requires_grad=True)

    class Slotted:
        __slots__ = ("gain",)

    with gradlab.watch() as trace:
        holder = Slotted()
        holder.gain = gain()
        holder.gain.exp().backward()
    assert set(trace.grads()) == {"holder.gain"}


def test_clear_errors():
    model = nn.Linear(2, 1)
    with pytest.raises(TypeError, match="model is a list"):
        gradlab.watch(model=[model])
    with gradlab.watch() as trace:
        one_step(model, torch.ones(1, 2))
    with pytest.raises(ValueError, match="1, 2, 3 or 4"):
        trace.grads(check=5)
    with pytest.raises(LookupError, match="1 finished step"):
        trace.grads(step=1)
    with pytest.raises(ValueError, match="tensors=True"):
        _ = trace.grads()["model.weight"].tensor


def test_check3_of_a_parameter_in_no_optimizer_follows_the_last_backward():
    held, loose = nn.Linear(1, 1), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(held.parameters(), lr=0.1)
    with gradlab.watch() as trace:
        for _ in range(2):
            optimizer.zero_grad()
            held(torch.ones(1)).backward()
            loose(torch.ones(1)).backward()
            optimizer.step()
    assert trace.grads(3, step=0)["loose.bias"].sum == 1
    assert [trace.grads(check, step=1)["loose.bias"].sum for check in (1, 2, 3, 4)] == [1, 1, 2, 2]


def test_counts_from_a_long_run_say_that_they_are_partial():
    held, loose = nn.Linear(1, 1), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(held.parameters(), lr=0.001)
    with gradlab.watch() as trace:
        for _ in range(200):
            optimizer.zero_grad()
            held(loose(torch.ones(1))).backward()
            optimizer.step()
    assert trace.why("held").endswith("traced steps")
    assert "in at least" in trace.findings()[0].evidence[0]
