"""Counts the host syncs that watching adds to a step, on the stand-in device.

The models have the layer counts of ResNet-50 and Llama-7B, and a tiny width.
"""

import contextlib
from unittest import mock

import fakegpu
import torch
import torch.nn.functional as F
from torch import nn

import gradlab
from gradlab._capture.sampling import policy

TRACED, STEADY = 1, 3  # the steps that are counted, with only the first few traced


def normed_conv(inputs, outputs, kernel, stride=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.narrow, self.mix = normed_conv(inputs, width, 1), normed_conv(width, width, 3, stride)
        self.widen = normed_conv(width, 4 * width, 1)
        changes_shape = stride > 1 or inputs != 4 * width
        self.skip = normed_conv(inputs, 4 * width, 1, stride) if changes_shape else nn.Identity()

    def forward(self, x):
        return F.relu(self.widen(self.mix(self.narrow(x).relu_()).relu_()) + self.skip(x))


def resnet50(width=12):
    layers, inputs = [normed_conv(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if stage and not block else 1))
            inputs = 4 * width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 64)
    return nn.Sequential(*layers, *head), torch.randn(4, 3, 16, 16)


class RootMeanSquare(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt())


class Decoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(RootMeanSquare(width) for _ in range(2))
        self.maps = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(7))

    def forward(self, x):
        *attention, out, gate, up, down = self.maps
        h = self.norms[0](x)
        q, k, v = (part(h).unflatten(-1, (2, -1)).transpose(1, 2) for part in attention)
        q, k = (0.8 * t + 0.6 * torch.cat([-t[..., 8:], t[..., :8]], -1) for t in (q, k))
        x = x + out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + down(F.silu(gate(h)) * up(h))


def llama7b(width=32):
    layers = [nn.Embedding(64, width), *(Decoder(width) for _ in range(32))]
    head = RootMeanSquare(width), nn.Linear(width, 64, bias=False), nn.Flatten(0, 1)
    return nn.Sequential(*layers, *head), torch.randint(64, (1, 4))


def _syncs(make, scaled, watched):
    torch.manual_seed(0)
    model, x = (part.to("fake") for part in make())
    y, counts = torch.arange(4).to("fake"), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, foreach=True)
    scaler = torch.amp.GradScaler("fake", init_scale=4.0, enabled=scaled)
    with gradlab.watch() if watched else contextlib.nullcontext() as trace:
        for _ in range(STEADY + 1 if watched else 2):
            before = fakegpu.state.syncs
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            scaler.step(optimizer)
            scaler.update()
            counts.append(fakegpu.state.syncs - before)
    return counts, trace


def added_syncs(make, scaled):
    """By depth, and the trace."""
    bare, _ = _syncs(make, scaled, watched=False)
    no_follow_ups = mock.patch.object(policy.SamplingPolicy, "follow_up")
    first = mock.patch.multiple(policy, FIRST_TRACED=TRACED + 1, FIRST_MEASURED=TRACED + 1)
    with first, no_follow_ups:
        counts, trace = _syncs(make, scaled, watched=True)
    return {"traced": counts[TRACED] - bare[-1], "steady": counts[STEADY] - bare[-1]}, trace
