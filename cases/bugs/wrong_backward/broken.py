"""Reverse a gradient."""

import torch


class Reverse(torch.nn.Module):
    def forward(self, x):
        return x.view_as(x)

    def backward(self, grad):
        return -grad


model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
Reverse()(model(torch.ones(4))).sum().backward()
optimizer.step()
