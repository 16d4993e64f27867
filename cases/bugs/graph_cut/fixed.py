"""Add a penalty that should keep the outputs small."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(16, 4), torch.randn(16, 1)

for _ in range(8):
    output = model(x)
    fit = nn.functional.mse_loss(output, y)
    penalty = output.abs().mean()
    loss = fit + 0.1 * penalty
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
