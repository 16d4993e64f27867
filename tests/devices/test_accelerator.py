"""What is worth checking on a real GPU. In CI, test_stand_in.py runs it on the stand-in."""

import contextlib
import json

import pytest
import test_bug_examples as examples
import test_cases as cases
import test_passive as passive
import torch
from hypothesis import Phase, given, settings
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlab
from gradlab._cli.main import main
from gradlab._experiments.state import undisturbed
from gradlab.testing import assert_additive

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", cases.TABLE)
def test_a_case_gives_the_published_figures(case, device, tmp_path):
    if device.type == "mps":
        pytest.skip("the cases need float64, and run on the CPU here")
    document = tmp_path / "result.json"
    assert main(["run", case, "--out", str(tmp_path / "out"), "--json", str(document)]) == 0
    result = json.loads(document.read_text())
    assert result["device"] == device.type
    for option, cell in zip(cases.OPTIONS, cases.TABLE[case], strict=True):
        run = result["runs"][option]
        assert (run["error"] is not None) == ((case, option) in cases.ERRORS)
        for name, expected in zip(cases.SAMPLES, cell, strict=False):
            grad = run["checks"]["3"][name]
            assert (grad and grad["head"]) == (expected and pytest.approx(expected, rel=1e-3))


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize("kind", ["broken", "fixed"])
@pytest.mark.parametrize("rule", examples.ONE_PROCESS)
def test_a_bug_example(rule, kind, device, tmp_path, monkeypatch):
    script, source = tmp_path / "example.py", examples.example(rule, kind).read_text()
    script.write_text(source.replace('"cpu"', f'"{device.type}"'))  # of autocast and GradScaler
    monkeypatch.setattr(examples, "example", lambda *_: script)
    getattr(examples, f"test_{kind}")(rule)


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize(
    "name",
    [
        "an_exception_restores_everything",
        "watching_goes_on_after_a_step_that_raised",
        "no_graph_or_model_is_kept_alive",
    ],
)
def test_passive(name):
    getattr(passive, f"test_{name}")()


@pytest.mark.usefixtures("on_device")
@settings(derandomize=True, database=None, deadline=None, max_examples=12, phases=[Phase.generate])
@given(passive.networks)
def test_generated_networks_train_bit_for_bit_and_snapshots_equal_autograd(spec):
    _, plain_grads, plain_state = passive.train(spec, contextlib.nullcontext())
    trace, _, state = passive.train(spec, gradlab.watch(tensors=True, attribute=True))
    assert all(map(torch.equal, state, plain_state))
    for step, expected in enumerate(plain_grads):
        found = {name: grad and grad.tensor.tolist() for name, grad in trace.grads(3, step).items()}
        assert found == {name: g if g is None else g.tolist() for name, g in expected.items()}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        torch.rand(1, device=grad.device)
        return -grad


def network(device):
    torch.manual_seed(0)
    return nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 8)]).to(device)


def losses(net, block):
    hidden = net[0](torch.randn(6, 4).to(net[0].weight))
    output = net[1](block(hidden).to(net[1].weight.device))
    return (output - 1).square().mean(), output.abs().mean()


def train(net, block, context, steps=2):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with context as trace:
        for _ in range(steps):
            optimizer.zero_grad()
            fit, size = losses(net, block)
            (fit + size).backward()
            optimizer.step()
    return trace, [param.tolist() for param in net.parameters()]


@pytest.mark.parametrize("set_up", ["function", "scalar on the cpu", "two devices"])
def test_attribution_is_true_and_passive(set_up, device):
    def build():
        net = network(device)
        if set_up == "two devices":
            net[0].cpu()
        if set_up == "scalar on the cpu":
            net.temperature = nn.Parameter(torch.tensor(2.0))
            return net, lambda x: x * net.temperature
        return net, Reverse.apply

    trace, watched = train(*(built := build()), gradlab.watch(net=built[0], attribute=True))
    assert trace._record.failure is None
    assert watched == train(*build(), contextlib.nullcontext())[1]
    net, block = build()
    terms = dict(zip(("fit", "size"), losses(net, block), strict=True))
    assert_additive(terms)
    for result in (trace.attribution(0), gradlab.attribute(terms, {"net": net})):
        for name, param in net.named_parameters("net"):
            (grad,) = torch.autograd.grad(terms["size"], param, retain_graph=True)
            assert result.norm("size", name) == pytest.approx(grad.norm().item(), rel=1e-3)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_in_traced_and_steady_steps(reentrant, device):
    def block(x):
        return checkpoint(torch.tanh, x, use_reentrant=reentrant)

    trace, watched = train(network(device), block, gradlab.watch(), steps=30)
    assert watched == train(network(device), block, contextlib.nullcontext(), steps=30)[1]
    assert (trace._record.failure, trace._record.steps, trace.findings()) == (None, 30, [])


def test_the_devices_random_state_is_kept(device):
    module = torch.get_device_module(device.type)
    before = module.get_rng_state(device)
    with undisturbed([device]) as has_drawn:
        torch.rand(1, device=device)
        assert has_drawn() and not torch.equal(module.get_rng_state(device), before)
    assert torch.equal(module.get_rng_state(device), before)


@pytest.mark.parametrize("autocast", [False, True])
def test_additivity_at_the_devices_default_precision(autocast, device):
    """On a recent NVIDIA GPU, float32 convolutions run in TF32."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)).to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        output = model(torch.randn(4, 8, 12, 12).to(device))
    assert output.dtype == (torch.bfloat16 if autocast else torch.float32)
    a, b = output.float().square().mean(), (output.float() - 1).abs().mean()
    assert_additive({"a": a, "b": b}, model)
    with pytest.raises(AssertionError):
        assert_additive({"a": a, "b": b}, model, total=a + 1.3 * b)


def test_a_real_cuda_graph_is_captured_and_replayed(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")

    def replayed(context):
        net, x, graph = network(device), torch.ones(6, 4, device=device), torch.cuda.CUDAGraph()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

        def step():
            optimizer.zero_grad()
            net[1](net[0](x)).square().mean().backward()
            optimizer.step()

        with context as trace:
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(3):
                    step()
            with torch.cuda.graph(graph):
                step()
            for _ in range(3):
                graph.replay()
        return trace, [param.tolist() for param in net.parameters()]

    trace, watched = replayed(gradlab.watch())
    assert watched == replayed(contextlib.nullcontext())[1]
    assert trace._record.failure is None
    assert "CUDA graph" in str(trace._record.unseen)
