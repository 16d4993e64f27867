"""Train two layers, one after the other."""

import torch
from torch import nn

torch.manual_seed(0)
hidden, head = nn.Linear(4, 4), nn.Linear(4, 1)
model = nn.ModuleList([hidden, head])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(16, 4), torch.randn(16, 1)

for _ in range(8):
    loss = nn.functional.mse_loss(head(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
