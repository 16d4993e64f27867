"""Classify 8 sequences of 5 steps."""

import torch
from torch import nn

x, y = torch.randn(8, 5, 3), torch.randint(2, (8,))
lstm = nn.LSTM(3, 16)
head = nn.Linear(16, 2)
optimizer = torch.optim.Adam([*lstm.parameters(), *head.parameters()])
states, _ = lstm(x)
nn.functional.cross_entropy(head(states[:, -1]), y).backward()
optimizer.step()
