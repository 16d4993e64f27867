"""A fault in one late step of a long run is found as if every step were traced and kept."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import gradlab
from gradlab._diagnosis.diagnose import diagnose

# Each fault, and the rule that it must draw.
FAULTS = {
    "huge target": "exploding-gradient",
    "nan target": "non-finite",
    "not cleared": "stale-gradient",
    "cleared early": "gradient-discarded",
    "second step": "double-optimized",
    "detach": "graph-cut",
    "no graph": "graph-cut",
    "second backward": "graph-freed",
    "overwrite": "inplace-modified",
    "late clip": "clip-ineffective",
    "empty clip": "clip-ineffective",
    "scaled clip": "scaler-misuse",
}
LOOPS = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 999),
        "when": st.integers(95, 130),
        "after": st.integers(50, 70),  # enough for the faulty step to age, and be thinned
        "optimizer": st.sampled_from([torch.optim.SGD, torch.optim.Adam]),
        "accumulate": st.integers(1, 2),
        "set_to_none": st.booleans(),
        "clip": st.booleans(),
        "scaler": st.booleans(),
    }
)


def train(loop, fault, deep):
    torch.manual_seed(loop["seed"])
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    params = [*body.parameters(), *head.parameters()]
    optimizer = loop["optimizer"](params, lr=0.01)
    # A scaler would skip the step on a NaN, and takes the gradients that a second step needs.
    scaled = fault == "scaled clip" or (
        loop["scaler"] and fault not in ("nan target", "second step")
    )
    scaler = torch.amp.GradScaler("cpu", 256.0, enabled=scaled)

    def step(now):
        if now != "not cleared":
            optimizer.zero_grad(loop["set_to_none"] or now == "detach")
        for _ in range(loop["accumulate"]):
            target = torch.randn(8, 1) * {"huge target": 1e9, "nan target": torch.nan}.get(now, 1)
            hidden = body(torch.randn(8, 4)).tanh()
            if now == "overwrite":
                hidden += 1
            output = head(hidden.detach() if now == "detach" else hidden)
            fit = (output - (target[:, 0] if now == "broadcast" else target)).square().mean()
            size = F.softplus(output).mean()
            loss = (fit + (size.item() if now == "item" else size)) / loop["accumulate"]
            scaler.scale(loss.detach() if now == "no graph" else loss).backward()
            if now == "second backward":
                output.sum().backward()
        if now == "scaled clip":
            nn.utils.clip_grad_norm_(params, 0.5)
        scaler.unscale_(optimizer)
        # A huge target must not wreck the later steps, and clearing after a clip skips a spike.
        if now == "huge target" or (loop["clip"] and now != "cleared early"):
            nn.utils.clip_grad_norm_(params, 1.0)
        if now == "empty clip":
            nn.utils.clip_grad_norm_([], 1.0)
        if now == "cleared early":
            optimizer.zero_grad()
        scaler.step(optimizer)
        scaler.update()
        if now == "second step":
            optimizer.step()
        if now == "late clip":
            nn.utils.clip_grad_norm_(params, 0.01)

    with gradlab.watch(deep=deep) as trace:
        for number in range(loop["when"] + loop["after"]):
            try:
                step(fault if number == loop["when"] else None)
            except RuntimeError:
                assert number == loop["when"]
    assert trace._record.failure is None
    return trace


def verdict(trace):
    return sorted((f.rule, f.severity, f.step) for f in trace.findings())


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, phases=[Phase.generate])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*empty generator")
@pytest.mark.parametrize("fault", FAULTS)
@seeded(4)
@given(loop=LOOPS)
def test_a_fault_in_one_late_step_is_found_as_at_full_depth(fault, loop):
    sampled, whole = train(loop, fault, deep=False), train(loop, fault, deep=True)
    assert len(sampled.timeline()) < 0.7 * len(whole.timeline())
    assert FAULTS[fault] in [finding.rule for finding in whole.findings()]
    assert verdict(sampled) == verdict(whole)


@pytest.mark.parametrize(
    ("fault", "rule"), [("item", "graph-cut"), ("broadcast", "loss-broadcast")]
)
@seeded(2)
@given(loop=LOOPS)
def test_a_fault_that_only_tracing_shows_leaves_its_step_not_checked(fault, rule, loop):
    when = loop["when"]
    not_checked = diagnose(train(loop, fault, deep=False)._record).not_checked
    (reason,) = [item.reason for item in not_checked if item.rule == rule]
    assert f"--deep {when - 1}:{when + 1}" in reason
    again = train(loop, fault, deep=range(when - 1, when + 1))
    assert (rule, "warning", when) in verdict(again)


def test_an_explosion_outlives_thinning_however_long_the_run():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    with gradlab.watch() as trace:
        for step in range(2000):
            x, y = torch.randn(8, 4), torch.randn(8, 1) * (1e9 if step == 251 else 1)
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    assert verdict(trace) == [("exploding-gradient", "note", 251), ("loss-spike", "note", 251)]
