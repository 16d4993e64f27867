"""The note on gradients that grow out of hand."""

import torch
import torch.nn.functional as F
from harness import batches, broken, mlp, sgd, update, without_note
from torch import nn

RULE = "exploding-gradient"


@broken(RULE)
def test_unscaled_features_diverge():
    model = nn.Linear(4, 1)
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        F.mse_loss(model(15 * x), y).backward()  # blame
        optimizer.step()


@broken(RULE)
def test_recurrence_with_large_weights():
    cell = nn.Linear(4, 4, bias=False)
    nn.init.orthogonal_(cell.weight, gain=2)
    optimizer = torch.optim.Adam(cell.parameters())
    for state, y in batches(outputs=4):
        for _ in range(20):
            state = cell(state)
        optimizer.zero_grad()
        F.mse_loss(state, y).backward()  # blame
        optimizer.step()


@without_note(RULE)
def test_large_but_steady_summed_loss():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), 50 * y, reduction="sum"))
