"""Fit with two losses: gradlab check --attribute SCRIPT."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
x, y = torch.randn(256, 4), torch.randn(256, 1) + 2

for _ in range(8):
    output = model(x)
    fit = (output - y).square().mean()
    robust = (output - y).abs().mean()
    optimizer.zero_grad()
    (fit + robust).backward()
    optimizer.step()
