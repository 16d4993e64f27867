"""Random networks, equivalent ways to write their step, and faults to plant in one layer."""

import random

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

WIDTH, ROWS, CLASSES = 12, 16, 5
REWRITES = ("accumulation", "checkpoint", "reentrant", "shuffled", "two losses", "autocast")


class Bent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factors):
        ctx.factors = factors
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factors, None


class Layer(nn.Module):
    """`fault` is a direction, and the factors that its result or its gradient is off by."""

    def __init__(self, chance):
        super().__init__()
        self.norm = chance.choice([nn.Identity, nn.LayerNorm, nn.RMSNorm])(WIDTH)
        self.linear = nn.Linear(WIDTH, WIDTH, bias=chance.random() < 0.7)
        self.act = chance.choice([nn.ReLU, nn.Tanh, nn.GELU, nn.SiLU, nn.Sigmoid])()
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        if chance.random() < 0.75:
            self.attention = None
        self.residual, self.fault = chance.random() < 0.5, (None, None)

    def forward(self, x):
        hidden = self.linear(self.norm(x))
        if self.fault[0] == "forward":
            hidden = hidden * self.fault[1]
        if self.fault[0] == "backward":
            hidden = Bent.apply(hidden, self.fault[1])
        hidden = self.act(hidden)
        if self.attention is not None:
            hidden = hidden + self.attention(hidden, hidden, hidden)[0]
        return x + hidden if self.residual else hidden


class Network(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        chance = random.Random(seed)
        self.stem = nn.Linear(4, WIDTH)
        self.layers = nn.ModuleList(Layer(chance) for _ in range(chance.randint(2, 5)))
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


def step(model, x, y, rewrite=None):
    if rewrite == "shuffled":
        x, y = x.roll(5, 0), y.roll(5)
    sizes = [3, 5, 8] if rewrite == "accumulation" else [ROWS]
    for inputs, labels in zip(x.split(sizes), y.split(sizes), strict=True):
        with torch.autocast("cpu", torch.bfloat16, enabled=rewrite == "autocast"):
            logits = model(inputs, rewrite)
        loss = cross_entropy(logits.float(), labels, reduction="sum") / ROWS
        if rewrite == "two losses":
            (0.3 * loss).backward(retain_graph=True)
            loss = 0.7 * loss
        loss.backward()


def faulty_step(model, x, y, layer, fault, rewrite=None):
    layer.fault = fault
    try:
        step(model, x, y, rewrite)
    finally:
        layer.fault = None, None
