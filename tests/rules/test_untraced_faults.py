"""Faults that lie outside the first traced steps, or in a call that was looked up."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlab


def warnings_of(trace):
    return [finding.rule for finding in trace.findings() if finding.severity != "note"]


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_cut_is_followed_through_a_long_rollout():
    policy, states = nn.Linear(4, 3), torch.randn(2500, 4)
    optimizer = torch.optim.SGD(policy.parameters(), 0.01)
    with gradlab.watch() as trace:
        for _ in range(2):
            with torch.no_grad():
                chosen = torch.stack([policy(state)[:2].log_softmax(0)[0] for state in states])
            acting = -(chosen * torch.randn(2500)).mean()
            judging = (policy(states)[:, 2] - 1).square().mean()
            update(optimizer, acting + judging)
    assert warnings_of(trace) == ["graph-cut"]


def test_a_line_that_broadcasts_only_the_second_time():
    heads = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
    optimizer = torch.optim.SGD(heads.parameters(), 0.01)
    with gradlab.watch() as trace:
        for _ in range(3):
            x, loss = torch.randn(8, 4), 0
            for head, offset in zip(heads, (torch.zeros(8), torch.zeros(8, 1)), strict=True):
                target = 2 * x[:, 0] - offset
                loss = loss + (head(x).squeeze(1) - target).square().mean()
            update(optimizer, loss)
    assert warnings_of(trace) == ["loss-broadcast"]


def test_a_late_broadcast_beside_a_term_with_two_axes():
    classes, value = heads = nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 1)])
    optimizer = torch.optim.SGD(heads.parameters(), 0.01)
    with gradlab.watch() as trace:
        for step in range(40):
            x = torch.randn(8, 4)
            target = x[:, :1] if step >= 30 else x[:, 0]
            fit = (value(x).squeeze(1) - target).square().mean()
            update(optimizer, F.cross_entropy(classes(x), x[:, :2].argmax(1)) + fit)
    assert warnings_of(trace) == ["loss-broadcast"]


@pytest.mark.parametrize("period", [3, 12])
@pytest.mark.parametrize("kept", ["nothing", "the last", "a sum", "training losses"])
def test_graphs_that_are_kept_once_an_epoch(period, kept):
    model, total, losses = nn.Linear(4, 1), 0, []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradlab.watch() as trace:
        for _ in range(10):
            model.train()
            for _ in range(period):
                loss = model(torch.randn(8, 4)).square().mean()
                update(optimizer, loss)
            model.eval()
            if kept == "training losses":
                losses.append(loss)
            elif kept != "nothing":
                score = model(torch.randn(8, 4)).square().mean()
                total = total + (score if kept == "a sum" else score.item())
    piles_up = kept in ("a sum", "training losses")
    assert warnings_of(trace) == (["graph-retained"] if piles_up else [])
    if not piles_up and period == 12:  # the first six, one more evaluation at most, and a sample
        assert sum(bool(getattr(event, "roots", ())) for event in trace._record.events) <= 9
