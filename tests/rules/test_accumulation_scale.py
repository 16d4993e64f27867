import pytest
import torch.nn.functional as F
from accelerate import Accelerator
from harness import batches, broken, healthy, mlp, sgd

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


@broken("accumulation-scale")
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


@broken("accumulation-scale")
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


@broken("accumulation-scale")
def test_optimizer_left_out_of_prepare():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = accelerator.prepare(mlp())
    optimizer = sgd(model)
    for x, y in batches():
        with accelerator.accumulate(model):
            accelerator.backward(F.mse_loss(model(x), y))
            optimizer.step()  # blame
            optimizer.zero_grad()
