"""A parameter of an optimizer that takes no part in any loss."""

import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, sgd, update
from torch import nn

RULE = "no-gradient"


@broken(RULE)
def test_auxiliary_loss_left_out_of_the_total():
    trunk, head = mlp(4, 3), nn.Linear(3, 1)
    auxiliary = nn.Linear(3, 4)  # blame
    optimizer = sgd(trunk, head, auxiliary)
    for x, y in batches():
        features = trunk(x)
        losses = {"main": F.mse_loss(head(features), y)}
        losses["aux"] = F.mse_loss(auxiliary(features), x)  # blame
        update(optimizer, losses["main"])  # blame


@broken(RULE)
def test_one_block_called_twice():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(4, 4)
            self.second = nn.Linear(4, 4)  # blame

        def forward(self, x):
            return self.first(self.first(x).tanh())  # blame

    model = Net()
    optimizer = sgd(model)
    for x, y in batches(outputs=4):
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE)
def test_learned_temperature_is_never_used():
    model = mlp()
    temperature = nn.Parameter(torch.ones(1))  # blame
    optimizer = torch.optim.Adam([*model.parameters(), temperature])  # blame
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x) / 0.7, y))  # blame


@healthy
def test_task_heads_take_turns():
    trunk, heads = mlp(4, 3), [nn.Linear(3, 1) for _ in range(3)]
    optimizer = sgd(trunk, *heads)
    for step, (x, y) in enumerate(batches(9)):
        update(optimizer, F.mse_loss(heads[step % 3](trunk(x)), y))


@healthy
def test_frozen_layer_inside_the_optimizer():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@healthy
def test_adversary_joins_after_a_warm_up():
    model, adversary = mlp(), nn.Linear(1, 4)
    optimizer = sgd(model, adversary)
    for step, (x, y) in enumerate(batches()):
        output = model(x)
        loss = F.mse_loss(output, y)
        if step >= 5:
            loss = loss + F.mse_loss(adversary(output), x)
        update(optimizer, loss)


@broken("no-gradient")
def test_backward_is_never_called():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        F.mse_loss(model(x), y)
        optimizer.step()  # blame
