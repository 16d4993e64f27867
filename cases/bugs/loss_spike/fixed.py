"""Fit readings, of which a missing one is stored as -9999."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
inputs = torch.randn(320, 4)
readings = inputs.sum(1, keepdim=True)
readings[251] = -9999
known = readings[:, 0] != -9999
inputs, readings = inputs[known], readings[known]

for x, y in DataLoader(TensorDataset(inputs, readings), batch_size=8):
    loss = nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
