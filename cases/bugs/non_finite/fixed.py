"""Take the root of an error that is zero inside a margin."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(16, 4), torch.randn(16, 1)

for _ in range(8):
    error = model(x) - y
    outside = error.abs() > 0.5
    loss = torch.sqrt(error**2 * outside + 1e-8).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
