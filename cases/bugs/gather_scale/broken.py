"""Contrast on two ranks: gradlab check --processes 2 SCRIPT."""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for x in torch.randn(8, 6, 4):
    own, parts = model(x), [torch.empty(6, 3) for _ in range(2)]
    dist.all_gather(parts, own)
    parts[dist.get_rank()] = own
    rows = torch.cat(parts)
    loss = nn.functional.cross_entropy(rows @ rows.T, torch.arange(12))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
