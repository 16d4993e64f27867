"""A stand-in for a library of thin wrappers and ready-made models. It holds no loop."""

import torch
from torch import nn


class Booster:
    def __init__(self, optimizer):
        self._inner = optimizer

    def backward(self, loss):
        _run([loss / 2])

    def clip(self, parameters):
        nn.utils.clip_grad_norm_(parameters, 10.0)

    def step(self, closure=None):
        self._inner.step(closure)

    def zero_grad(self):
        self._inner.zero_grad()


def _run(losses):
    torch.autograd.backward(losses)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def encode(self, x):
        return self.body(x)

    def forward(self, x):
        fit = self.head(self.encode(x)).square().mean()
        size = self.encode(x).square().mean()
        return fit + 0.1 * size


class Shell(nn.Module):
    def __init__(self, model):
        super().__init__()
        self._wrapped = model

    def forward(self, x):
        return self._wrapped(x)
