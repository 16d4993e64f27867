"""Add up four micro-batches for each step."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
x, y = torch.randn(16, 4), torch.randn(16, 1)

for _ in range(8):
    optimizer.zero_grad()
    for xs, ys in zip(x.chunk(4), y.chunk(4), strict=True):
        loss = nn.functional.mse_loss(model(xs), ys)
        loss.backward()
    optimizer.step()
