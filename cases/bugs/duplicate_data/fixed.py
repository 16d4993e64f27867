"""Train on two ranks: gradlab check --processes 2 SCRIPT."""

import torch
from torch import nn
from torch.utils import data

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
points = torch.randn(128, 4)
sampler = data.DistributedSampler(points)

for x in data.DataLoader(points, 8, sampler=sampler):
    loss = nn.functional.mse_loss(model(x), x[:, :1])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
