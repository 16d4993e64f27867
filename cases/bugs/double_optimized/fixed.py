"""Give the head a learning rate of its own."""

import torch
from torch import nn

torch.manual_seed(0)
encoder, head = nn.Linear(4, 8), nn.Linear(8, 1)
model = nn.Sequential(encoder, nn.Tanh(), head)
slow = torch.optim.SGD(encoder.parameters(), lr=0.01)
fast = torch.optim.SGD(head.parameters(), lr=0.1)
x, y = torch.randn(16, 4), torch.randn(16, 1)

for _ in range(8):
    loss = nn.functional.mse_loss(model(x), y)
    model.zero_grad()
    loss.backward()
    slow.step()
    fast.step()
