"""Snapshots give the true gradient under the single-process parts of the training stack."""

import contextlib

import bitsandbytes
import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlab
from gradlab._diagnosis.diagnose import diagnose

X = torch.linspace(-1, 1, 64).view(8, 8)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 600), nn.Tanh(), nn.Linear(600, 1))


def assert_true_gradient(trace, check=3, step=0, rtol=1e-4):
    reference = network()
    reference(X).square().mean().backward()
    grads = trace.grads(check, step)
    for name, parameter in reference.named_parameters():
        error = grads[f"model.{name}"].tensor - parameter.grad
        assert error.norm() <= rtol * parameter.grad.norm()


def notes(trace, event):
    return [row["note"] for row in trace.timeline() if row["event"] == event]


@pytest.mark.parametrize("fused", [False, True])
def test_scaler_is_divided_out_and_its_skips_are_marked(fused):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-16)
    with gradlab.watch(model=model, tensors=True) as trace:
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(X).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert notes(trace, "step") == ["overflow", None]
    assert trace.steps == 1
    assert_true_gradient(trace, 3, rtol=2e-2)
    assert_true_gradient(trace, 4, rtol=2e-2)
    assert not trace.findings()


def test_accumulate_marks_micro_steps(fresh_accelerate):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    with gradlab.watch(model=model, tensors=True) as trace:
        for x in X.chunk(2):
            with accelerator.accumulate(model):
                accelerator.backward(model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()
    assert notes(trace, "backward") == ["micro-step", None]
    assert notes(trace, "step") == notes(trace, "zero_grad") == ["accumulating", None]
    assert_true_gradient(trace)


def eight_bit(model):
    return model, bitsandbytes.optim.Adam8bit(model.parameters())


def checkpointed(reentrant):
    def prepare(model):
        def forward(x):
            return checkpoint(model[1:], model[0](x), use_reentrant=reentrant)

        return forward, torch.optim.Adam(model.parameters(), fused=True)

    return prepare


def compiled(model):
    forward = torch.compile(model, backend="aot_eager", fullgraph=True)
    return forward, torch.optim.SGD(model.parameters())


@pytest.mark.parametrize("prepare", [eight_bit, checkpointed(True), checkpointed(False), compiled])
def test_true_gradient_and_identical_weights(prepare):
    def train(watch):
        model = network()
        forward, optimizer = prepare(model)
        with watch(model) as trace:
            for _ in range(3):
                optimizer.zero_grad()
                forward(X).square().mean().backward()
                optimizer.step()
        return trace, list(model.parameters())

    trace, watched = train(lambda model: gradlab.watch(model=model, tensors=True))
    _, plain = train(lambda model: contextlib.nullcontext())
    assert all(map(torch.equal, watched, plain))
    assert_true_gradient(trace)
    assert all(trace.moved().values())
    assert not trace.findings()
    assert "reaches it" in trace.why("model.2.weight")


def test_a_compiled_step_compiles_as_unwatched_and_is_called_unchecked():
    def train(watch):
        torch._dynamo.reset()
        graphs, model = [], network()
        optimizer = torch.optim.SGD(model.parameters())

        @torch.compile(backend=lambda graph, inputs: graphs.append(graph.code) or graph)
        def step():
            optimizer.zero_grad()
            model(X).square().mean().backward()

        with watch(model) as trace:
            for _ in range(3):
                step()
                optimizer.step()
        return trace, graphs

    trace, watched = train(lambda model: gradlab.watch(model=model, tensors=True))
    assert watched == train(lambda model: contextlib.nullcontext())[1]
    assert_true_gradient(trace)
    gaps = {gap.rule: gap.reason for gap in diagnose(trace._record).not_checked}
    assert "compiled region" in gaps["graph-cut"]
