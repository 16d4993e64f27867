"""Learn which of two arms pays, with a critic as the baseline."""

import torch
from torch import nn

torch.manual_seed(0)
actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
params = [*actor.parameters(), *critic.parameters()]
optimizer = torch.optim.SGD(params, lr=0.1)

for state in torch.randn(8, 16, 4):
    policy = torch.distributions.Categorical(logits=actor(state))
    action = policy.sample()
    advantage = action.float() - critic(state).squeeze(1)
    gain = policy.log_prob(action) * advantage.detach()
    loss = advantage.square().mean() - gain.mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
