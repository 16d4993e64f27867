"""The note on units that start equal and stay equal."""

import torch.nn.functional as F
from harness import batches, broken, mlp, sgd, update, without_note
from torch import nn

RULE = "symmetric-init"


@broken(RULE)
def test_constant_fill_through_apply():
    def initialize(module):
        for parameter in module.parameters(recurse=False):
            parameter.data.fill_(0.2)  # blame

    model = mlp().apply(initialize)
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE)
def test_convolution_filters_of_ones():
    model = nn.Sequential(nn.Conv1d(1, 3, 2, bias=False), nn.Tanh(), nn.Conv1d(3, 1, 3))
    nn.init.ones_(model[0].weight)  # blame
    nn.init.ones_(model[2].weight)
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x[:, None]).flatten(1), y))


@without_note(RULE)
def test_zero_classifier_after_layer_norm():
    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3))
    nn.init.zeros_(model[2].weight)
    optimizer = sgd(model)
    for x, _ in batches():
        update(optimizer, F.cross_entropy(model(x), x[:, :3].argmax(1)))
