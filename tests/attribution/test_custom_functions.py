"""No extra pass runs a custom Function's own backward: a copy runs, or nothing does."""

import contextlib
import copy
import math
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.function import BackwardCFunction, Function, once_differentiable
from torch.utils.checkpoint import checkpoint

import gradlab
from gradlab._experiments.attribution.hazards import is_plain, require_replayable
from gradlab.testing import assert_additive

CALLS, TOTAL = [], 0
SETTINGS = SimpleNamespace(strength=0.5, calls=0)
SEEN = torch.zeros(())


def doubling(backward, name=None):
    """A Function that doubles its input, and has the given backward."""

    def forward(ctx, x):
        ctx.save_for_backward(x * 0 + 2)
        ctx.factor, ctx.factors, ctx.kept, ctx.settings = 2.0, [2.0], x * 0 + 2, SETTINGS
        return x * 2

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name or backward.__name__, (Function,), methods)


def reverses(ctx, grad):
    return grad.neg() * ctx.settings.strength * math.sqrt(np.exp(ctx.factor))


@once_differentiable
def passes_straight_through(ctx, grad):
    (saved,) = ctx.saved_tensors
    return nn.functional.hardtanh(saved) * grad if ctx.needs_input_grad[0] else None


def overwrites_what_it_saved(ctx, grad):
    (saved,) = ctx.saved_tensors
    saved.data.mul_(grad)
    return saved


def overwrites_through_numpy(ctx, grad):
    ctx.kept.numpy()[:] *= grad.numpy()
    return ctx.kept


def overwrites_its_gradient(ctx, grad):
    return grad.contiguous().mul_(2)


def uses_up_ctx(ctx, grad):
    ctx.factor *= 2
    result = grad * ctx.factor * ctx.factors.pop() * ctx.kept
    del ctx.kept
    return result


def count():
    global TOTAL
    TOTAL += 1


def counts_its_calls(ctx, grad):
    CALLS.append(1)
    SETTINGS.calls += 1
    SEEN.add_(1)
    count()
    print("backward")
    return grad * 2


def draws_and_discards(ctx, grad):
    torch.rand(1)
    return grad * 2


def adds_noise(ctx, grad):
    return grad * torch.rand_like(grad)


def draws_from_python(ctx, grad):
    return grad * random.random()


def calls_backward(ctx, grad):
    x = ctx.kept.detach().requires_grad_()
    with torch.enable_grad():
        (x * 2).backward(grad)
    return x.grad


def imports_a_kernel(ctx, grad):
    from operator import imul

    return imul(ctx.kept, grad)


def hides_a_failure(ctx, grad):
    with contextlib.suppress(Exception):
        random.random()
    return grad * 2


def catches_everything(ctx, grad):
    try:
        return grad * random.random()
    except Exception:
        return grad


COPYABLE = [reverses, passes_straight_through, overwrites_what_it_saved, overwrites_through_numpy]
COPYABLE += [overwrites_its_gradient, uses_up_ctx, counts_its_calls, draws_and_discards]
UNKNOWN = [adds_noise, draws_from_python, calls_backward, imports_a_kernel, hides_a_failure]
UNKNOWN += [catches_everything]


def each(backwards):
    return pytest.mark.parametrize("block", [doubling(b).apply for b in backwards], ids=name_of)


def name_of(block):
    return block.__self__.__name__


def build():
    global TOTAL
    TOTAL = SETTINGS.calls = 0
    CALLS.clear(), SEEN.zero_(), random.seed(0), torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(4, 4) for _ in range(3))


def shared(net, block):
    output = net[2](net[1](block(net[0](torch.randn(6, 4)))))
    return (output - 1).square().mean(), output.abs().mean()


def unshared(net, block):
    """Only the first term goes through the block, twice, and it also has a way round it."""
    hidden = net[0](torch.randn(6, 4)).tanh()
    output = block(net[1](block(hidden))) + hidden
    return (output - 1).square().mean(), net[2](hidden).abs().mean()


def train(layout, block, watch=False, extra=lambda losses, net: None, steps=3):
    net = build()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with gradlab.watch(net=net, attribute=True) if watch else contextlib.nullcontext() as trace:
        for _ in range(steps):
            optimizer.zero_grad()
            fit, size = layout(net, block)
            extra({"fit": fit, "size": size}, net)
            (fit + size).backward()
            optimizer.step()
    tensors = [t.tolist() for t in (*net.parameters(), torch.get_rng_state(), SEEN)]
    return trace, (tensors, len(CALLS), TOTAL, SETTINGS.calls, random.getstate())


def true_norms(layout, block):
    """Of each term's gradient for the first layer's weight, each from a graph of its own."""
    norms = []
    for term in range(2):
        net = build()
        layout(net, block)[term].backward()
        norms.append(net[0].weight.grad.norm().item())
    return pytest.approx(norms, rel=1e-4)


def norms(result):
    return [result.norm(term, "net.0.weight") for term in ("fit", "size")]


@each(COPYABLE)
def test_a_copy_gives_true_figures_and_leaves_no_trace(block, capsys):
    _, plain = train(shared, block)
    printed, results = capsys.readouterr().out, []

    def extra(losses, net):
        results.append(gradlab.attribute(losses, {"net": net}))
        assert_additive(losses)

    assert train(shared, block, extra=extra)[1] == plain
    trace, watched = train(shared, block, watch=True)
    assert watched == plain
    assert capsys.readouterr().out == printed * 2
    assert norms(results[0]) == true_norms(shared, block)
    assert norms(trace.attribution(0)) == true_norms(shared, block)


@each(UNKNOWN)
def test_what_cannot_be_copied_is_declined_by_name_and_leaves_no_trace(block):
    reason = f"the backward of `{name_of(block)}` is not known to be safe"

    def extra(losses, net):
        for function in (gradlab.attribute, assert_additive):
            with pytest.raises(RuntimeError, match=reason):
                function(losses, net)

    _, plain = train(shared, block)
    assert train(shared, block, extra=extra)[1] == plain
    trace, watched = train(shared, block, watch=True)
    assert watched == plain
    with pytest.raises(LookupError, match=reason):
        trace.attribution()


def checkpointed(x):
    return checkpoint(lambda x: CALLS.append(1) or x.sin(), x, use_reentrant=False)


@pytest.mark.parametrize("block", [*(doubling(b).apply for b in UNKNOWN), checkpointed])
def test_what_only_one_term_goes_through_is_read_from_the_real_pass(block):
    trace, watched = train(unshared, block, watch=True)
    assert watched == train(unshared, block)[1]
    assert norms(trace.attribution(0)) == true_norms(unshared, block)
    assert all(norms(trace.attribution(2)))


def test_a_function_in_a_view_is_found():
    def in_a_view(backward):
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(2)

        function = type("InPlace", (doubling(backward),), {"forward": staticmethod(forward)})
        return lambda x: (function.apply((x := x.clone())[:, :2]), x)[1]

    block, before = in_a_view(counts_its_calls), dict(vars(BackwardCFunction))
    trace, watched = train(shared, block, watch=True, extra=assert_additive)
    assert watched == train(shared, block)[1]
    assert norms(trace.attribution(0)) == true_norms(shared, block)
    with pytest.raises(RuntimeError, match="`InPlace`"):
        train(shared, in_a_view(draws_from_python), extra=gradlab.attribute)
    assert dict(vars(BackwardCFunction)) == before


class Recompute(Function):
    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer = layer
        ctx.save_for_backward(x)
        return layer(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            torch.autograd.backward(ctx.layer(x), grad)
        return None, x.grad


@pytest.mark.parametrize("hidden_layer", [0, 1, 2])
def test_parameters_that_a_function_hides_are_not_given_false_figures(hidden_layer):
    def layout(net, _):
        hidden = net[0](torch.randn(6, 4))
        return Recompute.apply(net[hidden_layer], hidden).square().mean(), net[2](hidden).mean()

    trace, watched = train(layout, None, watch=True)
    assert watched == train(layout, None)[1]
    with pytest.raises(LookupError, match=r"declined: .*`Recompute`"):
        trace.attribution()


def test_a_function_that_is_not_linear_fails_the_assertion():
    block = doubling(lambda ctx, grad: grad.sign(), "Signs").apply
    with pytest.raises(AssertionError, match="2 of 6 parameters"):
        train(shared, block, extra=assert_additive)
    with pytest.raises(LookupError, match="a hook or `Signs` changes it"):
        train(shared, block, watch=True)[0].attribution()


def test_another_threads_pass_runs_the_real_backward():
    net, block = build(), doubling(counts_its_calls).apply
    other = threading.Thread(target=sum(shared(copy.deepcopy(net), block)).backward)
    fit, size = shared(net, block)
    fit.register_hook(lambda _: None if other.ident else other.start() or other.join())
    assert_additive({"fit": fit, "size": size})
    assert CALLS == [1]


def test_settings_on_the_class_and_torchs_decorators():
    class Reverse(Function):
        strength = 0.5

        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            return Reverse.scaled(grad)

        @classmethod
        def scaled(cls, grad):
            return -cls.strength * grad

    trace, _ = train(shared, Reverse.apply, watch=True)
    assert norms(trace.attribution(0)) == true_norms(shared, Reverse.apply)


def test_a_function_written_in_cpp_is_declined_by_name():
    node = SimpleNamespace(name=lambda: "torch::autograd::CppNode<kernels::Fused>")
    assert not is_plain(node)
    with pytest.raises(RuntimeError, match=r"`kernels::Fused` .* is written in C\+\+"):
        require_replayable([node])
