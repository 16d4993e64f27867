"""Gradient that is meant for an update, and is never used."""

import pytest
import torch
import torch.nn.functional as F
from harness import (
    assert_blamed,
    assert_found,
    batches,
    broken,
    healthy,
    mlp,
    noted,
    observe,
    sgd,
    update,
)
from torch import nn

RULE = "gradient-discarded"


@broken(RULE)
def test_cleared_between_the_real_and_the_fake_loss():
    critic = mlp()
    optimizer = sgd(critic)
    for real, _ in batches():
        critic.zero_grad()
        F.softplus(-critic(real)).mean().backward()
        critic.zero_grad()  # blame
        F.softplus(critic(torch.randn(10, 4))).mean().backward()
        optimizer.step()


@broken(RULE)
def test_step_indented_out_of_the_batch_loop():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(8):
        for x, y in batches(3):
            optimizer.zero_grad()  # blame
            F.mse_loss(model(x), y).backward()
        optimizer.step()  # blame


@broken(RULE)
def test_step_comes_before_backward():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        optimizer.step()  # blame
        loss.backward()


@broken(RULE)
def test_logging_helper_clears_the_gradients():
    def gradient_norm(module):
        norm = sum(p.grad.norm().item() for p in module.parameters())
        module.zero_grad(set_to_none=False)  # blame
        return norm

    model, norms = mlp(), []
    optimizer = sgd(model)
    for x, y in batches():
        F.mse_loss(model(x), y).backward()
        norms.append(gradient_norm(model))  # blame
        optimizer.step()


@healthy
def test_critic_gradient_from_the_actor_loss_is_dropped():
    actor, critic = mlp(4, 4), mlp()
    actor_optimizer, critic_optimizer = sgd(actor), sgd(critic)
    for x, y in batches():
        update(critic_optimizer, F.mse_loss(critic(x), y))
        update(actor_optimizer, -critic(actor(x)).mean())


@healthy
def test_backward_to_score_weights_for_pruning():
    model = mlp()
    optimizer = sgd(model)
    x, y = batches(1)[0]
    F.mse_loss(model(x), y).backward()
    scores = (model[0].weight.grad * model[0].weight).detach().abs()
    model[0].weight.data *= scores > scores.median()
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@healthy
def test_accumulation_flushed_at_the_end_of_each_epoch():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(3):
        for index, (x, y) in enumerate(batches(5), 1):
            (F.mse_loss(model(x), y) / 2).backward()
            if index % 2 == 0 or index == 5:
                optimizer.step()
                optimizer.zero_grad()


@broken(RULE)
def test_a_frozen_layer_does_not_take_the_blame():
    model = mlp()
    model[2].requires_grad_(False)
    optimizer = sgd(model)
    for x, y in batches():
        F.mse_loss(model(x), y).backward()
        optimizer.zero_grad()  # blame
        optimizer.step()


@broken(RULE, says="recorded backward passes")
def test_a_long_run_says_that_it_counts_only_the_passes_that_it_kept():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(100):
        F.mse_loss(model(x), y).backward()
        optimizer.zero_grad()  # blame
        optimizer.step()


@healthy
def test_hooks_gather_the_micro_batches_and_their_sum_replaces_the_gradient():
    """As in private training. Most of the steps are steady."""
    model, gathered = nn.Linear(4, 1, bias=False), []
    model.register_full_backward_hook(lambda module, inputs, outputs: gathered.append(outputs[0]))
    optimizer, total = sgd(model), 0
    for index, (x, y) in enumerate(batches(100)):
        F.mse_loss(model(x.requires_grad_()), y).backward()
        total = total + gathered.pop().T @ x.detach()
        if index % 2:
            model.weight.grad, total = total / 2, 0
            optimizer.step()
        optimizer.zero_grad()


@broken(RULE)
def test_a_hook_does_not_excuse_a_clear_inside_the_window():
    model = nn.Linear(4, 1)
    model.register_full_backward_hook(lambda module, inputs, outputs: None)
    optimizer = sgd(model)
    for index, (x, y) in enumerate(batches(100)):
        optimizer.zero_grad()  # blame
        F.mse_loss(model(x.requires_grad_()), y).backward()
        if index % 2:
            optimizer.step()


@pytest.mark.parametrize("optimizers", [1, 2])
@pytest.mark.parametrize("steps", [8, 60])
def test_a_gradient_dropped_by_hand_holds_a_layer_still(steps, optimizers):
    def form():
        body, head = mlp(4, 3), nn.Linear(3, 1, bias=False)
        steppers = [sgd(body, head)] if optimizers == 1 else [sgd(head), sgd(body)]
        before = head.weight.detach().clone()
        for x, y in batches(steps):
            body.zero_grad()
            F.mse_loss(head(body(x)), y).backward()
            head.weight.grad = None
            for optimizer in steppers:
                optimizer.step()
        return head.weight.equal(before)

    outcome = observe(form)
    assert outcome.result and not outcome.faults, repr(outcome)
    assert "`head` does not learn" in outcome.text(RULE)


@noted(RULE)
def test_so_does_the_layers_own_zero_grad():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        model[2].zero_grad()  # blame
        optimizer.step()


@broken(RULE)
def test_all_gradients_dropped_by_hand_before_the_step():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        F.mse_loss(model(x), y).backward()
        for weight in model.parameters():
            weight.grad = None  # blame
        optimizer.step()


@broken(RULE)
def test_gradients_dropped_by_hand_between_two_optimizers():
    model = mlp()
    first, second = sgd(model[0]), sgd(model[2])
    for x, y in batches():
        F.mse_loss(model(x), y).backward()
        first.step()
        for weight in model.parameters():
            weight.grad = None  # blame
        second.step()


@broken(RULE)
def test_one_of_two_optimizers_clears_too_late():
    model = mlp()
    first, second = sgd(model[0]), sgd(model[2])
    for x, y in batches():
        first.zero_grad()
        F.mse_loss(model(x), y).backward()
        second.zero_grad()  # blame
        first.step()
        second.step()


@broken(RULE)
def test_a_scalar_that_still_steps_does_not_excuse_clearing_the_whole_model():
    model, weight = mlp(), nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([*model.parameters(), weight], 0.01)
    for x, y in batches():
        optimizer.zero_grad()
        (F.mse_loss(model(x), y) * weight.exp() - weight).backward()
        model.zero_grad()  # blame
        optimizer.step()


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_teacher_that_no_optimizer_holds_does_not_explain_it(mode):
    def form():
        student, teacher = mlp(), mlp().train(mode == "train")
        optimizer = sgd(student)
        for x, _ in batches():
            F.mse_loss(student(x), teacher(x)).backward()
            optimizer.zero_grad()
            optimizer.step()

    assert RULE in [finding.rule for finding in observe(form).faults]


def test_the_generators_by_product_is_not_blamed_when_the_critics_own_loss_is_lost():
    def form():
        generator, body, verdict = mlp(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        for_generator, for_critic = sgd(generator), sgd(body, verdict)
        for x, y in batches():
            update(for_generator, -verdict(body(generator(x))).mean())
            for_critic.zero_grad()
            verdict(body(x)).square().mean().backward()
            for_critic.zero_grad()  # blame
            F.mse_loss(body(x)[:, :1], y).backward()
            for_critic.step()

    outcome = observe(form)
    assert_found(outcome, RULE)
    assert_blamed(outcome, RULE, form)
