"""Observers see every step, and no fault in any of them reaches the user's code."""

import contextlib
import io
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import gradlab
from gradlab._api.watching import watching
from gradlab._capture.context import Adapter
from gradlab._capture.source.stand_ins import STAND_IN
from gradlab._experiments.replay import observer as replay

PACKAGE = Path(gradlab.__file__).parent
HOOKING = tuple(str(PACKAGE / name) for name in ("_capture", "_experiments/attribution"))
# What torch or Python calls directly. These only hand over to the guard, or forget a thread.
ENTRY_POINTS = {
    "Guard.run_logged",
    "Guard.run",
    "TracingMode.__torch_function__",
    "Guard.hook.<locals>.guarded",
    "through_stand_ins",
    "drop_stand_ins",
    "TracingMode.forget_thread",
    "_code_at",
    "ThreadState.__init__",
    "TracingMode._thread_ended",  # Python ignores what this raises
}


def test_an_adapter_sees_every_one_of_a_thousand_steps():
    seen = Counter()

    class Counting(Adapter):
        def on_backward(self, backward):
            seen["before backward"] += 1
            yield
            seen["after backward"] += len(backward.event.reached) == 2

        def on_step(self, update):
            seen["before step"] += 1
            yield
            seen["after step"] += update.event.step == seen["after step"]

    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watching(observers=[Counting]) as trace:
        for _ in range(1000):
            optimizer.zero_grad()
            (model(torch.randn(4, 2)) - torch.randn(4, 1)).square().mean().backward()
            optimizer.step()
    assert len({row["step"] for row in trace.timeline()}) < 200  # most were steady, and dropped
    assert list(seen.values()) == [1000] * 4


def train_in_many_ways():
    """Goes through every patch and hook that needs no other process, at both depths."""
    from accelerate import Accelerator

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    attention, scale = nn.MultiheadAttention(4, 1).eval(), torch.ones(1, requires_grad=True)
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    schedule, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 2), torch.amp.GradScaler("cpu")
    accelerator, kept = Accelerator(cpu=True), []
    for step in range(8):
        x = torch.randn(3, 4)
        with torch.no_grad():
            x = attention(x, x, x)[0]
        output = model(x) * scale
        fit, size = (output - x[:, 0]).square().mean(), output.abs().mean()
        logged = size.item()
        accelerator.backward(scaler.scale(fit + 0.1 * size + logged))
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        nn.utils.clip_grad_value_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        with torch.no_grad():
            scale -= 1e-9 * scale.grad
        scale.grad = None
        (model if step % 2 else optimizer).zero_grad()
        kept.append(fit)
    optimizer.step(lambda: model(x).sum().backward())
    hidden = model(x).exp()
    hidden += 1
    with pytest.raises(RuntimeError, match="inplace"):
        hidden.sum().backward()
    return [*model.parameters(), scale, torch.get_rng_state()]


@contextlib.contextmanager
def on_each_call(action):
    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(HOOKING):
            code = frame.f_code
            del frame  # the guard lets through what a holder of the interrupted frame raises
            action(code)

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_accelerate")
def test_a_fault_in_any_function_of_capture_never_reaches_the_training(monkeypatch, capsys):
    monkeypatch.setattr("gradlab._capture.sampling.policy.FIRST_MEASURED", 6)
    monkeypatch.setattr("gradlab._capture.sampling.policy._FOLLOW_UP_STEPS", 0)
    monkeypatch.setattr(replay, "_reason", declined := Mock(wraps=replay._reason))
    expected, functions = train_in_many_ways(), {}
    for _ in range(2):  # the first fills the caches
        functions.clear()
        with gradlab.watch(attribute=True) as trace, on_each_call(functions.setdefault):
            train_in_many_ways()
    assert trace._record.failure is None
    declined.assert_not_called()
    # Python itself resumes an abandoned generator expression, and ignores what that raises.
    targets = [
        c
        for c in functions
        if c.co_qualname not in ENTRY_POINTS and c.co_name not in ("<genexpr>", STAND_IN)
        if "unseen by warnings" not in c.co_filename  # a patch's entry points
    ]
    assert {"EdgeGradients._look", "Tracer.after_call", "Scaler._unscale"} < {
        c.co_qualname for c in targets
    }
    assert len(targets) > 200

    for target in targets:

        def fail(code, target=target):
            if code is target:
                raise RuntimeError("injected")

        with gradlab.watch(attribute=True) as trace, on_each_call(fail):
            weights = train_in_many_ways()
        assert all(map(torch.equal, weights, expected)), target
        # A fault in attribution's extra pass only makes it decline. The replay tries a later pass.
        noticed = trace._record.failure or str((trace._record.events, declined.call_args_list))
        assert "injected" in noticed, target
        declined.reset_mock()
        assert torch._C._len_torch_function_stack() == 0, target
    assert "Training goes on" in capsys.readouterr().err


def train_steadily():
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(9):
        optimizer.zero_grad()
        model(torch.ones(2)).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return [*model.parameters()]


@pytest.mark.slow
def test_a_fault_in_the_step_log_never_reaches_the_training(monkeypatch):
    for name in ("FIRST_TRACED", "FIRST_MEASURED"):
        monkeypatch.setattr(f"gradlab._capture.sampling.policy.{name}", 2)
    expected, functions = train_steadily(), {}
    with gradlab.watch(), on_each_call(functions.setdefault):
        train_steadily()
    steps = ("StepLog.", "._log", "._append")
    targets = [c for c in functions if any(part in c.co_qualname for part in steps)]
    targets = [code for code in targets if code.co_name != "<genexpr>"]
    assert {"Clipping._append", "StepLog.look"} < {code.co_qualname for code in targets}
    for target in targets:

        def fail(code, target=target):
            if code is target:
                raise RuntimeError("injected")

        with gradlab.watch() as trace, on_each_call(fail):
            weights = train_steadily()
        assert all(map(torch.equal, weights, expected)), target
        assert "injected" in trace._record.failure, target
