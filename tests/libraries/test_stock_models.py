"""An unused layer is the user's fault only if the user put it there."""

import copy

import pytest
import torch
from torch import nn

import gradlab


def unused_in(build, depth=2):
    """The severity of each finding, by the name that its message ends on."""
    with gradlab.watch() as trace:
        model = build()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 4), depth)[0].square().mean().backward()
            optimizer.step()
    assert {finding.rule for finding in trace.findings()} == {"no-gradient"}
    return {
        finding.message.split()[-1].strip("`"): finding.severity for finding in trace.findings()
    }


@pytest.mark.parametrize("depth", [1, 2])
def test_what_came_with_a_librarys_model_is_a_note(coach, depth):
    assert unused_in(coach.Backbone, depth) == {"model.pooler": "note"}


def test_also_if_the_model_is_older_than_the_watch(coach):
    stock = coach.Backbone()
    assert [*unused_in(lambda: stock).values()] == ["note"]


def test_a_head_that_the_user_adds_under_the_wrong_name_is_a_warning(coach):
    def build():
        model = coach.Backbone()
        model.classifier = nn.Linear(4, 2)
        return model

    assert unused_in(build) == {"model.pooler": "note", "model.classifier": "warning"}


@pytest.mark.parametrize("copied", [False, True])
def test_so_is_a_librarys_model_that_the_users_own_skips(coach, copied):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(coach.Backbone() for _ in range(2))

        def forward(self, x, depth):
            return self.blocks[0](x)[1:]

    found = unused_in(lambda: copy.deepcopy(Stack()) if copied else Stack())
    assert found == {"model.blocks.1": "warning"}


@pytest.mark.parametrize(("method", "severity"), [("__init__", "note"), ("forward", "warning")])
def test_a_subclass_answers_for_its_layers_if_it_has_the_forward(coach, method, severity):
    def own(self, *args):
        return getattr(coach.Backbone, method)(self, *args)

    subclass = type("Mine", (coach.Backbone,), {method: own, "__module__": __name__})
    assert unused_in(subclass) == {"model.pooler": severity}
