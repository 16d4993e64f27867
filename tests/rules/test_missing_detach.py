import torch
import torch.nn.functional as F
from harness import batches, broken, mlp, noted, sgd, update, without_note
from torch.distributions import Categorical, Normal

RULE = "missing-detach"


@broken(RULE)
def test_episode_of_single_steps_with_a_shared_body():
    body, actor, critic = mlp(4, 4), mlp(4, 2), mlp()
    optimizer = sgd(body, actor, critic)
    for states, rewards in batches(3):
        losses = []
        for state, reward in zip(states, rewards, strict=True):
            policy, value = Categorical(actor(body(state)).softmax(0)), critic(body(state))
            losses.append(-policy.log_prob(policy.sample()) * (reward - value))  # blame
            losses.append(F.smooth_l1_loss(value, reward)[None])
        update(optimizer, torch.cat(losses).mean())


@broken(RULE)
def test_clipped_ratio_with_a_normalized_advantage():
    actor, critic = mlp(), mlp()
    optimizer = sgd(actor, critic)
    for x, returns in batches():
        policy, advantage = Normal(actor(x), 0.5), returns - critic(x)
        log_prob = policy.log_prob(policy.sample())
        ratio, weight = (log_prob - log_prob.detach()).exp(), advantage / advantage.std()
        gain = torch.min(ratio * weight, ratio.clamp(0.8, 1.2) * weight)  # blame
        update(optimizer, (advantage * advantage).mean() - gain.mean())


@broken(RULE)
def test_detach_is_dropped_late():
    actor, critic = mlp(4, 2), mlp()
    optimizer = sgd(actor, critic)
    for step, (x, returns) in enumerate(batches(115)):
        value = critic(x)
        advantage = returns - (value.detach() if step < 100 else value)
        gain = actor(x).log_softmax(1)[:, :1] * advantage  # blame
        update(optimizer, F.mse_loss(value, returns) - gain.mean())


@noted(RULE)
def test_q_learning_target_with_its_graph():
    q = mlp(4, 2)
    optimizer = sgd(q)
    for x, reward in batches():
        alive = (x[:, 0] > -1).float()
        target = reward[:, 0] + 0.99 * q(x + 1).max(1)[0] * alive  # blame
        update(optimizer, F.smooth_l1_loss(q(x)[:, 0], target))


@without_note(RULE)
def test_gradient_for_the_critic_is_cleared_before_its_step():
    actor, critic = mlp(4, 2), mlp()
    actor_optimizer, critic_optimizer = sgd(actor), sgd(critic)
    for x, returns in batches():
        gain = actor(x).log_softmax(1)[:, :1] * (returns - critic(x))
        update(actor_optimizer, -gain.mean())
        update(critic_optimizer, F.mse_loss(critic(x), returns))


@without_note(RULE)
def test_soft_actor_critic():
    actor, critic, log_alpha = mlp(), mlp(5), torch.zeros((), requires_grad=True)
    optimizers = sgd(actor), sgd(critic), torch.optim.SGD([log_alpha], lr=0.1)
    for x, reward in batches():
        policy = Normal(actor(x), 0.5)
        action = policy.rsample()
        log_prob, pair = policy.log_prob(action), torch.cat([x, action], 1)
        with torch.no_grad():
            target = reward + 0.99 * critic(pair)
        update(optimizers[1], F.mse_loss(critic(pair.detach()), target))
        update(optimizers[0], (log_alpha.exp() * log_prob - critic(pair)).mean())
        update(optimizers[2], -(log_alpha * (log_prob.detach() - 1)).mean())


@without_note(RULE)
def test_mixup_distillation_and_learned_variance():
    student, teacher, spread = mlp(4, 3), mlp(4, 3), mlp(4, 3)
    optimizer = sgd(student, teacher, spread)
    for x, y in batches(outputs=3):
        a, b, log_variance = student(x), teacher(x), spread(x)
        mixed = F.mse_loss(student(0.7 * x), 0.7 * a + 0.3 * student(0 * x))
        soft = (b.softmax(1) * (b.log_softmax(1) - a.log_softmax(1))).mean()
        likelihood = ((y - a) ** 2 * (-log_variance).exp() + log_variance).mean()
        update(optimizer, mixed + soft + likelihood + F.mse_loss(b, y))


@without_note(RULE)
def test_entropy_of_a_probability_that_a_focal_loss_fits():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        p, label = model(x).sigmoid(), (y > 0).float()
        focal = label * (1 - p) ** 2 * p.log() + (1 - label) * p**2 * (1 - p).log()
        update(optimizer, -(focal + 0.1 * (p * p.log() + (1 - p) * (1 - p).log())).mean())


@noted(RULE)
def test_one_of_two_terms_between_the_same_tensors_has_no_stop_gradient():
    encoder, codebook = mlp(4, 2), mlp(4, 2)
    optimizer = sgd(encoder, codebook)
    for x, _ in batches():
        encoded, code = encoder(x), codebook(x)
        moves_the_code = F.mse_loss(code, encoded)  # blame
        update(optimizer, moves_the_code + 0.25 * (encoded - code.detach()).square().mean())


@without_note(RULE)
def test_each_of_two_terms_moves_one_side():
    encoder, codebook = mlp(4, 2), mlp(4, 2)
    optimizer = sgd(encoder, codebook)
    for x, y in batches():
        encoded, code = encoder(x), codebook(x)
        pair = F.mse_loss(code, encoded.detach()) + F.mse_loss(encoded, code.detach())
        update(optimizer, pair + (encoded + (code - encoded).detach() - y).square().mean())
