"""Predict a price from a product and a season."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 1)

    def forward(self, product, season):
        return self.layer(torch.cat([product, season], 1))


model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
price = model(torch.randn(16, 4), torch.randn(16, 4))
nn.functional.mse_loss(price, torch.randn(16, 1)).backward()
optimizer.step()
