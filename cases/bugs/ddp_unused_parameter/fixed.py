"""Train on two ranks: gradlab check --processes 2 SCRIPT."""

import torch
from torch import nn

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
net = nn.Linear(4, 1)
net.spare = nn.Linear(4, 1).requires_grad_(False)
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(16, 4), torch.randn(16, 1)

for _ in range(8):
    loss = nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
