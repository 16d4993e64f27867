"""A parameter of an optimizer that takes no part in any loss."""

import pytest
import torch
import torch.nn.functional as F
from harness import (
    assert_clean,
    assert_found,
    batches,
    broken,
    healthy,
    mlp,
    noted,
    observe,
    sgd,
    update,
    without_note,
)
from torch import nn

from gradlab._diagnosis.diagnose import diagnose

RULE = "no-gradient"


@broken(RULE)
def test_auxiliary_loss_left_out_of_the_total():
    trunk, head = mlp(4, 3), nn.Linear(3, 1)
    auxiliary = nn.Linear(3, 4)  # blame
    optimizer = sgd(trunk, head, auxiliary)
    for x, y in batches():
        features = trunk(x)
        losses = {"main": F.mse_loss(head(features), y)}
        losses["aux"] = F.mse_loss(auxiliary(features), x)  # blame
        update(optimizer, losses["main"])  # blame


@broken(RULE)
def test_one_block_called_twice():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(4, 4)
            self.second = nn.Linear(4, 4)  # blame

        def forward(self, x):
            return self.first(self.first(x).tanh())  # blame

    model = Net()
    optimizer = sgd(model)
    for x, y in batches(outputs=4):
        update(optimizer, F.mse_loss(model(x), y))


@broken(RULE)
def test_learned_temperature_is_never_used():
    model = mlp()
    temperature = nn.Parameter(torch.ones(1))  # blame
    optimizer = torch.optim.Adam([*model.parameters(), temperature])  # blame
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x) / 0.7, y))  # blame


@healthy
def test_task_heads_take_turns():
    trunk, heads = mlp(4, 3), [nn.Linear(3, 1) for _ in range(3)]
    optimizer = sgd(trunk, *heads)
    for step, (x, y) in enumerate(batches(9)):
        update(optimizer, F.mse_loss(heads[step % 3](trunk(x)), y))


@healthy
def test_frozen_layer_inside_the_optimizer():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@healthy
def test_adversary_joins_after_a_warm_up():
    model, adversary = mlp(), nn.Linear(1, 4)
    optimizer = sgd(model, adversary)
    for step, (x, y) in enumerate(batches()):
        output = model(x)
        loss = F.mse_loss(output, y)
        if step >= 5:
            loss = loss + F.mse_loss(adversary(output), x)
        update(optimizer, loss)


@broken("no-gradient")
def test_backward_is_never_called():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        F.mse_loss(model(x), y)
        optimizer.step()  # blame


def attached(critic, real, fake):
    return critic(fake).mean() - critic(real).mean()


def detached(critic, real, fake):
    return attached(critic, real, fake.detach())


def penalized(critic, real, fake):
    (slope,) = torch.autograd.grad(critic(real.requires_grad_()).sum(), real, create_graph=True)
    return detached(critic, real, fake) + slope.square().mean()


def gan(critic_loss, thaws, steps=8):
    generator, critic = mlp(4, 4), mlp()
    generator_optimizer, critic_optimizer = sgd(generator, lr=1e-3), sgd(critic, lr=1e-3)
    for step, (real, noise) in enumerate(batches(steps, outputs=4)):
        if thaws(step):
            critic.requires_grad_(True)
        update(critic_optimizer, critic_loss(critic, real, generator(noise)))
        critic.requires_grad_(False)
        update(generator_optimizer, -critic(generator(noise)).mean())


@pytest.mark.parametrize("steps", [8, 200])
@pytest.mark.parametrize("critic_loss", [attached, penalized, detached])
def test_critic_is_never_unfrozen(critic_loss, steps):
    outcome = observe(lambda: gan(critic_loss, lambda step: False, steps))
    crashes = critic_loss is detached
    assert_found(outcome, "graph-cut" if crashes else RULE, crashes=crashes)
    assert "`critic` is still frozen" in outcome.faults[0].message
    assert_clean(observe(lambda: gan(critic_loss, lambda step: True, steps)))


@healthy
def test_critic_rests_for_a_while():
    gan(attached, lambda step: step > 5, steps=10)


@healthy
def test_backbone_with_its_own_optimizer_is_frozen_for_good():
    backbone, head = mlp(4, 3), nn.Linear(3, 1)
    optimizers = sgd(backbone), sgd(head)
    for step, (x, y) in enumerate(batches(10)):
        backbone.requires_grad_(step < 3)
        F.mse_loss(head(backbone(x)), y).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def train_while(learns, steps, evaluates=False, set_to_none=True):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for step, (x, y) in enumerate(batches(steps)):
        model.train(learns(step) or not evaluates)
        optimizer.zero_grad(set_to_none)
        loss = F.mse_loss(model(x), y)
        if learns(step):
            loss.backward()
        optimizer.step()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("last", [4, 200])
def test_backward_stops_being_called(last, set_to_none):
    outcome = observe(lambda: train_while(lambda step: step <= last, 3 * last, False, set_to_none))
    (note,) = diagnose(outcome.record).findings  # no warning, since the loss may have converged
    assert (note.rule, note.severity, note.label) == (RULE, "note", f"last runs in step {last}")


@healthy
def test_backward_is_skipped_now_and_again():
    train_while(lambda step: step % 10 < 4, 20)


@healthy
def test_backward_waits_for_a_buffer_to_fill():
    train_while(lambda step: step > 8, 12)


@healthy
def test_the_test_epoch_goes_through_the_training_loop():
    train_while(lambda step: step < 6, 14, evaluates=True)


@broken(RULE, says="every parameter is frozen")
def test_second_preparation_freezes_the_adapter():
    base = mlp(4, 3).requires_grad_(False)
    model = nn.Sequential(base, nn.Linear(3, 1))
    for parameter in model.parameters():
        parameter.requires_grad = False  # blame
    optimizer = torch.optim.AdamW([{"params": [p for p in model.parameters() if p.requires_grad]}])
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x.requires_grad_()), y))


@broken(RULE, says="freezes the last")
def test_frozen_after_the_optimizer_was_built():
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = sgd(model)
    model.requires_grad_(False)  # blame
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x.requires_grad_()), y))


@broken(RULE, says="freezes the last")
def test_loaded_for_inference_and_trained_for_one_step():
    model = nn.Linear(4, 1, bias=False)
    model.weight = nn.Parameter(torch.ones(1, 4), requires_grad=False)  # blame
    update(sgd(model), model(torch.randn(10, 4, requires_grad=True)).square().mean())


@broken(RULE)
def test_clipping_is_not_blamed_when_all_is_frozen():
    model = mlp()
    model.requires_grad_(False)  # blame
    optimizer = torch.optim.SGD([{"params": []}], lr=0.1)
    for x, y in batches():
        F.mse_loss(model(x.requires_grad_()), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@healthy
def test_only_a_prompt_is_trained():
    model, prompt = mlp().requires_grad_(False), torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.Adam([prompt, *model.parameters()])
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x + prompt), y))


@noted(RULE)
def test_an_encoder_is_never_thawed_for_the_term_that_aligns_it():
    encoder, head, critic = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
    main, side = sgd(encoder, head), sgd(critic)
    for x, y in batches():
        encoder.requires_grad_(False)  # blame
        critic.requires_grad_(True)
        update(side, critic(encoder(x)).square().mean())
        critic.requires_grad_(False)
        fit, align = F.mse_loss(head(encoder(x)), y), critic(encoder(x)).mean()
        update(main, fit + align)


@noted(RULE)
def test_a_stacked_penalty_on_a_frozen_backbone():
    backbone, head = mlp(4, 3), nn.Linear(3, 1)
    optimizer = sgd(backbone, head)
    backbone.requires_grad_(False)  # blame
    for x, y in batches():
        features = backbone(x)
        update(optimizer, torch.stack([features.abs().mean(), F.mse_loss(head(features), y)]).sum())


@without_note(RULE)
def test_a_teachers_entropy_completes_a_divergence():
    teacher, student = mlp(4, 3).requires_grad_(False), mlp(4, 3)
    optimizer = sgd(student)
    for x, _ in batches():
        wanted = teacher(x).softmax(1)
        entropy = -(wanted * wanted.log()).sum(1).mean()
        update(optimizer, F.cross_entropy(student(x), wanted) - entropy)


@without_note(RULE)
def test_a_penalty_on_a_backbone_that_is_thawed_after_a_warm_up():
    backbone, head = mlp(4, 3), nn.Linear(3, 1)
    optimizer = sgd(backbone, head)
    for step, (x, y) in enumerate(batches(10)):
        features = backbone.requires_grad_(step > 5)(x)
        update(optimizer, F.mse_loss(head(features), y) + features.abs().mean())


@broken(RULE, says="never backpropagated")
def test_the_layers_behind_a_dropped_term_are_one_finding_on_that_term():
    body = mlp(4, 3)
    hidden = nn.Linear(3, 3)
    head = nn.Linear(3, 1)
    optimizer = sgd(body, hidden, head)
    for x, y in batches():
        features = body(x)
        guess = head(hidden(features).tanh())
        F.mse_loss(guess, y)  # blame
        update(optimizer, features.square().mean())
