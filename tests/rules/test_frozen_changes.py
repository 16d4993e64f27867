import torch
import torch.nn.functional as F
from harness import batches, broken, mlp, noted, observe, sgd, update, without_note
from torch import nn

RULE = "frozen-changes"
MASK = torch.tensor([0.0, 0.0, 1.0, 1.0])


@broken(RULE, says="weight decay of 0.01")
def test_mask_in_a_hook():
    model = mlp()
    model[0].weight.register_hook(lambda grad: grad * MASK)
    optimizer = torch.optim.AdamW(model.parameters())  # blame
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE, says="optimizer's state")
def test_momentum_carries_on_after_a_late_mask():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step, (x, y) in enumerate(batches(115)):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        if step >= 100:
            model[0].weight.grad.mul_(MASK)
        optimizer.step()  # blame


@noted(RULE)
def test_train_reaches_the_frozen_teacher_in_a_later_epoch():
    teacher = nn.Sequential(nn.BatchNorm1d(4), mlp()).requires_grad_(False).eval()
    both = nn.ModuleList([teacher, student := mlp()])
    optimizer = sgd(student)
    for steps in (30, 8):
        for x, _ in batches(steps):
            update(optimizer, F.mse_loss(student(x), teacher(x)))  # blame
        both.train()


def train_masked(mask_of, after_step=lambda weight, start: None):
    model = mlp()
    weight, start = model[0].weight, model[0].weight.detach().clone()
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in batches():
        optimizer.zero_grad()
        F.mse_loss(model(x * torch.tensor([1, 1, 1, 0])), y).backward()
        weight.grad.mul_(mask_of(weight))
        optimizer.step()
        with torch.no_grad():
            after_step(weight, start)


@without_note(RULE)
def test_weights_are_put_back():
    train_masked(lambda weight: MASK, lambda weight, start: weight[:, :2].copy_(start[:, :2]))


@without_note(RULE)
def test_random_masks():
    train_masked(lambda weight: torch.rand_like(weight) > 0.5)


@without_note(RULE)
def test_scaled_gradient_with_zeros_of_its_own():
    train_masked(lambda weight: 0.5)


def test_a_released_finding_keeps_its_name():
    outcome = observe(lambda: train_masked(lambda weight: 0.0))
    assert [finding.rule for finding in outcome.findings] == ["gradient-discarded"]


@without_note(RULE)
def test_gradients_that_cancel_under_a_logging_hook():
    model, norms = mlp(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for weight in model.parameters():
        weight.register_hook(lambda grad: norms.append(grad.norm()))
    for x, _ in batches():
        update(optimizer, -F.logsigmoid(model(x[:5]) - model(x[5:])).mean())
