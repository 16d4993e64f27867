"""Train, save, and carry on from the checkpoint."""

import io

import torch
from torch import nn

x, file = torch.ones(16, 4), None
for _ in range(2):
    model = nn.Linear(4, 1)
    adam = torch.optim.Adam(model.parameters())
    if file:
        saved = torch.load(io.BytesIO(file.getvalue()))
        model.load_state_dict(saved["model"])
    for _ in range(4):
        adam.zero_grad()
        model(x).square().mean().backward()
        adam.step()
    saved = {"model": model.state_dict(), "adam": adam.state_dict()}
    torch.save(saved, file := io.BytesIO())
