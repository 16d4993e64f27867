"""Predict each next token."""

import torch
from torch import nn

tokens = torch.randint(50, (4, 9))
embed, head = nn.Embedding(50, 16), nn.Linear(16, 50)
layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
model = nn.ModuleList([embed, layer, head])
optimizer = torch.optim.Adam(model.parameters())
hidden = torch.ones(8, 8, dtype=torch.bool).triu(2)
logits = head(layer(embed(tokens[:, :-1]), hidden))
nn.functional.cross_entropy(logits.mT, tokens[:, 1:]).backward()
optimizer.step()
