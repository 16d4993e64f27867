"""Send a gradient back through twelve layers."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential()
for _ in range(12):
    model.extend([nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh()])
model.append(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = torch.randn(16, 4), torch.randn(16, 1)

for _ in range(8):
    loss = nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
