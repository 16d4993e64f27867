"""A step is an iteration, however its optimizers come into being."""

import pytest
import torch
from torch import nn

from gradlab._api.watching import watching
from gradlab._capture.state.steps import StepLimitReached


def one_for_each_parameter(updates):
    model, optimizers = nn.Sequential(*[nn.Linear(2, 2) for _ in range(4)]), {}
    while True:
        model(torch.randn(3, 2)).square().mean().backward()
        for param in model.parameters():
            if param not in optimizers:
                optimizers[param] = torch.optim.Adam([param])
                optimizers[param].register_step_post_hook(lambda *_: updates.append(1 / 8))
            optimizers[param].step()
        model.zero_grad()


def built_anew_each_time(updates):
    model = nn.Linear(2, 2)
    while True:
        model(torch.randn(3, 2)).square().mean().backward()
        for param in model.parameters():
            optimizer = torch.optim.SGD([param], lr=0.1)
            optimizer.register_step_post_hook(lambda *_: updates.append(1 / 2))
            optimizer.step()
        model.zero_grad()


def two_losses(updates):
    critic, actor, optimizers = nn.Linear(2, 1), nn.Linear(2, 1), {}

    def update(model):
        if model not in optimizers:
            optimizers[model] = torch.optim.SGD(model.parameters(), lr=0.1)
            optimizers[model].register_step_post_hook(lambda *_: updates.append(1 / 2))
        optimizers[model].step()
        model.zero_grad()

    while True:
        critic(torch.randn(3, 2)).square().mean().backward()
        update(critic)
        actor(torch.randn(3, 2)).square().mean().backward()
        update(actor)


def a_part_that_joins_late(updates):
    weights = [nn.Parameter(torch.ones(())) for _ in range(2)]
    optimizers = [torch.optim.SGD([weight], lr=0.1) for weight in weights]
    for step in range(99):
        count = 1 if step < 2 else 2
        sum(weights[:count]).square().backward()
        for optimizer in optimizers[:count]:
            with optimizer.register_step_post_hook(lambda *_, n=count: updates.append(1 / n)):
                optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(("limit", "resumable"), [(1, False), (3, False), (3, True), (25, False)])
@pytest.mark.parametrize(
    "loop", [one_for_each_parameter, built_anew_each_time, two_losses, a_part_that_joins_late]
)
def test_it_stops_after_whole_iterations(loop, limit, resumable):
    updates = []  # each as its share of an iteration
    with pytest.raises(StepLimitReached), watching(step_limit=limit, resumable=resumable) as trace:
        loop(updates)
    assert trace.steps == limit
    assert sum(updates) == limit
    assert [str(f) for f in trace.findings() if f.severity != "note"] == []
