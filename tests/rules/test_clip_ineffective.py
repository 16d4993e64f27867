"""Clipping that is misplaced, or that sees no parameters."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, sgd, update
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

RULE = "clip-ineffective"


@broken(RULE)
def test_value_clipping_after_the_step():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))
        clip_grad_value_(model.parameters(), 0.01)  # blame


@pytest.mark.filterwarnings("ignore:`parameters` is an empty generator")
@broken(RULE)
def test_generator_stored_on_a_trainer():
    class Trainer:
        def __init__(self, model):
            self.model, self.optimizer = model, sgd(model)
            self.parameters = model.parameters()  # blame

        def step(self, x, y):
            self.optimizer.zero_grad()
            F.mse_loss(self.model(x), y).backward()
            clip_grad_norm_(self.parameters, 0.1)  # blame
            self.optimizer.step()

    trainer = Trainer(mlp())
    for x, y in batches():
        trainer.step(x, y)


@broken(RULE)
def test_target_network_clipped_instead():
    online = mlp()
    target = copy.deepcopy(online).requires_grad_(False)
    optimizer = sgd(online)
    for x, y in batches():
        optimizer.zero_grad()
        F.mse_loss(online(x), y + 0.9 * target(x)).backward()
        clip_grad_norm_(target.parameters(), 0.1)  # blame
        optimizer.step()


@healthy
def test_limit_that_is_never_reached():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        clip_grad_norm_(model.parameters(), 1e6)
        optimizer.step()


@healthy
def test_infinite_limit_to_log_the_norm_after_the_step():
    model, norms = mlp(), []
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))
        norms.append(clip_grad_norm_(model.parameters(), torch.inf))


@healthy
def test_unscaled_then_clipped_layer_by_layer():
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(x), y)).backward()
        scaler.unscale_(optimizer)
        for layer in (model[0], model[2]):
            clip_grad_norm_(layer.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
