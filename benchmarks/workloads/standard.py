"""Well-known models that train on one fixed batch, so that only the step itself is timed."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from gradlab._cases.networks import Net
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from workloads.base import Workload, training, workload


class Problem(NamedTuple):
    """A model, its batch, and the loss of its output."""

    model: nn.Module
    batch: Tensor
    loss: Callable[[Tensor], Tensor]


def with_adam(model: nn.Module, batch: Tensor, loss: Callable[[Tensor], Tensor]) -> Workload:
    """The learning rate is so low that the batch is never learned by heart."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    return training(model, lambda: loss(model(batch)), optimizer)


def classification(model: nn.Module, batch: Tensor) -> Problem:
    labels = torch.randint(10, (len(batch),))
    return Problem(model, batch, lambda logits: cross_entropy(logits, labels))


def cnn_problem() -> Problem:
    return classification(Net(), torch.randn(32, 1, 28, 28))


def transformer_problem() -> Problem:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False), torch.randn(8, 64, 256)
    return Problem(model, x, lambda output: (output - x).square().mean())


@workload
def cnn() -> Workload:
    """The CNN of the cases, at batch 32."""
    return with_adam(*cnn_problem())


@workload
def transformer() -> Workload:
    """Six encoder layers of width 256, on 8 sequences of 64."""
    return with_adam(*transformer_problem())


@workload
def mlp() -> Workload:
    """32-64-64-10, at batch 32."""
    layers = nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    return with_adam(*classification(nn.Sequential(*layers), torch.randn(32, 32)))


@workload
def distilgpt2() -> Workload:
    """The stock architecture with random weights, on 2 sequences of 128."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
    tokens = torch.randint(model.config.vocab_size, (2, 128))
    targets = tokens.roll(-1, 1).flatten()
    return with_adam(model, tokens, lambda out: cross_entropy(out.logits.flatten(0, 1), targets))


@workload
def bf16_embedding() -> Workload:
    """One bf16 gradient of 200 MB."""
    table = nn.Embedding(100_000, 1024, dtype=torch.bfloat16)
    rows, optimizer = torch.randint(100_000, (64,)), torch.optim.SGD(table.parameters(), 1e-2)
    return training(table, lambda: table(rows).float().square().mean(), optimizer)
