"""A tensor saved for the backward pass is overwritten before it is used."""

import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, sgd, update
from torch import nn

RULE = "inplace-modified"


@broken(RULE, crashes=True)
def test_softmax_masked_afterwards():
    model = mlp(4, 3)
    optimizer = sgd(model)
    for x, y in batches(outputs=3):
        attention = model(x).softmax(dim=1)
        attention[:, 0] = 0  # blame
        update(optimizer, F.mse_loss(attention, y))


@broken(RULE, crashes=True)
def test_embedding_normalized_in_a_helper():
    def normalize(vectors):
        vectors /= vectors.norm(dim=1, keepdim=True)  # blame
        return vectors

    model = mlp(4, 3)
    optimizer = sgd(model)
    for x, y in batches(outputs=3):
        update(optimizer, -(normalize(model(x)) * y).mean())


@broken(RULE, crashes=True)
def test_weights_clamped_between_forward_and_backward():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        loss = F.mse_loss(model(x), y)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.clamp_(-0.3, 0.3)  # blame
        update(optimizer, loss)


@broken(RULE, crashes=True)
def test_several_steps_on_one_retained_graph():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        loss = F.mse_loss(model(x), y)  # blame
        for _ in range(2):
            optimizer.zero_grad()
            loss.backward(retain_graph=True)
            optimizer.step()  # blame


@broken(RULE, crashes=True)
def test_inplace_activation_after_tanh():
    activation = nn.ReLU(inplace=True)  # blame
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), activation, nn.Linear(6, 1))
    optimizer = sgd(model)
    for x, y in batches():
        output = model(x)  # blame
        update(optimizer, F.mse_loss(output, y))


@healthy
def test_inplace_relu_after_linear():
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True), nn.Linear(6, 1))
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@healthy
def test_outputs_written_into_a_buffer():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(outputs=3):
        outputs = torch.zeros(10, 3)
        for t in range(3):
            outputs[:, t] = model(x + t).squeeze(1)
        update(optimizer, F.mse_loss(outputs, y))


@healthy
def test_weights_projected_after_the_step():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))
        with torch.no_grad():
            model[0].weight.clamp_(-0.3, 0.3)
