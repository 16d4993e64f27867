"""Classify texts of different lengths by their first token."""

import torch
from torch import nn

padded = torch.arange(8) >= torch.tensor([[8], [5], [3], [6]])
tokens = torch.randint(1, 50, (4, 8)).masked_fill(padded, 0)
labels = torch.tensor([0, 1, 1, 0])
embed, head = nn.Embedding(50, 16), nn.Linear(16, 2)
first = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
second = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
model = nn.ModuleList([embed, first, second, head])
optimizer = torch.optim.Adam(model.parameters())
x = first(embed(tokens), src_key_padding_mask=padded)
x = second(x, src_key_padding_mask=padded)
nn.functional.cross_entropy(head(x[:, 0]), labels).backward()
optimizer.step()
