"""The first operation that made a NaN or Inf which reached a gradient."""

import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, sgd, update
from torch import nn

RULE = "non-finite"


@broken(RULE)
def test_entropy_of_a_masked_distribution():
    model = mlp(4, 3)
    optimizer = sgd(model)
    for x, _ in batches():
        probs = model(x).softmax(1) * torch.tensor([1.0, 1.0, 0.0])
        log_probs = probs.log()  # blame
        update(optimizer, (probs * log_probs).sum(1).mean())


@broken(RULE)
def test_mean_over_an_empty_mask_at_a_later_step():
    model = mlp()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches()):
        mask = torch.full((10, 1), float(step != 5))
        errors = (model(x) - y).square() * mask
        loss = errors.sum() / mask.sum()  # blame
        update(optimizer, loss)


@broken(RULE)
def test_acos_of_one_in_the_backward_pass():
    model = mlp(4, 3)
    optimizer = sgd(model)
    for x, _ in batches():
        output = model(x)
        cosine = output / output.abs().max()
        angle = torch.acos(cosine)  # blame
        update(optimizer, angle.mean())


@broken(RULE)
def test_handwritten_softmax_overflows():
    def softmax(logits):
        weights = logits.exp()  # blame
        return weights / weights.sum(1, keepdim=True)

    model = mlp(4, 3)
    optimizer = sgd(model)
    for x, y in batches(outputs=3):
        update(optimizer, F.mse_loss(softmax(model(x) / 1e-3), y))


@broken(RULE)
def test_attention_row_is_fully_masked():
    model = mlp(4, 3)
    optimizer = sgd(model)
    padding = torch.zeros(10, 3, dtype=torch.bool)
    padding[0] = True
    for x, y in batches(outputs=3):
        scores = model(x) + torch.zeros(10, 3).masked_fill(padding, -torch.inf)  # blame
        attention = scores.softmax(1)  # blame
        update(optimizer, F.mse_loss(attention, y))


@healthy
def test_missing_targets_selected_away():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        y[::3] = torch.nan
        known = ~y.isnan()
        update(optimizer, F.mse_loss(model(x)[known], y[known]))


@healthy
def test_nan_in_a_metric_only():
    model, log = mlp(), []
    optimizer = sgd(model)
    for x, y in batches():
        output = model(x)
        log.append(output[y > 100].mean().item())
        update(optimizer, F.mse_loss(output, y))


@healthy
def test_scaler_skips_its_overflows():
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for x, y in batches(12):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@broken("non-finite")
def test_adam_on_float16_weights():
    model = nn.Linear(4, 1).half()
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in batches():
        x[:, 0] = 0  # a gradient of zero, over an epsilon that float16 rounds to zero
        optimizer.zero_grad()
        F.mse_loss(model(x.half()), y.half()).backward()
        optimizer.step()  # blame


@broken(RULE)
def test_a_call_over_lists_keeps_each_nan_with_its_own_origin():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        unused = torch.tensor(-1.0).log()
        weight = torch.tensor(-1.0).sqrt()  # blame
        _, weight = torch._foreach_mul([unused, weight], 2.0)
        update(optimizer, weight * F.mse_loss(model(x), y))
