import tempfile
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, update
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

RULE = "resume-state-lost"


def parts():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return model, optimizer, CosineAnnealingLR(optimizer, 20)


def train(model, optimizer, scheduler=None):
    for x, y in batches(4):
        update(optimizer, F.mse_loss(model(x), y))
        if scheduler:
            scheduler.step()


def checkpoint():
    trained = parts()
    train(*trained)
    with tempfile.TemporaryDirectory() as folder:
        torch.save([part.state_dict() for part in trained], Path(folder, "run.pt"))
        return torch.load(Path(folder, "run.pt"))


@broken(RULE)
def test_momentum_left_in_the_checkpoint():
    weights, _, schedule = checkpoint()
    model, optimizer, scheduler = parts()
    model.load_state_dict(weights)  # blame
    scheduler.load_state_dict(schedule)
    train(model, optimizer, scheduler)


@broken(RULE)
def test_scheduler_built_after_loading():
    weights, state, _ = checkpoint()
    model, optimizer, _ = parts()
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)  # blame
    train(model, optimizer, CosineAnnealingLR(optimizer, 20))  # blame


@broken(RULE)
def test_safetensors_beside_an_optimizer_file():
    weights, state, _ = checkpoint()
    model, optimizer, _ = parts()
    with tempfile.TemporaryDirectory() as folder:
        safetensors.torch.save_file(weights, Path(folder, "model.safetensors"))
        torch.save(state, Path(folder, "optimizer.pt"))
        restored = safetensors.torch.load_file(Path(folder, "model.safetensors"))
    model.load_state_dict(restored)  # blame
    train(model, optimizer)


@healthy
def test_everything_restored():
    fresh = parts()
    for part, state in zip(fresh, checkpoint(), strict=True):
        part.load_state_dict(state)
    train(*fresh)


@healthy
def test_fine_tuning_with_a_new_head():
    model = mlp()
    model.load_state_dict(checkpoint()[0])
    model[2] = nn.Linear(6, 1)
    train(model, torch.optim.Adam(model.parameters()))


@broken(RULE)
def test_optimizer_rebuilt_after_its_state_was_loaded():
    weights, state, _ = checkpoint()
    model, optimizer, _ = parts()
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)  # blame
    train(model, optimizer)


@healthy
def test_a_new_phase_after_a_full_resume():
    fresh = parts()
    for part, state in zip(fresh, checkpoint(), strict=True):
        part.load_state_dict(state)
    train(*fresh)
    train(fresh[0], torch.optim.SGD(fresh[0].parameters(), lr=0.01, momentum=0.9))


@healthy
def test_another_algorithm_takes_over_from_a_full_resume():
    fresh = parts()
    for part, state in zip(fresh, checkpoint(), strict=True):
        part.load_state_dict(state)
    train(fresh[0], torch.optim.Adam(fresh[0].parameters()))
