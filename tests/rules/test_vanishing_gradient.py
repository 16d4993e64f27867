"""The note on gradients that fade on their way to the first layers."""

import pytest
import torch
import torch.nn.functional as F
from harness import batches, broken, mlp, observe, sgd, update, without_note
from torch import nn

RULE = "vanishing-gradient"


@broken(RULE)
def test_stack_of_sigmoids():
    layers = [nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()) for _ in range(12)]  # blame
    model = nn.Sequential(*layers)
    optimizer = sgd(model)
    for x, y in batches(outputs=4):
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE)
def test_small_handwritten_weights():
    weights = [(0.02 * torch.randn(4, 4)).requires_grad_() for _ in range(8)]  # blame
    biases = [torch.randn(4, requires_grad=True) for _ in weights]
    optimizer = torch.optim.SGD(weights + biases, lr=0.01)
    for x, y in batches(outputs=4):
        for weight, bias in zip(weights, biases, strict=True):
            x = torch.tanh(x @ weight + bias)
        update(optimizer, F.mse_loss(x, y))


@without_note(RULE)
def test_deep_residual_stack():
    blocks = nn.ModuleList(mlp(4, 4) for _ in range(12))
    optimizer = sgd(blocks, lr=0.01)
    for x, y in batches(outputs=4):
        for block in blocks:
            x = x + block(x)
        update(optimizer, F.mse_loss(x, y))


@pytest.mark.parametrize(
    ("join", "activation", "advised"),
    [
        (lambda x, branch: x + branch, nn.ReLU, set()),
        (lambda x, branch: branch.add_(x), nn.Tanh, {"saturate"}),
        (lambda x, branch: branch + 1, nn.ReLU, {"residual", "normalization"}),
        (lambda x, branch: F.layer_norm(branch + torch.randn(4), (4,)), nn.ReLU, {"residual"}),
    ],
)
def test_advice_is_only_for_what_the_graph_lacks(join, activation, advised):
    def train():
        stem, head = nn.Linear(4, 4), nn.Linear(4, 1)
        block = nn.Sequential(nn.Linear(4, 4), activation(), nn.Linear(4, 4))
        optimizer = sgd(stem, block, head)
        for x, y in batches(3):
            hidden = stem(x)
            update(optimizer, F.mse_loss(head(join(hidden, 1e-7 * block(hidden))), y))

    text = observe(train).text(RULE)
    assert "near zero" in text
    assert {word for word in ("residual", "normalization", "saturate") if word in text} == advised
