"""A second backward pass through a graph that the first one freed."""

import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, sgd, update
from torch import nn

RULE = "graph-freed"


@broken(RULE, crashes=True)
def test_backward_for_each_loss_in_a_dict():
    trunk, heads = mlp(4, 3), nn.ModuleDict({"age": nn.Linear(3, 1), "size": nn.Linear(3, 1)})
    optimizer = sgd(trunk, heads)
    for x, y in batches():
        features = trunk(x)
        losses = {name: F.mse_loss(head(features), y) for name, head in heads.items()}
        optimizer.zero_grad()
        for loss in losses.values():
            loss.backward()  # blame
        optimizer.step()


@broken(RULE, crashes=True)
def test_positive_scale_computed_once():
    model, log_scale = mlp(), nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.Adam([*model.parameters(), log_scale])
    scale = log_scale.exp()  # blame
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x) * scale, y))


@broken(RULE, crashes=True)
def test_gradient_penalty_without_create_graph():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        output = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(output.sum(), x)  # blame
        update(optimizer, F.mse_loss(output, y) + slope.square().mean())


@broken(RULE, crashes=True)
def test_running_total_is_never_reset():
    model = mlp()
    optimizer = sgd(model)
    total = 0  # blame
    for x, y in batches():
        total = total + F.mse_loss(model(x), y)  # blame
        optimizer.zero_grad()
        total.backward()  # blame
        optimizer.step()


@broken(RULE, crashes=True)
def test_style_target_keeps_its_graph():
    extractor = mlp(4, 3)
    image = torch.randn(10, 4, requires_grad=True)
    optimizer = torch.optim.Adam([image], lr=0.1)
    target = extractor(torch.randn(10, 4))  # blame
    for _ in range(8):
        update(optimizer, F.mse_loss(extractor(image), target))  # blame


@healthy
def test_graph_retained_until_the_last_loss():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        output = model(x)
        optimizer.zero_grad()
        F.mse_loss(output, y).backward(retain_graph=True)
        output.abs().mean().backward()
        optimizer.step()


@healthy
def test_heads_backward_into_a_detached_trunk_output():
    trunk, heads = mlp(4, 3), [nn.Linear(3, 1), nn.Linear(3, 1)]
    optimizer = sgd(trunk, *heads)
    for x, y in batches():
        optimizer.zero_grad()
        features = trunk(x)
        boundary = features.detach().requires_grad_()
        for head in heads:
            F.mse_loss(head(boundary), y).backward()
        features.backward(boundary.grad)
        optimizer.step()


@healthy
def test_view_of_a_parameter_made_once():
    weight = torch.randn(1, 4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.05)
    transposed = weight.t()
    for x, y in batches():
        update(optimizer, F.mse_loss(x @ transposed, y))
