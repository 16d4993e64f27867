"""Learn which of four inputs is the largest."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 4)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for x in torch.randn(50, 32, 4):
    loss = nn.functional.cross_entropy(model(x), x.argmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
