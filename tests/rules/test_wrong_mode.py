import contextlib

import pytest
import torch
import torch.nn.functional as F
from harness import batches, broken, observe, sgd, update, without_note
from torch import nn

import gradlab

RULE = "wrong-mode"


def net(layer=nn.Dropout):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), layer(), nn.Linear(6, 1))


def fit(model, optimizer, steps=4):
    for x, y in batches(steps):
        update(optimizer, F.mse_loss(model(x), y))


@torch.no_grad()
def validate(model):
    return sum(F.mse_loss(model(x), y) for x, y in batches(2))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@broken(RULE, says="first in step 100")
def test_first_validation_comes_late():
    model = net(lambda: nn.BatchNorm1d(6))
    optimizer = sgd(model)
    for steps in (100, 20):
        fit(model, optimizer, steps)
        model.eval()  # blame
        validate(model)


@broken(RULE)
def test_validation_with_a_graph_in_the_middle_of_each_epoch():
    model = net()
    optimizer = sgd(model)
    for _ in range(2):
        model.train()
        for step, (x, y) in enumerate(batches(6)):
            update(optimizer, F.mse_loss(model(x), y))
            if step == 2:
                model.eval()  # blame
                model(x).mean().item()


@broken(RULE)
def test_switched_by_train_false():
    model = net()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(40)):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()  # blame
        optimizer.step()
        if step == 30:
            validate(model.train(False))


@broken(RULE, says="after 30 steps")
def test_functional_dropout_in_a_late_evaluation():
    model = net(lambda: Apply(lambda h: F.dropout(h, 0.2)))  # blame
    fit(model, sgd(model), 30)
    validate(model.eval())


@broken(RULE)
def test_dropout_layer_made_in_forward():
    model = net(lambda: Apply(lambda h: nn.Dropout(0.2)(h)))  # blame
    fit(model, sgd(model))
    validate(model.eval())


@broken(RULE, says="evaluated in train mode")
def test_eval_is_never_called():
    model = net()
    optimizer = sgd(model)
    for _ in range(2):
        fit(model, optimizer, 25)
        with torch.inference_mode():
            output = model(torch.randn(10, 4))  # blame
            ((output > 0).long() == torch.ones(10, 1).long()).sum()


@without_note(RULE)
def test_monte_carlo_dropout():
    for layer in (nn.Dropout, lambda: Apply(lambda h: F.dropout(h, training=True))):
        model, x = net(layer), torch.randn(10, 4)
        fit(model, sgd(model), 15)
        model.eval()[2].train(layer is nn.Dropout)
        with torch.no_grad():
            F.mse_loss(torch.stack([model(x) for _ in range(3)]).mean(0), x[:, :1])


@without_note(RULE)
def test_eval_mode_for_the_last_epoch_on_purpose():
    model = net(lambda: nn.BatchNorm1d(6))
    optimizer = sgd(model)
    for epoch in range(3):
        model.train()
        if epoch == 2:
            model.eval()
        fit(model, optimizer)
        validate(model.eval())


@without_note(RULE)
def test_attack_in_eval_mode_and_targets_without_grad():
    model = net()
    optimizer = sgd(model)
    for x, y in batches():
        model.eval()
        F.mse_loss(model(x.requires_grad_()), y).backward()
        model.train()
        with torch.no_grad():
            guess = model(x)
        update(optimizer, F.mse_loss(model(x.detach() + 0.1 * x.grad.sign()), (y + guess) / 2))


def test_a_glance_changes_no_result_and_traces_no_step():
    def run(watch):
        torch.manual_seed(0)
        model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), net())
        optimizer, x, outputs = sgd(model), torch.randn(2, 3, 4), []
        with watch as trace:
            for step in range(30):
                update(optimizer, model.train()(x).square().mean())
                if step == 24:
                    with torch.no_grad():
                        outputs.append(model.eval()(x))
        return trace, torch.cat([*outputs, model(x)])

    trace, watched = run(gradlab.watch())
    assert torch.equal(watched, run(contextlib.nullcontext())[1])
    assert trace._record.observations.evaluations and not trace.findings()
    assert not any(getattr(e, "roots", ()) for e in trace._record.events if e.step > 22)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_block_without_grad_can_still_be_scripted():
    def double(x: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            return 2 * x

    outcome = observe(lambda: torch.jit.script(double)(torch.ones(1, requires_grad=True)))
    assert outcome.result == 2 and not outcome.result.requires_grad


@without_note(RULE)
def test_shape_check_in_train_mode_before_a_validation():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))
    with torch.no_grad():
        assert model(x).shape == y.shape
        F.mse_loss(model.eval()(x), y)


@without_note(RULE)
def test_monte_carlo_dropout_over_many_batches():
    layer = nn.Linear(4, 4)
    layer.forward = lambda x: F.dropout(F.linear(x, layer.weight, layer.bias), training=True)
    optimizer = sgd(layer)
    for x, _ in batches():
        update(optimizer, layer(x).square().mean())
    layer.eval()
    for x in 3 * [*torch.randn(20, 2, 4)]:
        with torch.no_grad():
            layer(x)
