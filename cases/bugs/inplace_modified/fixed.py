"""Scale a sigmoid, whose backward pass needs its own output."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(16, 4), torch.randn(16, 1)

for _ in range(8):
    rating = torch.sigmoid(model(x))
    rating = rating * 5
    loss = nn.functional.mse_loss(rating, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
