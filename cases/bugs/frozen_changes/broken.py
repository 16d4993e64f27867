"""Train the last row of an embedding, and keep the others."""

import torch
from torch import nn

torch.manual_seed(0)
table = nn.Embedding(10, 4)
optimizer = torch.optim.AdamW(table.parameters(), weight_decay=0.01)

for tokens in torch.randint(9, (8, 3)):
    prompt = table(tokens).mean(0) + table(torch.tensor(9))
    optimizer.zero_grad()
    (prompt - 1).square().mean().backward()
    table.weight.grad[:9] = 0
    optimizer.step()
