"""A call that is looked up must leave the record that working it out would have left."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlab
from gradlab._capture.forward.repeats import Repeats


def frozen_parameters(hidden, step, extras):
    for weight in extras["frozen"]:
        hidden = (hidden @ weight).tanh()
    return hidden.square().mean()


def frozen_plain_tensors(hidden, step, extras):
    for weight in extras["plain"]:
        hidden = (hidden @ weight).tanh()
    return hidden.square().mean()


def columns(first, second, hidden):
    """One `view` adds an axis and the other does not, which says if the broadcast is meant."""
    first, second = [tensor.view(-1, 1) for tensor in (first, second)]
    return first.square().mean() + (second - hidden.sum(1)).square().mean()


def an_axis_added_by_the_repeat(hidden, step, extras):
    return columns(hidden.mean(1, keepdim=True), hidden.mean(1), hidden)


def an_axis_added_by_the_first(hidden, step, extras):
    return columns(hidden.mean(1), hidden.mean(1, keepdim=True), hidden)


class Reversal(nn.Module):
    def forward(self, values, factor):
        return values * factor

    def backward(self, gradient):
        return -gradient


def a_factor_that_starts_at_one(hidden, step, extras):
    return extras["reversal"](hidden, 1 / (1 + step)).square().mean()


def terms_of_one_line(hidden, step, extras):
    terms = [F.mse_loss(hidden[:count], torch.ones(count, 4)) * count for count in (2, 5, 8)]
    return sum(term / torch.tensor(3) for term in terms)


def trace_of(loss_of):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    extras = {
        "frozen": [nn.Parameter(torch.randn(4, 4), requires_grad=False) for _ in range(3)],
        "plain": [torch.randn(4, 4) for _ in range(3)],
        "reversal": Reversal(),
    }
    optimizer = torch.optim.SGD([*model.parameters(), *extras["plain"]], 0.01)
    with gradlab.watch() as trace:
        for step in range(4):
            optimizer.zero_grad()
            loss_of(model(torch.randn(8, 4)), step, extras).backward()
            optimizer.step()
    return trace


@pytest.mark.parametrize(
    "loss_of",
    [
        frozen_parameters,
        frozen_plain_tensors,
        an_axis_added_by_the_repeat,
        an_axis_added_by_the_first,
        a_factor_that_starts_at_one,
        terms_of_one_line,
    ],
)
def test_looking_calls_up_changes_nothing(loss_of, monkeypatch):
    found = []
    for look_up in (Repeats.look_up, lambda *_: None):
        monkeypatch.setattr(Repeats, "look_up", look_up)
        trace = trace_of(loss_of)
        assert (trace.steps, trace._record.failure) == (4, None)
        verdicts = [(finding.rule, finding.severity, finding.line) for finding in trace.findings()]
        # As text, in which a weight of NaN equals itself.
        found.append(([*map(repr, trace._record.nodes.values())], verdicts))
    assert found[0] == found[1]
