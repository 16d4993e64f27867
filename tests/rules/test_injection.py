"""Generated training loops are clean, and each fault injected into one is found on its line."""

import inspect
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from harness import assert_clean, assert_found, observe
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.data import DataLoader

FAULTS = (
    "graph-freed",
    "inplace-modified",
    "graph-cut",
    "no-gradient",
    "not-optimized",
    "double-optimized",
    "stale-gradient",
    "gradient-discarded",
    "non-finite",
    "loss-broadcast",
    "zero-gradient",
    "clip-ineffective",
    "graph-retained",
    "wrong-loss-input",
    "wrong-mode",
    "missing-detach",
    "loss-unused",
    "wrong-backward",
    "frozen-changes",
)
CRASHING = ("graph-freed", "inplace-modified")


@dataclass
class Loop:
    seed: int
    depth: int
    width: int
    batch: int
    activation: type
    norm: type
    optimizer: type
    clear_at: str
    set_to_none: bool
    accumulate: int
    clip: object


LOOPS = st.builds(
    Loop,
    seed=st.integers(0, 999),
    depth=st.integers(1, 3),
    width=st.integers(4, 8),
    batch=st.integers(3, 8),
    activation=st.sampled_from([nn.Tanh, nn.GELU, nn.LeakyReLU, nn.SiLU]),
    norm=st.sampled_from([nn.Identity, nn.LayerNorm, nn.BatchNorm1d]),
    optimizer=st.sampled_from(
        [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop]
    ),
    clear_at=st.sampled_from(["start", "before backward", "end"]),
    set_to_none=st.booleans(),
    accumulate=st.integers(1, 3),
    clip=st.sampled_from([None, clip_grad_norm_, clip_grad_value_]),
)


class Reversal(nn.Module):
    def forward(self, x):
        return x

    def backward(self, grad):  # wrong-backward
        return -grad


def train(loop, fault=None):
    """A comment names the faults for which its line is the one to change."""
    torch.manual_seed(loop.seed)
    body, width = nn.Sequential(), loop.width
    for _ in range(loop.depth):
        body.extend([nn.Linear(width, width), loop.norm(width), loop.activation()])
    if fault == "wrong-mode":
        body.append(nn.Dropout(0.1))
    if fault == "wrong-backward":
        body.append(Reversal())
    head = nn.Linear(width, 1)
    model = nn.ModuleList([body, head])
    if fault == "no-gradient":
        model.append(nn.Linear(width, 1))  # no-gradient
    trained = head if fault == "not-optimized" else model
    settings = {"lr": 0.01} | ({"weight_decay": 0.1} if fault == "frozen-changes" else {})
    optimizer = loop.optimizer(trained.parameters(), **settings)  # not-optimized frozen-changes
    history = []

    def clear(place):
        if place == loop.clear_at and fault != "stale-gradient":
            model.zero_grad(set_to_none=loop.set_to_none)

    for step in range(8):
        if fault == "wrong-mode" and step == 3:
            body.eval()  # wrong-mode
            with torch.no_grad():
                body(torch.randn(loop.batch, width))
        clear("start")
        for part in range(loop.accumulate):
            x, y = torch.randn(loop.batch, width), torch.randn(loop.batch)
            features = body(x).tanh()
            if fault == "inplace-modified":
                features += 1  # inplace-modified
            if fault == "graph-cut":
                features = features.detach()  # graph-cut
            if fault == "zero-gradient":
                features = features.sign()  # zero-gradient
            if fault == "non-finite":
                features = (features - 2).log()  # non-finite
            output = head(features)
            if fault != "loss-broadcast":
                output = output.squeeze(1)
            error = output - y  # loss-broadcast
            loss = error.square().mean() / loop.accumulate  # graph-retained
            if fault == "wrong-loss-input":
                scores, labels = features.softmax(1), x.argmax(1)
                loss = loss + nn.CrossEntropyLoss()(scores, labels)  # wrong-loss-input
            if fault == "missing-detach":
                loss = loss + (features.log_softmax(1)[:, 0] * error).mean()  # missing-detach
            if fault == "loss-unused":
                (slope,) = torch.autograd.grad(output.sum(), features, create_graph=True)
                slope.square().mean()  # loss-unused
            if part == 0:
                clear("before backward")
            loss.backward()  # graph-freed stale-gradient
            if fault == "graph-freed":
                output.abs().mean().backward()  # graph-freed
            history.append(loss if fault == "graph-retained" else loss.item())  # graph-retained
        if fault == "frozen-changes":
            head.weight.grad[:, :2] = 0
        if loop.clip and fault != "clip-ineffective":
            loop.clip(model.parameters(), 0.5)
        if fault == "gradient-discarded":
            optimizer.zero_grad(set_to_none=loop.set_to_none)  # gradient-discarded
        optimizer.step()  # stale-gradient
        if fault == "double-optimized":
            optimizer.step()  # double-optimized
        if fault == "clip-ineffective":
            (loop.clip or clip_grad_norm_)(model.parameters(), 0.01)  # clip-ineffective
        clear("end")


def seeded(examples):
    # Without shrinking, a failure is reported as quickly as a pass.
    return settings(max_examples=examples, derandomize=True, deadline=None, phases=[Phase.generate])


@seeded(20)
@given(LOOPS)
def test_generated_loops_are_clean(loop):
    assert_clean(observe(lambda: train(loop)))


@pytest.mark.parametrize("fault", FAULTS)
@seeded(6)
@given(loop=LOOPS)
def test_injected_fault_is_found(fault, loop):
    outcome = observe(lambda: train(loop, fault))
    assert_found(outcome, fault, crashes=fault in CRASHING)
    source = Path(__file__).read_text().splitlines()
    blamed = [n for n, text in enumerate(source, 1) if fault in text.partition("#")[2]]
    assert outcome.line(outcome.faults[0]) in blamed, repr(outcome)


def train_longer(loop, fault=None):
    """For the faults that show only over dozens of steps. Its comments are as in `train`."""
    torch.manual_seed(loop.seed)
    width, steps = loop.width, 44
    model = nn.Sequential(
        nn.Linear(width, width), loop.norm(width), loop.activation(), nn.Linear(width, 1)
    )
    rate = 1e-7 if fault == "not-learning" else 0.01
    optimizer = loop.optimizer(model.parameters(), lr=rate)  # not-learning
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2 if fault == "lr-schedule" else 40)
    rows = torch.randn(steps, 2 * loop.batch, width + 1)
    if fault == "loss-spike":
        rows[33, 1, -1] = 300
    workers = 0
    if fault == "duplicate-data":
        rows, workers = rows[:4].repeat_interleave(2, 0), 2
    for batch in DataLoader(rows, batch_size=None, num_workers=workers):  # duplicate-data
        model.zero_grad(set_to_none=loop.set_to_none)
        loss = (model(batch[:, :-1]) - batch[:, -1:]).square().mean()
        loss.backward()  # loss-spike
        if loop.clip:
            loop.clip(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()  # lr-schedule


@pytest.mark.parametrize(
    "fault", [None, "lr-schedule", "duplicate-data", "loss-spike", "not-learning"]
)
@seeded(3)
@given(loop=LOOPS)
def test_injected_fault_of_a_longer_run_is_found(fault, loop):
    outcome = observe(lambda: train_longer(loop, fault))
    assert [finding.rule for finding in outcome.findings] == [fault] * bool(fault), repr(outcome)
    source, first = inspect.getsourcelines(train_longer)
    for finding in outcome.findings:
        assert f"# {fault}" in source[outcome.line(finding) - first], repr(outcome)
