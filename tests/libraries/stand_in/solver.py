"""A stand-in for libraries that build every loss themselves, through helpers."""

import torch
from torch import nn


def mean(tensor):
    return torch.mean(tensor)


def squared(error):
    return mean(error.square())


def residuals(net, points, edges):
    found = [squared(net(points) - 2)]
    for edge in edges:
        found.append(squared(net(edge)))
    return found


def solve(net, points, edges):
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for _ in range(3):
        total = torch.sum(stacked(net, points, edges))
        optimizer.zero_grad()
        total.backward()
        optimizer.step()


def stacked(net, points, edges):
    losses = torch.stack(residuals(net, points, edges))
    losses *= torch.tensor([1.0, 2.0, 3.0])
    return losses


def goal(old, x):
    with torch.no_grad():  # goal
        return old(x) + 1


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def improve(critic, optimizer, x, target):
    critic_loss = (critic(x) - target).square().mean()
    descend(optimizer, critic_loss)


def fit(first, second, old, optimizers):
    for _ in range(3):
        x = torch.randn(8, 4)
        target = goal(old, x)
        improve(first, optimizers[0], x, target)  # first
        improve(second, optimizers[1], x, target)  # second


class Algorithm(nn.Module):
    """A model whose own method trains it."""

    def __init__(self, first, second, old):
        super().__init__()
        self.first, self.second, self.old = first, second, old
        self._optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in (first, second)]

    def run(self):
        fit(self.first, self.second, self.old, self._optimizers)
