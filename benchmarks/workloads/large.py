"""ResNet-50 and GPT-2 for an accelerator, in plain torch so that they need no further package."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from workloads.base import Workload, training, workload


def normed_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    """A residual block that works at `width` channels, and gives four times as many."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow = normed_conv(inputs, width, 1)
        self.mix = normed_conv(width, width, 3, stride)
        self.widen = normed_conv(width, 4 * width, 1)
        changes_shape = stride > 1 or inputs != 4 * width
        self.skip = normed_conv(inputs, 4 * width, 1, stride) if changes_shape else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.widen(self.mix(self.narrow(x).relu_()).relu_()) + self.skip(x)).relu_()


@workload
def resnet50(batch: int = 32, side: int = 224, width: int = 64, blocks: int = 6) -> Workload:
    """With SGD and momentum. `blocks` is the most that a stage may have."""
    layers = [normed_conv(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for stage, count in enumerate((3, 4, 6, 3)):
        for block in range(min(count, blocks)):
            stride = 2 if stage > 0 and block == 0 else 1
            layers.append(Bottleneck(channels, width * 2**stage, stride))
            channels = 4 * width * 2**stage
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    images, labels = torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    optimizer = torch.optim.SGD(model.parameters(), 1e-5, momentum=0.9)
    return training(model, lambda: cross_entropy(model(images), labels), optimizer)


class Block(nn.Module):
    """Causal attention and an MLP, each after a layer norm."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), widen, nn.GELU("tanh"), narrow)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(x).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT2(nn.Module):
    """Its output layer shares the token embedding's weight."""

    def __init__(self, width: int, layers: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1024, width))
        self.blocks = nn.Sequential(*(Block(width, heads=12) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = nn.functional.embedding(tokens, self.tokens) + self.positions[: tokens.shape[1]]
        return nn.functional.linear(self.norm(self.blocks(x)), self.tokens)


@workload
def gpt2(
    batch: int = 4, length: int = 256, width: int = 768, layers: int = 12, vocabulary: int = 50257
) -> Workload:
    """With AdamW and clipping."""
    model, tokens = GPT2(width, layers, vocabulary), torch.randint(vocabulary, (batch, length + 1))
    inputs, targets = tokens[:, :-1], tokens[:, 1:].flatten()

    def loss() -> Tensor:
        return cross_entropy(model(inputs).flatten(0, 1), targets)

    return training(model, loss, torch.optim.AdamW(model.parameters(), 1e-6), clip=True)
