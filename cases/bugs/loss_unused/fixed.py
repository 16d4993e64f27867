"""Fit a function, and keep its slope small."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for x in torch.randn(8, 16, 4):
    y = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    penalty = slope.square().mean()
    loss = (y - 1).square().mean() + penalty
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
