import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, sgd
from torch.nn.utils import clip_grad_norm_

RULE = "scaler-misuse"


@broken(RULE)
def test_scaled_gradients_clipped():
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(x), y)).backward()
        clip_grad_norm_(model.parameters(), 1.0)  # blame
        scaler.step(optimizer)
        scaler.update()


@broken(RULE)
def test_second_loss_is_not_scaled():
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(x), y)).backward()
        model(x).abs().mean().backward()  # blame
        scaler.step(optimizer)
        scaler.update()


@broken(RULE)
def test_fused_optimizer_steps_directly():
    model = mlp()
    optimizer, scaler = (
        torch.optim.Adam(model.parameters(), fused=True),
        torch.amp.GradScaler("cpu"),
    )
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(x), y)).backward()
        optimizer.step()  # blame


@broken("non-finite")
def test_a_scaler_skips_every_step_of_a_nan_loss():
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    for x, _ in batches():
        optimizer.zero_grad()
        scaler.scale((model(x) - 9).sqrt().mean()).backward()  # blame
        scaler.step(optimizer)
        scaler.update()


@healthy
def test_accumulation_with_a_fused_optimizer():
    model = mlp()
    optimizer, scaler = (
        torch.optim.Adam(model.parameters(), fused=True),
        torch.amp.GradScaler("cpu"),
    )
    for index, (x, y) in enumerate(batches(16)):
        (scaler.scale(F.mse_loss(model(x), y)) / 2).backward()
        if index % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)


@healthy
def test_disabled_scaler():
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", enabled=False)
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(x), y)).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
