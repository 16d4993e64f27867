"""Validate after each epoch."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

model.train()
for _ in range(3):
    for x in torch.randn(4, 16, 4):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x[:, :1]).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        x = torch.randn(16, 4)
        error = nn.functional.mse_loss(model(x), x[:, :1])
