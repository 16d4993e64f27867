"""Faults that first show late are reported, and the record does not grow with the run."""

import contextlib

import pytest
import torch
from torch import nn

import gradlab

LATE = 1100


def train(fault=None, once=False, steps=LATE + 40, clip=False, context=None, norms=None):
    torch.manual_seed(0)
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    params = [*body.parameters(), *head.parameters()]
    optimizer, x, history = torch.optim.SGD(params, lr=0.01), torch.randn(8, 4), []
    with context or gradlab.watch() as trace:
        for step in range(steps):
            now = fault if step == LATE or (step > LATE and not once) else None
            if now != "skip":
                optimizer.zero_grad()
            hidden = body(x).tanh()
            if now == "cut":
                hidden = hidden.detach()
            if now == "nan":
                hidden = hidden * (hidden - 2).sqrt()
            fit = (head(hidden) - 2 * x[:, :1] - torch.randn(8, 1)).square().mean()
            size = hidden.square().mean()
            loss = fit + (size.item() if now == "item" else size)
            loss.backward()
            if norms is not None:
                norms.append(head.weight.grad.norm().item())
            if clip:
                nn.utils.clip_grad_norm_(params, 0.1)
            if now == "discard":
                optimizer.zero_grad()
            optimizer.step()
            if now == "keep":
                history.append(loss)
    assert trace is None or trace._record.failure is None
    return trace, params


def faults(trace):
    return [finding for finding in trace.findings() if finding.severity != "note"]


def source(finding):
    with open(finding.file) as file:
        return file.readlines()[finding.line - 1]


@pytest.mark.parametrize("clip", [False, True])
def test_a_healthy_run_is_clean_bit_identical_and_true_at_every_kept_step(clip):
    norms = []
    _, plain = train(clip=clip, context=contextlib.nullcontext(), norms=norms)
    trace, watched = train(clip=clip)
    assert all(map(torch.equal, plain, watched))
    assert trace.steps == LATE + 40
    assert not trace.findings()
    kept = {row["step"] for row in trace.timeline()}
    assert {0, 19, LATE + 30, LATE + 39} <= kept and len(kept) < 200
    for step in kept:
        assert trace.grads(2, step)["head.weight"] is None
        assert trace.grads(3, step)["head.weight"].norm == pytest.approx(norms[step], rel=1e-5)
    assert trace.grads(4, -1)["head.weight"].norm == pytest.approx(
        plain[2].grad.norm().item(), rel=1e-4
    )
    with pytest.raises(LookupError, match=r"deep=range\(1001, 1002\)"):
        trace.grads(3, 1001)


@pytest.mark.parametrize(
    ("fault", "once", "rule", "line"),
    [
        ("item", False, "graph-cut", "size.item()"),
        ("skip", True, "stale-gradient", "loss.backward()"),
        ("skip", False, "stale-gradient", "loss.backward()"),
        ("discard", True, "gradient-discarded", "optimizer.zero_grad()"),
        ("keep", False, "graph-retained", "history.append"),
    ],
)
def test_a_late_fault_is_reported_with_its_line(fault, once, rule, line):
    trace, _ = train(fault, once, steps=LATE + (1200 if fault == "keep" else 40))
    (finding,) = faults(trace)
    assert finding.rule == rule
    assert line in source(finding)
    assert finding.step in (LATE, LATE + 1) or fault == "keep"


def test_a_late_detach_that_stays_may_be_a_schedule_and_is_a_note_on_its_line():
    (finding,) = train("cut")[0].findings()
    assert (finding.rule, finding.severity, finding.step) == ("graph-cut", "note", LATE)
    assert "hidden.detach()" in source(finding)


@pytest.mark.parametrize(
    ("fault", "rule", "line"), [("nan", "non-finite", ".sqrt()"), ("cut", "graph-cut", ".detach()")]
)
def test_an_untraced_origin_says_how_to_get_it(fault, rule, line):
    (finding,) = faults(train(fault, once=True)[0])
    assert (finding.rule, finding.step) == (rule, LATE)
    assert "body.weight" in finding.parameters
    assert f"deep=range({LATE - 1}, {LATE + 2})" in finding.help
    again, _ = train(fault, once=True, context=gradlab.watch(deep=range(LATE - 1, LATE + 2)))
    assert line in source(faults(again)[0])


@pytest.mark.slow
def test_the_record_hardly_grows_with_ten_times_the_steps():
    short, long = (train(steps=steps)[0]._record for steps in (1000, 10_000))
    assert len(long.events) < 2 * len(short.events)
    assert len(long.nodes) < 2 * len(short.nodes)


def test_a_loop_that_never_steps_is_bounded_too():
    weight = nn.Parameter(torch.ones(()))
    with gradlab.watch() as trace:
        for _ in range(6000):
            (2 * weight).backward()
    assert len(trace._record.events) < 4500
    assert len(trace._record.nodes) < 1000
    assert trace.grads()["weight"].norm == 12_000


def test_a_steady_snapshot_is_true_after_a_write_through_data_and_a_clip():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with gradlab.watch() as trace:
        for _ in range(30):
            optimizer.zero_grad()
            (weight * torch.tensor([300.0, 400.0])).sum().backward()
            weight.grad.data.div_(100)
            nn.utils.clip_grad_norm_([weight], 1.0)
            optimizer.step()
    assert trace.grads(4, -1)["weight"].norm == pytest.approx(1.0, rel=1e-5)


def gan():
    generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    g_opt, d_opt = (torch.optim.SGD(m.parameters(), lr=1e-3) for m in (generator, critic))
    for step in range(300):
        fake = generator(torch.randn(4, 2))
        d_opt.zero_grad()
        critic(fake.detach()).square().mean().backward()
        d_opt.step()
        if step % 3 == 0 or step > 150:
            g_opt.zero_grad()
            critic(fake).mean().backward()
            g_opt.step()


def by_hand():
    weight = torch.ones(3, requires_grad=True)
    for _ in range(300):
        (weight - torch.randn(3)).square().sum().backward()
        weight.data -= 0.01 * weight.grad.data
        weight.grad.data.zero_()


def rare_branch_and_late_unfreezing():
    body, heads = (
        nn.Linear(2, 2).requires_grad_(False),
        nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)]),
    )
    optimizer = torch.optim.Adam([*body.parameters(), *heads.parameters()])
    for step in range(300):
        body.requires_grad_(100 < step < 250)
        hidden = body(torch.randn(4, 2))
        optimizer.zero_grad(set_to_none=step < 280)
        sum(head(hidden).square().mean() for head in heads[: 1 + (step != 170)]).backward()
        optimizer.step()


def scaled_accumulation():
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu", 2.0**100, growth_interval=5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    done = 0
    while done < 300:
        for _ in range(2):
            scaler.scale(
                (model(torch.randn(4, 2)) - torch.randn(4, 1)).square().mean() / 2
            ).backward()
        scaler.unscale_(optimizer)
        done += bool(nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "loop", [gan, by_hand, rare_branch_and_late_unfreezing, scaled_accumulation]
)
def test_irregular_healthy_loops_stay_clean_and_counted(loop):
    torch.manual_seed(0)
    with gradlab.watch() as trace:
        loop()
    assert trace._record.failure is None
    assert trace.steps == 300
    assert not faults(trace), "\n".join(map(str, faults(trace)))


def test_a_long_preparation_is_not_traced_and_the_training_after_it_is(monkeypatch):
    monkeypatch.setattr("gradlab._capture.sampling.policy._MOST_CALLS", 500)
    with gradlab.watch() as trace:
        model = nn.Linear(2, 1)
        with torch.no_grad():
            for _ in range(2000):
                model(torch.ones(2))
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    assert len(trace._record.nodes) < 300
    assert trace.grads()["model.weight"].sum == 2
