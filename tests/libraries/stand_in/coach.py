"""A stand-in for a library that holds the training loop, in three common shapes."""

from dataclasses import dataclass

import torch
from booster import Booster
from torch import nn


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic, self.target = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)


class Agent:
    """One function runs the forward and the backward passes."""

    def __init__(self, broken=False):
        self.policy, self.broken = Policy(), broken
        self.actor, self.critic, self.target = self.policy.children()
        self.actor_optimizer = torch.optim.SGD(self.actor.parameters(), 0.01)
        self.critic_optimizer = torch.optim.SGD(self.critic.parameters(), 0.01)

    def learn(self, steps):
        for step in torch.arange(steps):
            self._update(torch.randn(8, 4), Booster(self.critic_optimizer), step)

    def _update(self, states, booster, step):  # `step` is one number, but no loss
        with torch.no_grad():  # target
            wanted = self.target(states)
        critic_loss = (self.critic(states) - wanted).square().mean()
        booster.zero_grad()  # zero_grad
        booster.backward(critic_loss)  # backward
        booster.clip(self.critic.parameters())  # clip
        booster.step()  # step

        actions = self.actor(states)
        if self.broken:
            actions = actions.detach()  # fault
        actor_loss = -self.critic(actions).mean()
        self.actor_optimizer.zero_grad()
        actor_loss.backward()
        self.actor_optimizer.step()


class Runner:
    """One helper runs the forward pass, and another the backward pass."""

    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), 0.01)

    def run(self, steps):
        for _ in range(steps):
            self._optimize(self._loss(torch.randn(8, 4)))  # optimize

    def _loss(self, x):
        loss = self.model(x)
        return loss

    def _optimize(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


@dataclass
class _Result:
    raw: torch.Tensor

    def __post_init__(self):
        self.scaled = self.raw / 1


class Fitter:
    """It calls the user's `training_step`, and keeps the model out of sight."""

    def fit(self, module, steps):
        self._state = _State(module)
        for _ in range(steps):
            self._step(module, self._state._optimizers[0])

    def _step(self, module, optimizer):
        result = _Result(self._call(module))
        optimizer.zero_grad()
        Booster(optimizer).backward(result.scaled)
        optimizer.step()

    def _call(self, module):
        output = module.training_step(torch.randn(8, 4))
        return output


class Accumulator:
    """It leaves the division among the micro-batches to the user's `compute_loss`."""

    def train(self, model, steps):
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(steps):
            for x in torch.randn(4, 8, 4):
                micro_loss = self.compute_loss(model, x)
                micro_loss.backward()
            optimizer.step()
            optimizer.zero_grad()


class _State:
    def __init__(self, module):
        self._module = module
        self._optimizers = [torch.optim.SGD(module.parameters(), 0.01)]


class Backbone(nn.Module):
    """A stock model, with an output that few need."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.pooler = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x, depth=2):
        for layer in self.layers[:depth]:
            x = layer(x)
        return x, self.pooler(x)
