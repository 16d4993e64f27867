"""Optimizers that step inside backward, compiled, or after `distributed.checkpoint`."""

import shutil
from functools import cache, partial

import pytest
import torch
from stacks import FAULTS, Net, adam, assert_judged, batch, plain_gradients, trained
from torch.nn.functional import mse_loss

import gradlab

each_fault = pytest.mark.parametrize("fault", [None, *FAULTS])
plain = cache(lambda: plain_gradients(Net()))


def loop(model, optimizers, fault, steps, first=0, compile_step=None, compile_all=None):
    def update():
        for optimizer in optimizers:
            optimizer.step()

    def train_step(x, y):
        loss = mse_loss(model(x), y)
        loss.backward()
        step()
        for optimizer in () if fault == "no zero_grad" else optimizers:
            optimizer.zero_grad()

    step = compile_step(update) if compile_step else update
    run = compile_all(train_step) if compile_all else train_step
    for number in range(first, steps):
        run(*batch(number))


def in_hooks(fault, steps, clips=False):
    model = Net(fault)
    each = {param: adam([param]) for param in trained(model, fault)}

    def step_now(param):
        if clips:
            torch.nn.utils.clip_grad_norm_(param, 1e6)
        each[param].step()
        if fault != "no zero_grad":
            each[param].zero_grad()

    for param in each:
        param.register_post_accumulate_grad_hook(step_now)
    loop(model, [], fault, steps)


@each_fault
@pytest.mark.parametrize("clips", [False, True])
def test_optimizers_in_backward(fault, clips):
    trace = assert_judged(partial(in_hooks, clips=clips), fault, plain)
    assert not [replay.problem for replay in trace._record.replays if replay.problem]
    if fault is None:
        assert all(trace.moved(3).values())
        assert {route["status"] for route in trace.routes()} == {"reached"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("fault", [None, "detach", "left out", "twice"])
def test_torchs_own_optimizers_in_backward(fault):
    """They clear each gradient themselves, so the third fault is a second optimizer."""
    from torch.distributed.optim import _apply_optimizer_in_backward

    def train(fault, steps):
        model = Net(fault)
        _apply_optimizer_in_backward(torch.optim.Adam, trained(model, fault), {"lr": 0.01})
        if fault == "twice":
            _apply_optimizer_in_backward(torch.optim.Adam, [model.head.weight], {"lr": 0.01})
        loop(model, [], fault, steps)

    assert_judged(train, fault, plain, FAULTS | {"twice": "double-optimized"})


def test_updates_by_hand_in_backward_are_said_to_be_unseen():
    def apply(param):
        param.data.sub_(param.grad, alpha=0.01)
        param.grad = None

    with gradlab.watch() as trace:
        model = Net()
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(apply)
        loop(model, [], None, 8)
    assert not trace.findings()
    assert "gradients that a hook removes inside backward" in trace._record.unseen


def muon_and_adam(model, fault=None):
    params = trained(model, fault)
    matrices = torch.optim.Muon([p for p in params if p.dim() == 2], lr=0.02)
    return [matrices, adam([p for p in params if p.dim() != 2])]


def fused(model, fault=None):
    return [torch.optim.AdamW(trained(model, fault), lr=torch.tensor(0.01), fused=True)]


@each_fault
@pytest.mark.parametrize("build", [muon_and_adam, fused])
def test_other_optimizers(build, fault):
    if build is muon_and_adam and not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")

    def train(fault, steps):
        model = Net(fault)
        loop(model, build(model, fault), fault, steps)

    assert_judged(train, fault, cache(lambda: plain_gradients(Net(), build=build)))


def compiled(fault, steps, what):
    torch.compiler.reset()
    model, aot = Net(fault), partial(torch.compile, backend="aot_eager")
    optimizers = [adam(trained(model, fault))]
    if what == "model":
        model.compile()
    how = {"step": {"compile_step": aot}, "model": {}}.get(what, {"compile_all": aot})
    with torch._dynamo.config.patch(compiled_autograd=what == "autograd"):
        loop(model, optimizers, fault, steps, **how)
    return model


@pytest.mark.slow
@each_fault
@pytest.mark.parametrize("what", ["step", "all", "autograd", "model"])
def test_compiled(what, fault):
    """A cut inside a compiled region shows only as a missing gradient."""
    if what == "model" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    rules = FAULTS if what == "step" else FAULTS | {"detach": "no-gradient"}
    trace = assert_judged(partial(compiled, what=what), fault, plain, rules)
    assert ("a compiled region" in trace._record.unseen) == (what != "step")
    if fault is None:
        assert all(trace.moved(3).values())


@pytest.mark.slow
def test_a_compiled_step_compiles_and_trains_as_it_would_unwatched():
    from torch._dynamo.utils import counters

    def run():
        counters.clear()
        return compiled(None, 4, "step").state_dict(), counters["stats"]["unique_graphs"]

    weights, graphs = run()
    with gradlab.watch():
        watched, watched_graphs = run()
    assert watched_graphs == graphs > 0
    torch.testing.assert_close(watched, weights, rtol=0, atol=0)


@pytest.mark.slow
def test_gradients_that_a_compiled_step_zeroes_were_applied_first():
    model = Net(None)
    optimizer = adam(model.parameters())

    @torch.compile(backend="eager")
    def update():
        optimizer.step()
        for param in model.parameters():
            param.grad.zero_()

    with gradlab.watch() as trace:
        for number in range(30):
            x, y = batch(number)
            mse_loss(model(x), y).backward()
            update()
    assert (trace.steps, trace.findings()) == (30, [])


LOSSES = ["weights only", "weights in place", "state not read"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("fault", [None, *FAULTS, *LOSSES])
def test_distributed_checkpoint(fault, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as sd

    def begin(fault):
        model = Net(fault)
        return model, adam(trained(model, fault))

    model, optimizer = begin(fault)
    model.cuts = False
    loop(model, [optimizer], None, 2)
    weights, state = sd.get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": state}, checkpoint_id=tmp_path)

    def resume(fault, steps):
        model, optimizer = begin(fault)
        if fault == "weights in place":
            dcp.load({"model": model.state_dict()}, checkpoint_id=tmp_path)
        else:
            weights, state = sd.get_state_dict(model, optimizer)
            wanted = {"model": weights} if fault in LOSSES else {"model": weights, "optim": state}
            dcp.load(wanted, checkpoint_id=tmp_path)
            sd.set_model_state_dict(model, weights)
            if fault != "weights only":
                sd.set_optimizer_state_dict(model, optimizer, state)
        loop(model, [optimizer], fault, steps + 2, first=2)

    rules = FAULTS | dict.fromkeys(LOSSES, "resume-state-lost")
    assert_judged(resume, fault, cache(lambda: plain_gradients(Net(), skip=2)), rules)
