"""Random networks, with a place for a fault in each layer."""

import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, ROWS, CLASSES = 12, 16, 5


class Bent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, error):
        ctx.error = error
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + grad * ctx.error, None


class Layer(nn.Module):
    """`fault` is a direction, and the share that its result or its gradient is off by."""

    def __init__(self, chance, dropout):
        super().__init__()
        self.norm = chance.choice([nn.Identity, nn.LayerNorm, nn.RMSNorm])(WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH, bias=chance.random() < 0.7)
        self.act = chance.choice([nn.ReLU, nn.Tanh, nn.GELU, nn.SiLU, nn.Sigmoid])()
        self.attention = nn.MultiheadAttention(WIDTH, 2, dropout, batch_first=True)
        if chance.random() < 0.75:
            self.attention = None
        self.dropout = nn.Dropout(dropout)
        self.residual, self.gain, self.fault = chance.random() < 0.5, 1, (None, None)

    def forward(self, x):
        hidden = self.linear(self.norm(x))
        if self.fault[0] == "forward":
            hidden = torch.add(hidden, hidden * self.fault[1])
        if self.fault[0] == "backward":
            hidden = Bent.apply(hidden, self.fault[1])
        hidden = self.dropout(self.act(hidden))
        if self.attention is not None:
            hidden = hidden + self.attention(hidden, hidden, hidden)[0]
        return x + self.gain * hidden if self.residual else hidden


class Network(nn.Module):
    def __init__(self, seed, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        chance = random.Random(seed)
        self.stem = nn.Linear(4, WIDTH)
        self.layers = nn.ModuleList(Layer(chance, dropout) for _ in range(chance.randint(2, 5)))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, x, rewrite=None):
        x = self.stem(x)
        for layer in self.layers:
            if rewrite in ("checkpoint", "reentrant"):
                x = checkpoint(layer, x, use_reentrant=rewrite == "reentrant")
            else:
                x = layer(x)
        return self.head(x).mean(1)


def batch(seed):
    source = torch.Generator().manual_seed(seed)
    x = torch.randn(ROWS, 3, 4, generator=source)
    return x, torch.randint(CLASSES, (ROWS,), generator=source)
