import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from harness import batches, broken, healthy, mlp, noted, observe, sgd, without_note

RULE = "accumulation-scale"

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


@broken(RULE)
def test_helper_and_loop_both_divide():
    def loss_of(x, y):
        return F.mse_loss(model(x), y) / count  # blame

    model, count = mlp(), 3
    optimizer = sgd(model)
    for index, (x, y) in enumerate(batches(12), 1):
        (loss_of(x, y) * (1 / count)).backward()  # blame
        if index % count == 0:
            optimizer.step()
            optimizer.zero_grad()


@broken(RULE)
def test_accelerator_divides_without_accumulate():
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=4), mlp()
    model, optimizer = accelerator.prepare(model, sgd(model))
    for x, y in batches():
        accelerator.backward(F.mse_loss(model(x), y))  # blame
        optimizer.step()
        optimizer.zero_grad()


@healthy
def test_summed_losses_are_already_a_total():
    model = mlp()
    optimizer = sgd(model, lr=0.001)
    for index, (x, y) in enumerate(batches(12), 1):
        F.mse_loss(model(x), y, reduction="sum").backward()
        if index % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()


@healthy
def test_gradients_divided_before_the_step():
    model = mlp()
    optimizer = sgd(model)
    for index, (x, y) in enumerate(batches(12), 1):
        F.mse_loss(model(x), y).backward()
        if index % 3 == 0:
            for parameter in model.parameters():
                parameter.grad /= 3
            optimizer.step()
            optimizer.zero_grad()


@healthy
def test_mean_of_two_terms_in_a_window_of_two():
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), mlp()
    model, optimizer = accelerator.prepare(model, sgd(model))
    for x, y in batches():
        with accelerator.accumulate(model):
            accelerator.backward((F.mse_loss(model(x), y) + F.l1_loss(model(x), y)) / 2)
            optimizer.step()
            optimizer.zero_grad()


@broken(RULE)
def test_optimizer_left_out_of_prepare():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = accelerator.prepare(mlp())
    optimizer = sgd(model)
    for x, y in batches():
        with accelerator.accumulate(model):
            accelerator.backward(F.mse_loss(model(x), y))
            optimizer.step()  # blame
            optimizer.zero_grad()


def train_on_padded_windows(loss_of, rows=2):
    model = mlp(4, 3)
    optimizer = sgd(model)
    for _ in range(3):
        for length in (8, 2, 2):
            labels = torch.randint(3, (rows, 8)).masked_fill(torch.arange(8) >= length, -100)
            loss_of(model(torch.randn(rows, 8, 4)).transpose(1, 2), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


@noted(RULE)
def test_mean_of_unequal_means():
    train_on_padded_windows(lambda logits, labels: F.cross_entropy(logits, labels) / 3)  # blame


@noted(RULE)
def test_mean_of_unequal_means_by_hand():
    def loss_of(logits, labels):
        losses = F.cross_entropy(logits, labels, reduction="none")
        return losses.sum() / (labels >= 0).sum() / 3  # blame

    train_on_padded_windows(loss_of)


@without_note(RULE)
def test_means_weighted_by_their_tokens():
    train_on_padded_windows(lambda h, labels: F.cross_entropy(h, labels) * (labels >= 0).sum() / 24)


@without_note(RULE)
def test_one_sequence_in_each_micro_batch():
    train_on_padded_windows(lambda logits, labels: F.cross_entropy(logits, labels) / 3, rows=1)


def test_undivided_unequal_means_keep_their_released_warning():
    outcome = observe(lambda: train_on_padded_windows(F.cross_entropy))
    assert [(f.rule, f.severity) for f in outcome.findings] == [(RULE, "warning")]
