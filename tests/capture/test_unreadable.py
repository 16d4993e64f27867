"""A tensor that cannot be read is unknown: it is never touched, and never taken for zero."""

import contextlib

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

import gradlab
from gradlab._capture.measure.tensors import readable
from gradlab._diagnosis.diagnose import diagnose
from gradlab.testing import assert_grad_sums, assert_same_grads, assert_trains_only


class Wrapped(torch.Tensor):
    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "dtype": held.dtype}
        return torch.Tensor._make_wrapper_subclass(cls, held.shape, **layout)

    def __init__(self, held):
        self.held = held

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        bare, options = tree_map_only(Wrapped, lambda t: t.held, (args, kwargs or {}))
        result = func(*bare, **options)
        return args[0] if func._schema.is_mutable else tree_map_only(torch.Tensor, Wrapped, result)


class Host:
    """Keeps tensors' values while their own memory is given back."""

    def __init__(self):
        self.held = []

    def offload(self, tensor):
        self.held.append((tensor, tensor.detach().clone()))
        tensor.untyped_storage().resize_(0)

    def restore(self):
        while self.held:
            tensor, values = self.held.pop()
            tensor.untyped_storage().resize_(values.nbytes)
            tensor.data.copy_(values)


class Float8Descent(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.copy_(param.float() - self.defaults["lr"] * param.grad.float())


KINDS = ["weights", "gradients", "activations", "after the step", "wrapper", "float8", "fake"]


def train(kind, update="optimizer", steps=26, clears=True):
    """Past the traced steps. Returns the weights as numbers, if they have any."""
    torch.manual_seed(0)
    host, x = Host(), torch.randn(16, 40)
    with FakeTensorMode(allow_non_fake_inputs=True) if kind == "fake" else contextlib.nullcontext():
        body, head = nn.Linear(40, 30, bias=False), nn.Linear(30, 1)
        if kind in ("wrapper", "float8"):
            values = body.weight.detach()
            cast = Wrapped(values) if kind == "wrapper" else values.to(torch.float8_e4m3fn)
            body.weight = nn.Parameter(cast)
        params = [body.weight, *head.parameters()]
        make = Float8Descent if kind == "float8" else torch.optim.SGD
        optimizer = make(params, lr=0.05) if update == "optimizer" else None
        if kind == "gradients":
            body.weight.register_post_accumulate_grad_hook(lambda p: host.offload(p.grad))
        if kind == "after the step" and optimizer:
            optimizer.register_step_post_hook(lambda *_: host.offload(body.weight))
        for _ in range(steps):
            host.restore()
            hidden = x @ body.weight.float().T
            output = head(hidden + 1)
            fit, size = (output - x[:, :1]).square().mean(), 0.1 * output.abs().mean()
            if kind in ("weights", "activations"):
                host.offload(body.weight if kind == "weights" else hidden)
            (fit + size).backward()
            host.restore()
            if kind not in ("float8", "wrapper"):
                nn.utils.clip_grad_norm_(params, 10.0)
            if optimizer:
                optimizer.step()
            else:
                with torch.no_grad():
                    for param in params:
                        param.copy_(param.float() - 0.05 * param.grad.float())
            for param in params if clears else ():
                param.grad = None
        host.restore()
    return [] if kind == "fake" else [getattr(p, "held", p).float().tolist() for p in params]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("update", "options"),
    [("optimizer", {}), ("hand", {}), ("optimizer", {"attribute": True, "tensors": True})],
)
def test_a_healthy_run_is_watched_to_its_end_and_draws_nothing(kind, update, options, tmp_path):
    with gradlab.watch(**options) as trace:
        weights = train(kind, update)
    assert weights == train(kind, update)
    assert (trace._record.stop_cause, trace.steps) == (None, 26)
    assert [str(f) for f in trace.findings() if f.severity != "note"] == []
    assert not [item for item in diagnose(trace._record).not_checked if "failed" in item.reason]
    assert {cell["status"] for cell in trace.routes()} == {"reached"}
    assert "NaN or Inf" not in trace.why("body") and "is None" not in trace.why("body")
    trace.save(tmp_path / "trace.json")
    assert gradlab.load(tmp_path / "trace.json").grads() == trace.grads()
    assert trace._repr_html_()


@pytest.mark.parametrize("kind", ["wrapper", "float8"])
def test_no_view_gives_a_figure_for_it(kind):
    with gradlab.watch() as trace:
        train(kind, steps=1)
    snapshot = trace.grads(check=3)["body.weight"]
    assert repr(snapshot) == "Snapshot(not read)"
    for attribute in ("norm", "zero", "finite", "sum"):
        with pytest.raises(ValueError, match="cannot read"):
            getattr(snapshot, attribute)
    with pytest.raises(LookupError, match="cannot read"):
        trace.moved()
    with pytest.raises(AssertionError, match="cannot tell"):
        assert_trains_only(trace, "head")
    with pytest.raises(ValueError, match="cannot read"):
        assert_grad_sums(trace, {"body.weight": 0.0})
    assert not {"grad/norm", "grad_norm/body"} & trace.scalars().keys()
    assert [r["norm"] for r in trace.history() if r["parameter"] == "body.weight"] == [None]
    unchecked = {item.rule for item in diagnose(trace._record).not_checked}
    assert {"non-finite", "zero-gradient"} <= unchecked


@pytest.mark.parametrize("kind", ["wrapper", "fake"])
def test_a_fault_in_the_order_is_still_found(kind):
    with gradlab.watch() as trace:
        train(kind, steps=6, clears=False)
    assert [finding.rule for finding in trace.findings()] == ["stale-gradient"]


def test_steps_that_cannot_be_read_are_not_the_same():
    model = nn.Linear(4, 1, bias=False)
    model.weight = nn.Parameter(model.weight.detach().to(torch.float8_e4m3fn))

    def step(factor):
        return lambda: (factor * model.weight.float()).sum().backward()

    with pytest.raises(RuntimeError, match="cannot compare"):
        assert_same_grads(step(1), step(2), model)


def shrunk(tensor, elements):
    tensor.untyped_storage().resize_(4 * elements)
    return tensor


def test_the_predicate_measures_how_far_a_view_reaches():
    views = [lambda t: t, lambda t: t.T, lambda t: t[1:, ::2], lambda t: t[2].expand(9, 4)]
    for view in views:
        last = int(view(torch.arange(12).view(3, 4)).max())
        assert readable(shrunk(view(torch.ones(3, 4)), last + 1)) is True
        assert readable(shrunk(view(torch.ones(3, 4)), last)) is False
    assert readable(torch.ones(0)) and readable(torch.eye(2).to_sparse())
    assert not readable(torch.ones(1, device="meta")) and not readable(nn.LazyLinear(1).weight)


def test_a_view_of_a_cuda_graphs_stale_output_is_left_alone():
    """`reduce-overhead` frees the memory of earlier outputs, and has its address raise."""
    with gradlab.watch() as trace:
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(30):
            x, stale = torch.randn(8, 4), torch.full((8, 4), torch.nan)
            torch._C._set_throw_on_mutable_data_ptr(stale)
            x[0, 0] = torch.nan if step == 25 else 0
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    assert not readable(stale)
    assert (trace.steps, trace._record.failure) == (30, None)
    assert [finding.rule for finding in trace.findings()] == ["non-finite"]
