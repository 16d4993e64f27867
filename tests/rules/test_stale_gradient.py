"""A step that uses gradient left by an earlier step or by another loss."""

import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from harness import assert_clean, assert_found, batches, broken, healthy, mlp, observe, sgd, update
from torch import nn

RULE = "stale-gradient"


@broken(RULE)
def test_zero_grad_once_for_each_epoch():
    model = mlp()
    optimizer = sgd(model)
    for _ in range(2):
        optimizer.zero_grad()  # blame
        for x, y in batches(4):
            F.mse_loss(model(x), y).backward()  # blame
            optimizer.step()  # blame


@broken(RULE)
def test_only_one_of_two_modules_is_cleared():
    encoder, head = mlp(4, 3), nn.Linear(3, 1)
    optimizer = sgd(encoder, head)
    for x, y in batches():
        encoder.zero_grad()  # blame
        F.mse_loss(head(encoder(x)), y).backward()  # blame
        optimizer.step()  # blame


@broken(RULE)
def test_actor_loss_leaks_into_the_critic():
    actor, critic = mlp(4, 2), mlp(6, 1)
    actor_optimizer, critic_optimizer = sgd(actor), sgd(critic)
    for state, reward in batches():
        value = critic(torch.cat([state, torch.randn(10, 2)], 1))
        F.mse_loss(value, reward).backward()  # blame
        critic_optimizer.step()  # blame
        critic_optimizer.zero_grad()  # blame
        actor_loss = -critic(torch.cat([state, actor(state)], 1)).mean()
        actor_loss.backward()  # blame
        actor_optimizer.step()
        actor_optimizer.zero_grad()


@broken(RULE)
def test_closure_without_zero_grad():
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=2)
    x, y = batches(1)[0]

    def closure():
        loss = F.mse_loss(model(x), y)
        loss.backward()  # blame
        return loss

    for _ in range(8):
        optimizer.step(closure)  # blame


@broken(RULE)
def test_handwritten_update_never_clears():
    weight = torch.randn(4, 1, requires_grad=True)
    for x, y in batches():
        F.mse_loss(x @ weight, y).backward()  # blame
        with torch.no_grad():
            weight -= 0.01 * weight.grad  # blame


@healthy
def test_cleared_by_assigning_none():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        for parameter in model.parameters():
            parameter.grad = None
        F.mse_loss(model(x), y).backward()
        optimizer.step()


@healthy
def test_gradients_overwritten_from_autograd_grad():
    model = mlp()
    optimizer, parameters = sgd(model), list(model.parameters())
    for x, y in batches():
        grads = torch.autograd.grad(F.mse_loss(model(x), y), parameters)
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        optimizer.step()


@healthy
def test_one_backward_for_each_task_then_one_step():
    trunk, heads = mlp(4, 3), [nn.Linear(3, 1), nn.Linear(3, 1)]
    optimizers = [sgd(module) for module in (trunk, *heads)]
    for x, y in batches():
        for head in heads:
            F.mse_loss(head(trunk(x)), y).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def validate(model, optimizer):
    for x, y in batches(2):
        F.mse_loss(model(x), y).backward()


def validate_with_saliency(model, optimizer):
    model.eval()
    for x, _ in batches(2):
        model(x.requires_grad_()).sum().backward()


def validate_and_clear(model, optimizer):
    validate(model, optimizer)
    optimizer.zero_grad()


def epochs(after_each, steps=4, after_the_last=True):
    model = mlp()
    optimizer = sgd(model)
    for epoch in range(3):
        model.train()
        for x, y in batches(steps):
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        if epoch < 2 or after_the_last:
            after_each(model, optimizer)


@pytest.mark.parametrize(
    ("validation", "steps"), [(validate, 4), (validate, 100), (validate_with_saliency, 4)]
)
def test_validation_leaks_into_the_next_step(validation, steps):
    outcome = observe(lambda: epochs(validation, steps))
    assert_found(outcome, RULE)
    assert outcome.record.sites[outcome.faults[0].site].function == validation.__name__
    assert outcome.faults[0].step == steps


def test_extra_batches_that_always_get_a_step_are_a_note():
    outcome = observe(lambda: epochs(validate, after_the_last=False))
    assert_clean(outcome)
    assert outcome.notes == [RULE]


@healthy
def test_validation_clears_what_it_computed():
    epochs(validate_and_clear)


@healthy
def test_penalty_once_an_epoch():
    epochs(lambda model, _: model[0].weight.square().sum().backward())


@healthy
def test_micro_batches_on_two_lines_with_a_remainder():
    model = mlp()
    optimizer = sgd(model)
    for index, (x, y) in enumerate(batches(11), 1):
        loss = F.mse_loss(model(x), y) / 3
        if index % 3:
            loss.backward()
            continue
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@broken(RULE, says="backward(inputs=")
def test_delayed_policy_loss_reaches_an_ensemble_before_its_steps():
    policy, critics = mlp(4, 2), [mlp(2, 1) for _ in range(3)]
    policy_optimizer, optimizers = sgd(policy), [sgd(critic) for critic in critics]
    for step, (x, y) in enumerate(batches(10), 1):
        sum(F.mse_loss(critic(x[:, :2]), y) for critic in critics).backward()
        if step % 5 == 0:
            values = torch.cat([critic(policy(x)) for critic in critics], 1)
            (-values.mean()).backward()  # blame
        for optimizer in [*optimizers, *[policy_optimizer] * (step % 5 == 0)]:
            optimizer.step()
            optimizer.zero_grad()


def step_all(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


@broken(RULE, says="also reaches `critic`")
def test_both_losses_of_a_gan_before_either_step():
    generator, critic = mlp(4, 4), mlp()
    optimizers = sgd(generator), sgd(critic)
    for real, _ in batches():
        fake = generator(torch.randn(10, 4))
        (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
        F.softplus(-critic(fake)).mean().backward()  # blame
        step_all(*optimizers)


@broken(RULE)
def test_actor_loss_first_through_the_lesser_of_two_critics():
    actor, first, second = mlp(4, 4), mlp(), mlp()
    optimizers = sgd(first, second), sgd(actor)
    for x, y in batches():
        action = actor(x)
        (
            action.square().mean() - torch.min(first(action), second(action)).mean()
        ).backward()  # blame
        (F.mse_loss(first(x), y) + F.mse_loss(second(x), y)).backward()
        step_all(*optimizers)


@healthy
def test_head_fits_its_target_with_and_without_an_adapter():
    adapter, head = mlp(4, 4), mlp()
    optimizers = sgd(head), sgd(adapter)
    for x, y in batches():
        F.mse_loss(head(x), y).backward()
        F.mse_loss(head(adapter(x)), y).backward()
        step_all(*optimizers)


@healthy
def test_policy_loss_is_kept_to_the_policy():
    policy, critic = mlp(4, 4), mlp()
    optimizers = sgd(critic), sgd(policy)
    for x, y in batches():
        F.mse_loss(critic(x), y).backward()
        (-critic(policy(x)).mean()).backward(inputs=[*policy.parameters()])
        step_all(*optimizers)


@healthy
def test_one_loss_serves_both_sides_through_a_reversal():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: -grad)

    encoder, critic = mlp(4, 4), mlp()
    optimizers = sgd(critic), sgd(encoder)
    for x, _ in batches():
        F.softplus(-critic(encoder(x).detach())).mean().backward()
        F.softplus(critic(Reverse.apply(encoder(x + 1)))).mean().backward()
        step_all(*optimizers)


@pytest.mark.parametrize("steps", [10, 300])  # the longer run is thinned
@pytest.mark.parametrize("epoch", [5, None])
def test_the_count_of_steps_implies_no_clearing_that_did_not_happen(steps, epoch):
    def form():
        model = nn.Linear(4, 1)
        optimizer = sgd(model, lr=1e-6)
        optimizer.zero_grad()
        for step, (x, y) in enumerate(batches(steps)):
            if epoch and step % epoch == 0:
                optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()

    said = observe(form).text(RULE)
    if epoch is None:
        assert f"was never cleared between the run's {steps} steps" in said
    elif steps == 10:
        assert "was not cleared in 8 of 10 steps" in said
    else:
        least = re.search(r"was not cleared in at least (\d+) steps, first in step 1\n", said)
        assert 20 <= int(least[1]) <= 240


@broken("stale-gradient", says="`runner.optimizers[1].zero_grad()`")
def test_the_help_names_no_optimizer_through_a_loop_variable():
    models = [nn.Linear(4, 1), nn.Linear(4, 1)]
    runner = SimpleNamespace(optimizers=[sgd(model) for model in models])
    for schedule in [torch.optim.lr_scheduler.StepLR(one, 5) for one in runner.optimizers]:
        assert schedule.last_epoch == 0
    for x, y in batches():
        for index in range(2):
            runner.optimizers[0].zero_grad()
            (models[index](x) - y).square().mean().backward()  # blame
            runner.optimizers[index].step()


@pytest.mark.parametrize("together", [False, True])
def test_a_zero_grad_is_marked_only_if_it_serves_no_step(together):
    def form():
        first, second = nn.Linear(4, 1), nn.Linear(4, 1)
        one, other = sgd(first), sgd(second)
        for x, _ in batches():
            if not together:
                update(one, first(x).mean())
            one.zero_grad()
            (second(x) + (first(x) if together else 0)).mean().backward()
            other.step()
            if together:
                one.step()

    outcome = observe(form)
    (finding,) = outcome.faults
    labels = [place.label for place in finding.related]
    assert labels == ["clears only `first`"] * (not together) + ["applies old and new together"]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_critic_that_takes_both_losses_is_found_or_else_not_checked(compiled):
    def form():
        generator, critic = mlp(4, 4), mlp()
        optimizers = sgd(critic), sgd(generator)
        score = torch.compile(critic, backend="aot_eager") if compiled else critic
        for real, _ in batches():
            for optimizer in optimizers:
                optimizer.zero_grad()
            fake = generator(torch.randn(10, 4))
            (F.softplus(-score(real)) + F.softplus(score(fake.detach()))).mean().backward()
            F.softplus(-score(fake)).mean().backward()
            for optimizer in optimizers:
                optimizer.step()

    outcome = observe(form)
    if compiled:
        assert RULE not in outcome.checked
    else:
        assert [finding.rule for finding in outcome.faults] == [RULE]


@broken(RULE, says="not cleared in 25 of 25 steps")
def test_a_sharpness_aware_step_keeps_its_first_gradient():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(25):
        F.mse_loss(model(x), y).backward()
        with torch.no_grad():
            shifts = {p: 0.05 * p.grad for p in model.parameters()}
            for p, shift in shifts.items():
                p.add_(shift)
        F.mse_loss(model(x), y).backward()  # blame
        for p, shift in shifts.items():
            p.data.sub_(shift)
        optimizer.step()
        optimizer.zero_grad()


@healthy
def test_an_adversarial_pass_adds_to_the_clean_one():
    model = mlp()
    optimizer, first = sgd(model), model[0].weight
    for x, y in batches():
        F.mse_loss(model(x), y).backward()
        kept = first.data.clone()
        first.data.add_(first.grad / first.grad.norm())
        F.mse_loss(model(x), y).backward()
        first.data = kept
        optimizer.step()
        optimizer.zero_grad()
