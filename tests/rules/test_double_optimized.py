"""One gradient that is applied twice."""

import pytest
import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, sgd, update
from torch import nn

RULE = "double-optimized"


@broken(RULE)
def test_tied_weight_in_two_optimizers():
    embedding, output = nn.Embedding(5, 4), nn.Linear(4, 5)
    output.weight = embedding.weight  # blame
    first = torch.optim.Adam(embedding.parameters())  # blame
    second = torch.optim.SGD(output.parameters(), lr=0.1)  # blame
    for _ in range(8):
        tokens = torch.randint(5, (10,))
        F.cross_entropy(output(embedding(tokens)), tokens.roll(1)).backward()
        for optimizer in (first, second):
            optimizer.step()  # blame
        output.zero_grad()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@broken(RULE)
def test_parameter_listed_twice():
    model = mlp()
    parameters = [*model.parameters(), *model[2].parameters()]  # blame
    optimizer = torch.optim.SGD(parameters, lr=0.05)  # blame
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE)
def test_step_left_beside_the_scalers():
    model = mlp()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    for x, y in batches():
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(x), y)).backward()
        scaler.step(optimizer)  # blame
        scaler.update()
        optimizer.step()  # blame


@broken(RULE)
def test_optimizer_stepped_in_place_of_the_scheduler():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(4):
        for x, y in batches(3):
            update(optimizer, F.mse_loss(model(x), y))
        optimizer.step()  # blame


@broken(RULE)
def test_handwritten_update_beside_the_optimizer():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()  # blame
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.05 * parameter.grad  # blame


@healthy
def test_shared_encoder_with_a_gradient_for_each_optimizer():
    encoder, decoder, head = mlp(4, 3), mlp(3, 4), nn.Linear(3, 1)
    unsupervised, supervised = sgd(encoder, decoder), sgd(encoder, head)
    for x, y in batches():
        update(unsupervised, F.mse_loss(decoder(encoder(x)), x))
        update(supervised, F.mse_loss(head(encoder(x)), y))


@healthy
def test_matrices_and_vectors_in_separate_optimizers():
    model = mlp()
    matrices = torch.optim.SGD([p for p in model.parameters() if p.ndim == 2], lr=0.1)
    vectors = torch.optim.Adam([p for p in model.parameters() if p.ndim == 1])
    for x, y in batches():
        F.mse_loss(model(x), y).backward()
        matrices.step()
        vectors.step()
        model.zero_grad()


@healthy
def test_subclass_that_calls_super_step():
    class Decaying(torch.optim.SGD):
        def step(self, closure=None):
            with torch.no_grad():
                for parameter in self.param_groups[0]["params"]:
                    parameter.mul_(0.999)
            return super().step(closure)

    model = mlp()
    optimizer = Decaying(model.parameters(), lr=0.05)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@broken("stale-gradient")
def test_a_shared_parameter_is_not_blamed_for_a_missing_zero_grad():
    trunk, first, second = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
    main, extra = sgd(trunk, first, second), sgd(trunk, second)
    for x, y in batches():
        F.mse_loss(first(trunk(x)), y).backward()  # blame
        main.step()
        first.zero_grad()
        update(extra, F.mse_loss(second(trunk(x)), y))


@broken(RULE)
def test_a_note_on_a_teacher_does_not_explain_it():
    student, teacher = mlp(), mlp().eval()
    first = torch.optim.Adam(student.parameters())
    second = torch.optim.SGD(student.parameters(), lr=0.1)  # blame
    for x, _ in batches():
        student.zero_grad()
        F.mse_loss(student(x), teacher(x)).backward()
        first.step()
        second.step()
