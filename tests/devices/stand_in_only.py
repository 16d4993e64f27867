"""What only the stand-in can stage. test_stand_in.py runs this file."""

import contextlib
import threading
from types import SimpleNamespace

import fakegpu
import pytest
import sync_counts as syncs
import torch
from test_accelerator import Reverse, losses, network, train

import gradlab
from gradlab._capture.evidence import non_finite
from gradlab._capture.measure import tensors
from gradlab._capture.measure.readings import Readings
from gradlab._capture.measure.snapshots import whole
from gradlab._diagnosis.diagnose import diagnose
from gradlab._rules.catalogue import RULES
from gradlab._trace.events import Backward
from gradlab.testing import assert_additive


@pytest.fixture(autouse=True)
def state(monkeypatch):
    monkeypatch.setattr(fakegpu, "state", fakegpu.State())
    return fakegpu.state


def test_the_stand_in_behaves_as_a_device(state):
    threads = set()

    def block(x):
        x.register_hook(lambda _: threads.add(threading.get_ident()))
        return x

    weights = train(network("fake"), block, contextlib.nullcontext())[1]
    assert threads and threading.get_ident() not in threads
    assert state.syncs == len(weights)
    assert weights == train(network("cpu"), block, contextlib.nullcontext())[1]
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="fake") + torch.ones(2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_without_float64(dtype, state):
    def figures():
        net = network("fake").to(dtype)
        trace, weights = train(net, Reverse.apply, gradlab.watch(net=net, attribute=True), steps=30)
        assert trace._record.failure is None
        fit, size = losses(net, Reverse.apply)
        terms = {"fit": fit, "size": 1e-25 * size}  # whose square is beyond float32
        assert_additive(terms)
        tiny = gradlab.attribute(terms).norm("size")
        assert tiny > 0
        return weights, trace.grads(3, 0), trace.attribution(0).table(), tiny

    expected = figures()
    state.has_float64 = False
    assert figures() == expected


@pytest.fixture
def capture(state, monkeypatch):
    @contextlib.contextmanager
    def capturing():
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            patch.setattr(state, "capturing", True)
            yield
        assert state.syncs_in_capture == 0

    return capturing


class Loop:
    def __init__(self):
        self.net, self.x = network("fake"), torch.ones(6, 4, device="fake")
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.01)

    def backward(self):
        self.optimizer.zero_grad()
        output = self.net[1](self.net[0](self.x))
        (output.square().mean() + output.abs().mean()).backward()
        torch.nn.utils.clip_grad_norm_(self.net.parameters(), 100.0)

    def run(self, steps):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()


def not_checked(trace, reason):
    assert trace._record.failure is None
    return {item.rule for item in diagnose(trace._record).not_checked if reason in item.reason}


@pytest.mark.parametrize("warm_up", [0, 3, 30])
def test_a_captured_step_makes_no_sync_and_its_replays_draw_no_finding(warm_up, capture):
    loop = Loop()
    with gradlab.watch(attribute=True) as trace:
        loop.run(warm_up)
        with capture():
            loop.run(1)
        for _ in range(8):  # as after replays, which give new gradients and run no Python
            loop.optimizer.step()
    assert not_checked(trace, "capture of a CUDA graph") == RULES.keys()
    assert trace.findings() == []


@pytest.mark.parametrize("grad_enabled", [True, False])
def test_a_watch_that_begins_and_ends_within_a_capture(grad_enabled, capture):
    loop = Loop()
    loop.run(1)
    with capture(), torch.set_grad_enabled(grad_enabled), gradlab.watch(net=loop.net) as trace:
        loop.net[0](loop.x)
    assert trace._record.failure is None
    if grad_enabled:
        assert "graph-cut" in not_checked(trace, "CUDA graph")
    else:
        assert "a CUDA graph" in trace._record.unseen


def test_watching_goes_on_after_a_graph_for_inference(capture):
    loop = Loop()
    with gradlab.watch() as trace:
        loop.run(1)
        with torch.no_grad(), capture():
            loop.net[0](loop.x)
        loop.run(2)
    assert trace._record.steps == 3
    assert "graph-cut" in not_checked(trace, "CUDA graph")


def test_cuda_is_not_asked_before_it_is_initialized(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name in ("is_current_stream_capturing", "current_device", "_lazy_init"):
        monkeypatch.delattr(torch.cuda, name)
    trace, _ = train(network("fake"), Reverse.apply, gradlab.watch(attribute=True))
    assert trace._record.failure is None
    assert trace.attribution().norm("size") > 0


def fail_at(place, error, state):
    def fail(*_):
        state.pending_error = error

    loop = Loop()
    loop.run(30 if place == "steady" else 1)
    if place == "backward":
        loop.net[1].register_forward_hook(lambda *args: args[2].register_hook(fail) and None)
    else:
        fail()
    loop.run(1)


@pytest.mark.parametrize("place", ["forward", "backward", "steady"])
@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: device-side assert triggered"),
        torch.AcceleratorError("CUDA error: an illegal memory access was encountered"),
    ],
)
def test_a_kernels_error_is_the_users(error, place, state, capsys):
    with pytest.raises(RuntimeError, match=str(error)), gradlab.watch(attribute=True) as trace:
        fail_at(place, error, state)
    assert not_checked(trace, "device's error") == RULES.keys()
    assert not capsys.readouterr().err
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        torch.AcceleratorError("CUDA error: out of memory"),
    ],
)
def test_running_out_of_memory_is_gradlabs_own_fault(error, state, capsys):
    with gradlab.watch() as trace:
        fail_at("forward", error, state)
    assert "out of memory" in trace._record.failure
    assert "a fault of its own" in capsys.readouterr().err


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("make", [syncs.resnet50, syncs.llama7b])
def test_a_step_adds_few_syncs(make, scaled):
    added, trace = syncs.added_syncs(make, scaled)
    passes = [event for event in trace._record.events if isinstance(event, Backward)]
    assert trace._record.failure is None
    assert [passes[step].traced for step in (syncs.TRACED, syncs.STEADY)] == [True, False]
    assert 0 < added["traced"] <= 10
    assert added["steady"] <= 1


def long_run(loop, watched, steps, bad=None):
    """Gives the trace. `bad` is a factor for the targets of step 131."""
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1).to("fake")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, foreach=True)
    scaler = torch.amp.GradScaler("fake", init_scale=4.0, enabled=loop == "scaler")
    x, y = torch.randn(8, 3).to("fake"), torch.randn(8, 1).to("fake")
    with gradlab.watch() if watched else contextlib.nullcontext() as trace:
        for step in range(steps):
            if loop == "cleared by hand":
                model.weight.grad = model.bias.grad = None
            else:
                optimizer.zero_grad(set_to_none=loop != "zeros")
            target = y * bad if bad and step == 131 else y
            scaler.scale((model(x) - target).square().mean()).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            scaler.step(optimizer)
            scaler.update()
    return trace


@pytest.mark.parametrize("loop", ["plain", "scaler", "zeros", "cleared by hand"])
def test_a_long_run_adds_at_most_one_sync_in_four_steps(loop, state):
    long_run(loop, watched=False, steps=4)
    own, state.syncs = state.syncs / 4, 0
    trace = long_run(loop, watched=True, steps=500)
    assert state.syncs - 500 * own <= 500 / 4
    assert (trace.steps, trace._record.failure) == (500, None)
    assert [finding for finding in trace.findings() if finding.severity != "note"] == []


@pytest.mark.parametrize("loop", ["plain", "scaler"])
def test_numbers_that_were_fetched_late_are_their_own_steps(loop):
    trace = long_run(loop, watched=True, steps=55)
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    x, y = torch.randn(8, 3), torch.randn(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(55):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        if step >= 40:
            norm = trace.grads(step=step)["model.weight"].norm
            assert norm == pytest.approx(model.weight.grad.norm().item(), rel=1e-5)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


class Kernel(torch.autograd.Function):
    """As a Triton kernel is wrapped: it fills a new tensor, unseen by any torch function mode."""

    @staticmethod
    def forward(ctx, x, make):
        out = make(x)
        with torch._C.DisableTorchFunction():
            out.copy_(x.sqrt())
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@pytest.mark.parametrize("make", [torch.empty_like, torch.zeros_like, torch.clone])
def test_a_kernels_nan_is_not_blamed_on_the_next_call(make):
    def said(device):
        torch.manual_seed(0)
        with gradlab.watch() as trace:
            first, last = torch.nn.Linear(4, 4).to(device), torch.nn.Linear(4, 1).to(device)
            last(Kernel.apply(first(torch.randn(8, 4).to(device)), make)).sum().backward()
        return [(f.line, f.message) for f in trace.findings() if f.rule == "non-finite"]

    ((line, message),) = said("fake")
    assert "makes NaN" not in message
    assert said("cpu") == [(line, message)]


def test_a_copy_to_the_host_is_not_read_before_it_has_ended(monkeypatch):
    read = []
    for module in (non_finite, tensors):
        monkeypatch.setattr(module, "quick_sum", lambda tensor: read.append(tensor) or 1.0)
    source, buffer = torch.ones(4).to("fake"), torch.zeros(4)
    with gradlab.watch():
        copies = [source.cpu(), buffer.copy_(source, non_blocking=True)]
        assert not read
        doubled = 2 * copies[0]
    assert any(tensor is doubled for tensor in read)


def test_a_fused_optimizers_skips_are_counted_when_clipping_hides_the_overflow():
    torch.manual_seed(0)
    with gradlab.watch() as trace:
        model = torch.nn.Linear(4, 1).to("fake")
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
        scaler = torch.amp.GradScaler("fake", init_scale=2.0**127)
        for _ in range(25):
            x = torch.randn(8, 4).to("fake")
            optimizer.zero_grad()
            scaler.scale((1e3 * model(x) - x[:, :1]).square().mean()).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_value_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    assert 0 < trace.steps == optimizer.state[model.weight]["step"].item() < 25


def test_a_streams_device_is_entered_before_the_stream(monkeypatch):
    entered = []
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda it: contextlib.nullcontext(entered.append(it)))
    stream, readings = torch.Stream("cpu"), Readings()
    readings.later(torch.ones(1, device="fake"), entered.append)
    readings._waiting = {(device, stream): held for (device, _), held in readings._waiting.items()}
    readings.fetch()
    assert entered == [stream.device, stream, [1.0]]


def test_each_term_of_one_line_has_its_value():
    model, x = torch.nn.Linear(3, 1).to("fake"), torch.randn(8, 3).to("fake")
    with gradlab.watch() as trace:
        terms = [model(x[:rows]).square().mean() for rows in (2, 5, 8)]
        sum(terms).backward()
    means = [node for node in trace._record.nodes.values() if node.op == "MeanBackward0"]
    assert [node.evidence["curves"] for node in means] == [term.item() for term in terms]


def test_a_factor_on_the_device_is_read_without_a_sync(state):
    model, x = torch.nn.Linear(3, 1).to("fake"), torch.randn(8, 3).to("fake")
    factor = torch.tensor(4.0).to("fake")
    with gradlab.watch() as trace:
        first, second = model(x).square().mean(), model(x).abs().mean()
        before = state.syncs
        loss = factor * first + second / factor
        assert state.syncs == before
        loss.backward()
    weights = {node.op: node.weights for node in trace._record.nodes.values()}
    assert (weights["MulBackward0"], weights["DivBackward0"]) == ((4.0,), (0.25,))


@pytest.mark.parametrize(("bad", "rule"), [(1e3, "loss-spike"), (torch.nan, "non-finite")])
def test_a_spike_and_a_nan_keep_their_exact_step(bad, rule):
    findings = long_run("plain", watched=True, steps=180, bad=bad).findings()
    assert [finding.step for finding in findings if finding.rule == rule] == [131]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_snapshots_from_a_device_equal_the_hosts(dtype):
    torch.manual_seed(0)
    values = [
        torch.randn(7, 3).T,
        torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        torch.randn(()),
        torch.zeros(4),
        torch.ones(0),
        torch.full((3,), 1e-30),
        torch.full((3,), 1e30),
        torch.tensor([1.0, torch.inf]),
        torch.tensor([1.0, torch.nan]),
    ]
    hosts = [value.to(dtype) for value in values]
    owners = [SimpleNamespace(scale=4.0)] * len(hosts)
    found = whole(Readings(), owners, [host.to("fake") for host in hosts])
    for host, stats in zip(hosts, found, strict=True):
        flat = host.double().flatten() / 4
        expected = [flat.sum(), flat.norm(), flat.abs().max() if len(flat) else 0, *flat[:5]]
        assert [stats.sum, stats.norm, stats.absmax, *stats.head] == pytest.approx(
            [*map(float, expected)], rel=1e-5, abs=0, nan_ok=True
        )
