"""Steps that wait in the log leave the trace that they would have left at once, at a fixed cost."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradlab
from gradlab._capture.step_log import StepLog
from gradlab._trace.events import Backward

PACKAGE = str(Path(gradlab.__file__).parent)
STEPS, LATE = 110, 77


def train(loop, late=None):
    """Gives the trace, and the norm that each step's first pass left in one parameter."""
    torch.manual_seed(0)
    body, head = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.1)), nn.Linear(4, 1)
    models = nn.ModuleList([body, head])
    parts = [body, head] if loop == "two optimizers" else [models]
    data = TensorDataset(torch.randn(4 * STEPS, 3), torch.randn(4 * STEPS, 1))
    norms = []
    with gradlab.watch() as trace:
        optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in parts]
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.999)
        for step, (x, y) in enumerate(DataLoader(data, 4)):
            now = late if step == LATE else None
            if now != "not cleared":
                for optimizer in optimizers:
                    optimizer.zero_grad(set_to_none=loop != "zeros")
            y[2] *= {"spike": 1e4, "nan": math.nan}.get(now, 1)
            for index in range(2 if loop == "accumulation" else 1):
                hidden = body(x.requires_grad_(loop == "inner gradient"))
                loss = F.mse_loss(head(hidden.detach() if now == "detach" else hidden), y)
                if loop == "inner gradient" and now != "detach":
                    loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().mean()
                loss.backward()
                if index == 0:
                    norms.append(head.weight.grad.norm().item())
            if now == "edit":
                head.bias.grad.mul_(2)
            if now == "cleared before a clip":
                head.weight.grad = None
            if loop == "clip" or now == "spike":
                nn.utils.clip_grad_norm_(models.parameters(), 0.5)
            for optimizer in optimizers:
                optimizer.step()
            scheduler.step()
            if loop == "evaluation" and step % 15 == 14:
                models.eval()
                with torch.no_grad():
                    F.mse_loss(head(body(x)), y)
                models.train()
    assert trace._record.failure is None
    return trace, norms


def summary(trace, steps):
    """The events of some steps, the curves of all, and the findings."""
    record = trace._record
    events = [
        (type(e), e.step, e.site and record.sites[e.site].line, sorted(e.grads), e.evidence)
        for e in record.events
        if e.step in steps
    ]
    curves = [(c.kind, repr(c.spans), c.bites) for c in record.tallies[0].curves]
    return trace.steps, events, curves, [(f.rule, f.step, f.line) for f in trace.findings()]


LOOPS = ["plain", "clip", "zeros", "two optimizers", "accumulation", "inner gradient", "evaluation"]
CASES = [(loop, None) for loop in LOOPS]
CASES += [("plain", late) for late in ("not cleared", "spike", "nan", "detach", "edit")]
CASES += [("clip", late) for late in ("edit", "cleared before a clip")]


@pytest.mark.parametrize(("loop", "late"), CASES)
def test_the_log_changes_nothing_in_the_trace(loop, late, monkeypatch):
    logged, norms = train(loop, late)
    monkeypatch.setattr(StepLog, "open", lambda *_: None)
    at_once, _ = train(loop, late)
    steps = {*range(STEPS - 16, STEPS), *([LATE] if late else [])}
    assert summary(logged, steps) == summary(at_once, steps)
    record = logged._record
    (weight,) = record.params_called("head.weight")
    passes = [e for e in record.events if isinstance(e, Backward) and e.accumulates]
    first = {e.step: e.grads[weight].norm for e in reversed(passes)}
    assert first == pytest.approx({step: norms[step] for step in first}, rel=1e-5, nan_ok=True)


def test_a_spike_in_a_logged_step_names_its_row():
    trace, _ = train("plain", "spike")
    (spike,) = [e for e in trace._record.events if isinstance(e, Backward) and e.spike]
    assert (spike.step, spike.batches[0].outlier.row) == (LATE, 2)
    assert spike.batches[0].samples == tuple(range(4 * LATE, 4 * LATE + 4))


def test_a_trace_that_is_read_during_the_run_is_up_to_date():
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 0.01)
    with gradlab.watch() as trace:
        for step in range(58):
            optimizer.zero_grad()
            weight.square().sum().backward()
            norm = weight.grad.norm().item()
            optimizer.step()
            if step % 11 == 0:
                assert trace.steps == step + 1
                assert trace.grads(step=step)["weight"].norm == pytest.approx(norm)


def test_a_call_that_the_log_passes_over_is_not_learned_as_another():
    """The first optimizer edits its gradients, and the second has a rate that is no plain float."""
    torch.manual_seed(0)
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    sgd = torch.optim.SGD(body.parameters(), 0.01, momentum=0.9, nesterov=True, foreach=True)
    adam = torch.optim.Adam(head.parameters(), np.float64(0.01))
    with gradlab.watch() as trace:
        for _ in range(50):
            head(body(torch.randn(8, 4))).square().mean().backward()
            for optimizer in (sgd, adam):
                optimizer.step()
            body.zero_grad()
            head.zero_grad()
    assert (trace.steps, trace.findings()) == (50, [])


def test_an_optimizer_that_begins_to_edit_gradients_leaves_the_log():
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 1e-4, momentum=0.9, foreach=True)
    with gradlab.watch() as trace:
        for step in range(80):
            optimizer.param_groups[0]["nesterov"] = step >= 40
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
    assert trace.grads(4, step=79)["weight"].norm == pytest.approx(weight.grad.norm().item())


def test_threads_that_begin_to_take_turns_late_are_one_loop():
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 0.01)
    with gradlab.watch() as trace, ThreadPoolExecutor(1) as pool:
        for step in range(58):
            optimizer.zero_grad()
            weight.square().sum().backward()
            pool.submit(optimizer.step).result() if step > 50 else optimizer.step()
    assert (trace.steps, trace._record.missed.get("gradients")) == (58, None)


def test_an_interrupt_that_loses_waiting_steps_is_said(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    step = stepper(1)
    with pytest.raises(KeyboardInterrupt), gradlab.watch() as trace:
        for number in range(100):
            if number == 30:
                monkeypatch.setattr("gradlab._capture.step_log.replace", interrupted)
            step()
    assert trace._record.stop_cause == "an interrupt"


def frames(step, skipped, counted=1):
    """How many of gradlab's Python frames run in a step, on average."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call" and frame.f_code.co_filename.startswith(PACKAGE)

    with gradlab.watch():
        for number in range(skipped + counted):
            sys.setprofile(note if number >= skipped else lambda *_: None)
            try:
                step()
            finally:
                sys.setprofile(None)
    return count / counted


def stepper(layers, activation=torch.tanh):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = model

        def forward(self, x):
            for layer in self.layers:
                x = x.add(activation(layer(x)), alpha=0.01)
            return x

    chain = Chain()

    def step():
        optimizer.zero_grad()
        chain(torch.ones(int(torch.randint(2, 30, ())), 4)).square().mean().backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("layers", [2, 20])
def test_the_frames_of_a_steady_step(layers):
    """Its share of the interpreting is included, and the batch's length varies."""
    assert frames(stepper(layers), skipped=138, counted=64) <= 120


def test_the_frames_of_a_repeated_traced_call():
    """A layer is three calls and two parameters, whose snapshots and samples count too."""
    few, many = (frames(stepper(layers), skipped=4) for layers in (10, 30))
    assert (many - few) / (3 * 20) <= 72


def test_a_module_that_is_nobodys_child_costs_the_same_in_a_deep_model():
    few, more, many = (frames(stepper(n, lambda x: nn.GELU()(x)), skipped=3) for n in (5, 10, 50))
    assert (many - more) / 40 <= 1.1 * (more - few) / 5


@pytest.mark.parametrize(("period", "offset"), [(8, 1), (10, 0), (25, 1)])
def test_a_loss_that_comes_every_few_steps_is_traced(period, offset):
    body, head, side = nn.Linear(2, 2), nn.Linear(2, 1), nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters(), *side.parameters()], 0.01)
    with gradlab.watch() as trace:
        for step in range(4 * period):
            optimizer.zero_grad()
            hidden = body(torch.randn(4, 2))
            loss = head(hidden).square().mean()
            if step and (step + offset) % period == 0:
                extra = side(hidden).square().mean()
                loss = loss + extra
            loss.backward()
            optimizer.step()
    reached = {(r["loss"], r["module"]) for r in trace.routes() if r["status"] == "reached"}
    assert ("extra", "side") in reached


def test_a_pass_with_a_lasting_zero_stays_traced_beside_an_ordinary_one():
    live, dead = nn.Parameter(torch.ones(2)), nn.Parameter(-torch.ones(2))
    optimizer = torch.optim.SGD([live, dead], 0.01)
    with gradlab.watch() as trace:
        for _ in range(6):
            optimizer.zero_grad()
            (dead.relu().sum() + 1).backward()
            live.square().sum().backward()
            optimizer.step()
    passes = [event for event in trace._record.events if isinstance(event, Backward)]
    assert [(event.traced, len(event.zero_edges)) for event in passes] == [(True, 1), (True, 0)] * 6


def test_the_first_twenty_steps_have_whole_snapshots_movement_and_a_graph():
    weight = nn.Parameter(torch.tensor([1.0, 2.0]))
    optimizer = torch.optim.SGD([weight], 0.1)
    with gradlab.watch() as trace:
        for _ in range(30):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
    for step in range(20):
        assert trace.grads(step=step)["weight"].sum == pytest.approx(6 * 0.8**step, rel=1e-5)
        assert trace.moved(step) == {"weight": True}
        assert ("This is the graph of step 5" in trace.graph(step).source) == (step > 5)
    with pytest.raises(LookupError, match="deep=range"):
        trace.graph(25)


def test_the_graph_of_an_untraced_step_says_where_it_cannot_be_right():
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], 0.1)
    with gradlab.watch() as trace:
        for step in range(12):
            optimizer.zero_grad()
            (weight.tanh() if step == 10 else weight).square().mean().backward()
            optimizer.step()
    assert "It ran 2 operations, and step 10 ran 3." in trace.graph(10).source
    assert "It ran" not in trace.graph(9).source


def test_a_layer_that_is_new_in_a_measured_step_has_its_gradient_there():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradlab.watch() as trace:
        for step in range(16):
            if step == 12:
                model.append(nn.Linear(1, 1))
            model.zero_grad()
            model(torch.ones(3, 2)).square().mean().backward()
            if step == 12:
                norm = model[2].bias.grad.norm().item()
            optimizer.step()
    assert trace.grads(step=12)["model.2.bias"].norm == pytest.approx(norm)
