"""A term that cannot train some parameters, while the rest of the same loss does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from harness import (
    batches,
    broken,
    mlp,
    noted,
    observe,
    sgd,
    update,
    without_note,
)
from torch import nn
from torch.distributions import Bernoulli, Beta, Categorical, Normal, kl_divergence

RULE = "graph-cut"
quiet = without_note(RULE)


def gaussian(outputs):
    centre, log_spread = outputs.chunk(2, dim=1)
    return Normal(centre, log_spread.exp())


def prior_term(posterior):
    return kl_divergence(posterior, Normal(0.0, 1.0)).mean()


def actor_and_critic(policy_loss, frozen=False):
    policy, critic = mlp(4, 2), mlp(5, 1)
    policy_opt, critic_opt = sgd(policy), sgd(critic)
    for x, y in batches():
        critic.requires_grad_(True)
        update(critic_opt, F.mse_loss(critic(torch.cat([x, y], 1)), y.tanh()))
        critic.requires_grad_(not frozen)
        worth = lambda action, x=x: critic(torch.cat([x, action], 1))  # noqa: E731
        update(policy_opt, policy_loss(gaussian(policy(x)), worth))


@broken(RULE)
def test_soft_actor_critic_draws_with_sample():
    def loss(choice, worth):
        action = choice.sample()  # blame
        return (0.2 * choice.log_prob(action) - worth(action)).mean()

    actor_and_critic(loss)


@broken(RULE)
def test_sample_through_a_frozen_critic():
    def loss(choice, worth):
        action = choice.sample()  # blame
        return 0.2 * choice.log_prob(action).mean() - worth(action.tanh()).mean()

    actor_and_critic(loss, frozen=True)


@broken(RULE)
def test_action_detached_before_the_critic():
    def loss(choice, worth):
        action = choice.rsample().detach()  # blame
        return (0.2 * choice.log_prob(action) - worth(action)).mean()

    actor_and_critic(loss)


@quiet
def test_score_function_weighted_by_the_critic():
    def loss(choice, worth):
        action = choice.sample()
        return -(choice.log_prob(action) * worth(action)).mean()

    actor_and_critic(loss)


@quiet
def test_score_function_beside_the_value_that_is_reported():
    def loss(choice, worth):
        action = choice.sample()
        value = worth(action)
        return -(choice.log_prob(action) * value.detach() + value).mean()

    actor_and_critic(loss)


@broken(RULE)
def test_adversarial_term_detached_beside_a_reconstruction():
    generator, critic = mlp(4, 4), mlp()
    g_opt, d_opt = sgd(generator), sgd(critic)
    for x, _ in batches():
        fake = generator(x)
        update(d_opt, F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(x)).mean())
        fooled = F.softplus(-critic(fake.detach())).mean()  # blame
        update(g_opt, fooled + 10 * F.l1_loss(fake, x))


@quiet
def test_one_total_for_two_optimizers_in_turn():
    generator, probe = mlp(4, 4), mlp()
    optimizers = sgd(generator), sgd(probe)
    for step, (x, y) in enumerate(batches()):
        fake = generator(x)
        loss = F.l1_loss(fake, x) + F.mse_loss(probe(fake.detach()), y)
        update(optimizers[step // 4], loss)


def autoencode(loss, width=4):
    encoder, decoder = mlp(4, width), mlp(2, 4)
    optimizer = sgd(encoder, decoder)
    for x, _ in batches():
        error = lambda code, x=x: (decoder(code) - x).square().sum(1)  # noqa: E731
        update(optimizer, loss(encoder(x), error))


@broken(RULE)
def test_vae_draws_with_sample():
    def loss(outputs, error):
        code = gaussian(outputs).sample()  # blame
        return error(code).mean() + prior_term(gaussian(outputs))

    autoencode(loss)


@broken(RULE)
def test_vae_with_a_sampled_prior_term():
    def loss(outputs, error):
        posterior = gaussian(outputs)
        code = posterior.sample()  # blame
        prior = posterior.log_prob(code) - Normal(0.0, 1.0).log_prob(code)
        return (error(code) + 0.5 * prior.sum(1)).mean()

    autoencode(loss)


@broken(RULE)
def test_beta_code_drawn_with_sample():
    def loss(outputs, error):
        posterior = Beta(*outputs.exp().chunk(2, dim=1))
        return error(posterior.sample()).mean() - posterior.entropy().mean()  # blame

    autoencode(loss)


@broken("zero-gradient")
def test_vae_draws_with_torch_normal():
    def loss(outputs, error):
        posterior = gaussian(outputs)
        code = torch.normal(posterior.loc, posterior.scale)  # blame
        return error(code).mean() + prior_term(posterior)

    autoencode(loss)


@broken("zero-gradient")
def test_noise_added_with_torch_normal():
    def loss(code, error):
        noisy = torch.normal(code, 0.1).clamp(-3, 3)  # blame
        return error(noisy).mean() + 0.01 * code.abs().mean()

    autoencode(loss, width=2)


@broken("zero-gradient")
def test_count_of_rounded_values_as_a_penalty():
    def loss(code, error):
        active = code.sigmoid().round().mean()  # blame
        return error(code).mean() + 0.1 * active

    autoencode(loss, width=2)


@without_note("zero-gradient")
def test_rounded_values_passed_straight_through():
    def loss(code, error):
        gate = code.sigmoid()
        hard = gate.round() + gate - gate.detach()
        return error(code.round() + code - code.detach()).mean() + 0.1 * hard.mean()

    autoencode(loss, width=2)


@pytest.mark.parametrize("draw", [Normal.sample, lambda q: torch.normal(q.loc, q.scale)])
def test_vae_with_a_score_function_term(draw):
    def loss(outputs, error):
        posterior = gaussian(outputs)
        code = draw(posterior)
        score = -((code - posterior.loc) / posterior.scale).square() / 2 - posterior.scale.log()
        return (error(code) + error(code).detach() * score.sum(1)).mean() + prior_term(posterior)

    outcome = observe(lambda: autoencode(loss))
    assert RULE in outcome.checked and not outcome.findings, outcome


@quiet
def test_sample_that_is_also_detached():
    def loss(outputs, error):
        posterior = gaussian(outputs)
        return error(posterior.sample().detach()).mean() + prior_term(posterior)

    autoencode(loss)


@quiet
def test_one_optimizer_for_a_policy_and_the_value_of_its_action():
    policy, critic = mlp(4, 2), mlp(5, 1)
    optimizer = sgd(policy, critic)
    for x, y in batches():
        choice = gaussian(policy(x[:1]))
        action, reward = choice.sample(), y[0].item()
        value = critic(torch.cat([x[:1], action], 1))
        update(optimizer, (-choice.log_prob(action) * reward + (value - reward).square()).sum())


@noted(RULE)
def test_code_snapped_to_fixed_points():
    points = torch.randn(16, 2)

    def loss(code, error):
        nearest = points[torch.cdist(code, points).argmin(dim=1)]  # blame
        return error(nearest).mean() + F.mse_loss(code, nearest)

    autoencode(loss, width=2)


@noted(RULE)
def test_thresholded_code():
    def loss(code, error):
        return error((code > 0).float()).mean() + code.square().mean()  # blame

    autoencode(loss, width=2)


@noted(RULE)
def test_discrete_code_with_no_score_function():
    def loss(logits, error):
        posterior = Bernoulli(logits=logits)
        return error(posterior.sample()).mean() - posterior.entropy().mean()  # blame

    autoencode(loss, width=2)


@pytest.mark.parametrize("straight_through", [True, False])
@pytest.mark.parametrize("one_hot", [True, False])
def test_learned_codebook(straight_through, one_hot):
    def form():
        encoder, book, decoder = mlp(4, 2), nn.Embedding(8, 2), mlp(2, 4)
        optimizer = sgd(encoder, book, decoder)
        for x, _ in batches():
            code = encoder(x)
            index = torch.cdist(code, book.weight).argmin(1)
            entry = F.one_hot(index, 8).float() @ book.weight if one_hot else book(index)
            loss = F.mse_loss(entry, code.detach()) + F.mse_loss(code, entry.detach())
            snapped = code + (entry - code).detach() if straight_through else entry
            update(optimizer, loss + F.mse_loss(decoder(snapped), x))

    outcome = observe(form)
    assert not outcome.faults and outcome.notes == [RULE] * (not straight_through), outcome


@quiet
def test_greedy_decoding_and_routing_by_top_k():
    table, cell, out = nn.Embedding(3, 4), nn.GRUCell(4, 4), nn.Linear(4, 3)
    gate, experts = nn.Linear(4, 3), nn.Embedding(3, 4)
    optimizer = sgd(table, cell, out, gate, experts)
    for x, y in batches():
        weight, chosen = gate(x).softmax(1).max(1)
        hidden, token, loss = x + weight[:, None] * experts(chosen), torch.zeros(10).long(), 0
        for _ in range(3):
            logits = out(hidden := cell(table(token), hidden))
            loss = loss + F.cross_entropy(logits, (y[:, 0] > 0).long())
            token = logits.argmax(1)
        update(optimizer, loss)


@quiet
def test_discrete_action_with_its_log_probability():
    policy, critic = mlp(4, 3), mlp(7, 1)
    optimizer = sgd(policy, critic)
    for x, y in batches():
        choice = Categorical(logits=policy(x))
        action = choice.sample()
        value = critic(torch.cat([x, F.one_hot(action, 3)], 1))
        update(optimizer, F.mse_loss(value, y) - (choice.log_prob(action) * y[:, 0]).mean())


@broken(RULE)
def test_penalty_on_gradients_with_no_graph():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        fit = F.mse_loss(model(x), y)
        slopes = torch.autograd.grad(fit, [*model.parameters()], retain_graph=True)  # blame
        update(optimizer, fit + sum(slope.square().sum() for slope in slopes))


@broken(RULE)
def test_equation_with_a_derivative_that_has_no_graph():
    model = mlp(1, 1)
    optimizer = sgd(model)
    for _, x in batches():
        height = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(height.sum(), x, retain_graph=True)  # blame
        update(optimizer, (slope + height).square().mean())


@broken(RULE)
def test_the_argument_that_turns_the_graph_off_is_marked():
    model = mlp(1, 1)
    optimizer = sgd(model)
    for _, x in batches():
        height = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(
            height.sum(),
            x,
            create_graph=False,  # blame
            retain_graph=True,
        )
        update(optimizer, (slope + height).square().mean())


@broken(RULE)
def test_derivative_with_no_graph_in_a_closure():
    model, t = mlp(1), torch.linspace(0, 1, 9)[:, None].requires_grad_()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

    def closure():
        optimizer.zero_grad()
        u = model(t)
        (slope,) = torch.autograd.grad(u.sum(), t, retain_graph=True)  # blame
        loss = (slope - t.exp()).square().mean() + (u[0, 0] - 1) ** 2
        loss.backward()
        return loss

    for _ in range(6):
        optimizer.step(closure)


@broken(RULE)
def test_only_the_second_derivative_has_no_graph():
    model = mlp(1, 1)
    optimizer = sgd(model)
    for _, x in batches():
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), x, retain_graph=True)  # blame
        update(optimizer, F.mse_loss(slope, 0.1 * bend) + model(x * 0).square().mean())


@noted(RULE)
def test_inner_update_that_other_weights_shape():
    body, head = mlp(4, 3), nn.Linear(3, 1, bias=False)
    optimizer = sgd(body, head)
    for x, y in batches():
        (slope,) = torch.autograd.grad(F.mse_loss(head(body(x[:5])), y[:5]), head.weight)  # blame
        update(optimizer, F.mse_loss(F.linear(body(x[5:]), head.weight - 0.1 * slope), y[5:]))


@quiet
def test_first_order_meta_learning():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        weights = dict(model.named_parameters())
        slopes = torch.autograd.grad(F.mse_loss(model(x[:5]), y[:5]), [*weights.values()])
        fast = {name: w - 0.1 * s for (name, w), s in zip(weights.items(), slopes, strict=True)}
        update(optimizer, F.mse_loss(torch.func.functional_call(model, fast, x[5:]), y[5:]))


@quiet
def test_adversarial_example():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        (slope,) = torch.autograd.grad(F.mse_loss(model(x.requires_grad_()), y), x)
        update(optimizer, F.mse_loss(model(x + 0.1 * slope.sign()), y))


@broken(RULE)
def test_loss_of_a_deep_copy():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        clone = copy.deepcopy(model)  # blame
        update(optimizer, F.mse_loss(clone(x), y))


@broken(RULE)
def test_loss_of_a_deep_copy_beside_the_models_own():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        clone = copy.deepcopy(model)  # blame
        update(optimizer, F.mse_loss(model(x), y) + F.mse_loss(clone(-x), -y))


@broken(RULE)
def test_one_layer_copied_in_the_forward_pass():
    body, head = mlp(4, 3), nn.Linear(3, 1)
    optimizer = sgd(body, head)
    for x, y in batches():
        update(optimizer, F.mse_loss(copy.deepcopy(head)(body(x)), y))  # blame


@quiet
def test_copy_that_trains_by_itself_and_pulls_the_original():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        clone = copy.deepcopy(model)
        update(sgd(clone), F.mse_loss(clone(x), y))
        for weight, trained in zip(model.parameters(), clone.parameters(), strict=True):
            weight.grad = (weight - trained).detach()
        optimizer.step()
        optimizer.zero_grad()


@noted(RULE)
def test_cut_from_the_tenth_step_on():
    body, head = mlp(4, 3), nn.Linear(3, 1)
    optimizer = sgd(body, head)
    for step, (x, y) in enumerate(batches(24)):
        hidden = body(x) if step < 10 else body(x).detach()  # blame
        update(optimizer, F.mse_loss(head(hidden), y))


@noted(RULE)
def test_cache_that_is_filled_after_the_first_step():
    body, head, cache = mlp(4, 3), nn.Linear(3, 1), {}
    optimizer = sgd(body, head)
    for x, y in batches():
        hidden = cache["code"] if cache else body(x)
        update(optimizer, F.mse_loss(head(hidden), y))
        cache["code"] = body(x).data  # blame


@noted(RULE)
def test_grad_mode_switched_off_after_a_warm_up():
    body, head = mlp(4, 3), nn.Linear(3, 1)
    optimizer = sgd(body, head)
    for step, (x, y) in enumerate(batches(10)):
        with torch.set_grad_enabled(step < 3):  # blame
            hidden = body(x)
        update(optimizer, F.mse_loss(head(hidden), y))


@quiet
def test_body_that_trains_every_fourth_step():
    body, head = mlp(4, 3), nn.Linear(3, 1)
    optimizer = sgd(body, head)
    for step, (x, y) in enumerate(batches(16)):
        update(optimizer, F.mse_loss(head(body(x).detach() if step % 4 else body(x)), y))


@broken("graph-cut", says="`residual` does not train `net`")
def test_a_residual_that_reaches_only_its_input_is_not_said_to_train():
    net, x = mlp(1), torch.linspace(0, 1, 20)[:, None].requires_grad_()
    optimizer = sgd(net)
    for _ in range(8):
        y = net(x)
        slope = torch.autograd.grad(y.sum(), x, retain_graph=True)[0]  # blame
        residual = (slope - x.exp()).square().mean()
        update(optimizer, residual + (y[0, 0] - 1) ** 2)


@pytest.mark.parametrize("baseline_first", [True, False])
def test_of_two_cuts_in_a_dead_term_the_one_that_starves_is_blamed(baseline_first):
    def form():
        actor, critic = mlp(), mlp()
        optimizer = sgd(actor, critic)
        for x, y in batches():
            early = (y - critic(x)).detach() if baseline_first else None
            chance = actor(x).sigmoid().detach()
            advantage = early if baseline_first else (y - critic(x)).detach()
            update(optimizer, F.mse_loss(critic(x), y) - (chance * advantage).mean())

    outcome = observe(form)
    (fault,) = outcome.faults
    assert outcome.record.sites[fault.site].target == "chance"
