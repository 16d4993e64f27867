"""Gradient that arrives, but is always zero."""

import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, sgd, update
from torch import nn

RULE = "zero-gradient"


@broken(RULE)
def test_binary_weights_without_straight_through():
    layer, head = nn.Linear(4, 3), nn.Linear(3, 1)
    optimizer = sgd(layer, head)
    for x, y in batches():
        binary = layer.weight.sign()  # blame
        update(optimizer, F.mse_loss(head(F.linear(x, binary, layer.bias)), y))


@broken(RULE)
def test_log_variance_starts_outside_its_clamp():
    model = mlp()
    log_variance = nn.Parameter(torch.tensor(-8.0))  # blame
    optimizer = torch.optim.Adam([*model.parameters(), log_variance])
    for x, y in batches():
        bounded = log_variance.clamp(-2, 2)  # blame
        update(optimizer, F.mse_loss(model(x), y) / bounded.exp() + bounded)


@broken(RULE)
def test_every_relu_is_dead():
    hidden, head = nn.Linear(4, 6), nn.Linear(6, 1)
    nn.init.constant_(hidden.bias, -50)  # blame
    optimizer = sgd(hidden, head)
    for x, y in batches():
        features = F.relu(hidden(x))  # blame
        update(optimizer, F.mse_loss(head(features), y))


@broken(RULE)
def test_mask_that_is_always_empty():
    model, auxiliary = mlp(), mlp()
    optimizer = sgd(model, auxiliary)
    for x, y in batches():
        extra = ((y > 99) * (auxiliary(x) - y).square()).mean()  # blame
        update(optimizer, F.mse_loss(model(x), y) + extra)


@broken(RULE)
def test_cross_entropy_over_one_class():
    model = mlp(4, 1)  # blame
    optimizer = sgd(model)
    for x, y in batches():
        loss = F.cross_entropy(model(x), (y > 0).float())  # blame
        update(optimizer, loss)


@healthy
def test_straight_through_rounding():
    encoder, head = mlp(4, 3), nn.Linear(3, 1)
    optimizer = sgd(encoder, head)
    for x, y in batches():
        code = 4 * encoder(x)
        update(optimizer, F.mse_loss(head(code + (code.round() - code).detach()), y))


@healthy
def test_gate_that_starts_at_zero():
    branch, gate = mlp(4, 4), nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.Adam([gate, *branch.parameters()])
    for x, y in batches(outputs=4):
        update(optimizer, F.mse_loss(x + gate * branch(x), y))


@healthy
def test_hinge_loss_that_becomes_satisfied():
    model = nn.Linear(4, 1)
    optimizer = sgd(model, lr=1.0)
    x = torch.randn(10, 4)
    y = x[:, :1].sign()
    for _ in range(12):
        update(optimizer, F.relu(1 - y * model(x + 3 * y)).mean())


@healthy
def test_bias_before_batch_norm():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 1))
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@broken("zero-gradient")
def test_output_relu_dies_after_a_huge_step():
    model = nn.Linear(4, 1)
    nn.init.constant_(model.bias, 5.0)
    optimizer = sgd(model, lr=50.0)
    for x, y in batches(30):
        update(optimizer, F.mse_loss(model(0.01 * x).relu(), y.abs()))  # blame
