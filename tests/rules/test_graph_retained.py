"""Graphs that pile up across steps."""

import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, sgd, update

RULE = "graph-retained"


@broken(RULE)
def test_meter_fed_with_tensors():
    class Meter:
        total = 0

        def add(self, value):
            self.total = self.total + value  # blame

    model, meter = mlp(), Meter()
    optimizer = sgd(model)
    for x, y in batches(12):
        loss = F.mse_loss(model(x), y)
        update(optimizer, loss)
        meter.add(loss)  # blame


@broken(RULE)
def test_dict_of_histories():
    model, history = mlp(), {"loss": []}
    optimizer = sgd(model)
    for x, y in batches(12):
        loss = F.mse_loss(model(x), y)  # blame
        update(optimizer, loss)
        history["loss"].append(loss)  # blame


@broken(RULE)
def test_validation_outputs_kept_with_their_graphs():
    model, predictions = mlp(), []
    optimizer = sgd(model)
    for x, y in batches(12):
        update(optimizer, F.mse_loss(model(x), y))
        predictions.append(model(torch.randn(10, 4)))  # blame


@broken(RULE)
def test_forward_hook_collects_activations():
    def remember(module, inputs, output):
        activations.append(output)  # blame

    model, activations = mlp(), []
    model[1].register_forward_hook(remember)  # blame
    optimizer = sgd(model)
    for x, y in batches(12):
        loss = F.mse_loss(model(x), y)  # blame
        update(optimizer, loss)


@healthy
def test_detached_history():
    model, history = mlp(), []
    optimizer = sgd(model)
    for x, y in batches(12):
        loss = F.mse_loss(model(x), y)
        update(optimizer, loss)
        history.append(loss.detach())


@healthy
def test_only_the_best_and_the_latest_loss_are_kept():
    model, kept = mlp(), {"best": torch.inf}
    optimizer = sgd(model)
    for x, y in batches(12):
        kept["latest"] = loss = F.mse_loss(model(x), y)
        update(optimizer, loss)
        kept["best"] = min(kept["best"], loss)


@healthy
def test_losses_of_an_episode_kept_until_its_update():
    model, pending = mlp(), []
    optimizer = sgd(model)
    for x, y in batches(48):
        pending.append(F.mse_loss(model(x), y))
        if len(pending) == 6:
            update(optimizer, torch.stack(pending).mean())
            pending.clear()
