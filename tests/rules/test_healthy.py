"""Well-known training idioms that look like faults. Each returns what it trained."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from harness import assert_clean, batches, mlp, observe, sgd, update
from torch import nn
from torch.distributions import Categorical, Normal

IDIOMS = []


def idiom(form):
    IDIOMS.append(form)
    return form


@torch.no_grad()
def follow(target, source, rate=0.1):
    for slow, fast in zip(target.parameters(), source.parameters(), strict=True):
        slow.lerp_(fast, rate)


@idiom
def vq_vae():
    encoder, codebook, decoder = mlp(4, 2), nn.Embedding(5, 2), mlp(2, 4)
    optimizer = sgd(encoder, codebook, decoder)
    for x, _ in batches():
        z = encoder(x)
        code = codebook(torch.cdist(z, codebook.weight).argmin(1))
        loss = F.mse_loss(decoder(z + (code - z).detach()), x)
        update(optimizer, loss + F.mse_loss(code, z.detach()) + F.mse_loss(z, code.detach()) / 4)
    return encoder, codebook, decoder


@idiom
def byol():
    online, predictor = mlp(4, 3), mlp(3, 3)
    teacher = copy.deepcopy(online)
    optimizer = sgd(online, predictor)
    for x, _ in batches():
        with torch.no_grad():
            target = teacher(x + 0.1 * torch.randn_like(x))
        update(optimizer, 2 - 2 * F.cosine_similarity(predictor(online(x)), target).mean())
        follow(teacher, online)
    return online, predictor, teacher


@idiom
def simsiam():
    encoder, predictor = mlp(4, 3), mlp(3, 3)
    optimizer = sgd(encoder, predictor)
    for x, _ in batches():
        a, b = encoder(x), encoder(x + torch.randn_like(x))
        one = F.cosine_similarity(predictor(a), b.detach()).mean()
        other = F.cosine_similarity(predictor(b), a.detach()).mean()
        update(optimizer, -(one + other) / 2)
    return encoder, predictor


@idiom
def sac():
    actor, critic, log_alpha = mlp(4, 2), mlp(5, 1), torch.zeros(1, requires_grad=True)
    target = copy.deepcopy(critic)
    actor_optimizer, critic_optimizer = sgd(actor), sgd(critic)
    alpha_optimizer = torch.optim.Adam([log_alpha])

    def act(state):
        mean, log_std = actor(state).chunk(2, 1)
        policy = Normal(mean, log_std.clamp(-5, 2).exp())
        raw = policy.rsample()
        log_prob = policy.log_prob(raw) - (1 - raw.tanh() ** 2 + 1e-6).log()
        return torch.cat([state, raw.tanh()], 1), log_prob

    for state, reward in batches():
        alpha = log_alpha.exp().item()
        with torch.no_grad():
            pair, log_prob = act(state + 0.1)
            backup = reward + 0.9 * (target(pair) - alpha * log_prob)
        taken = torch.cat([state, torch.rand(10, 1)], 1)
        update(critic_optimizer, F.mse_loss(critic(taken), backup))
        pair, log_prob = act(state)
        update(actor_optimizer, (alpha * log_prob - critic(pair)).mean())
        update(alpha_optimizer, -(log_alpha * (log_prob - 1).detach()).mean())
        follow(target, critic)
    return actor, critic, log_alpha


@idiom
def td3():
    actor, q1, q2 = mlp(4, 4), mlp(), mlp()
    targets = copy.deepcopy([q1, q2])
    actor_optimizer, critic_optimizer = sgd(actor), sgd(q1, q2)
    for step, (state, reward) in enumerate(batches()):
        backup = (reward + 0.9 * torch.min(*[q(actor(state)) for q in targets])).detach()
        update(critic_optimizer, F.mse_loss(q1(state), backup) + F.mse_loss(q2(state), backup))
        if step % 2:
            update(actor_optimizer, -q1(actor(state)).mean())
            follow(targets[0], q1)
            follow(targets[1], q2)
    return actor, q1, q2


@idiom
def ppo():
    actor, critic = mlp(4, 3), mlp()
    optimizer = sgd(actor, critic)
    for state, returns in batches(3):
        with torch.no_grad():
            policy = Categorical(logits=actor(state))
            action = policy.sample()
            old, advantage = policy.log_prob(action), (returns - critic(state)).squeeze(1)
        for _ in range(3):
            policy = Categorical(logits=actor(state))
            ratio = (policy.log_prob(action) - old).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            loss = F.mse_loss(critic(state), returns) - gain - 0.01 * policy.entropy().mean()
            update(optimizer, loss)
    return actor, critic


@idiom
def reinforce_with_baseline():
    actor, baseline = mlp(4, 2), mlp()
    optimizer = sgd(actor, baseline)
    for states, _ in batches():
        losses = []
        for state in states[:3]:
            policy, value = Categorical(actor(state).softmax(0)), baseline(state)[0]
            action = policy.sample()
            reward = float(action.item() == 1)
            losses.append(-policy.log_prob(action) * (reward - value.item()))
            losses.append((value - reward) ** 2)
        update(optimizer, torch.stack(losses).sum())
    return actor, baseline


@idiom
def distillation():
    teacher, student = mlp(4, 3), nn.Linear(4, 3)
    optimizer = sgd(teacher)
    for x, _ in batches():
        update(optimizer, F.cross_entropy(teacher(x), x[:, :3].argmax(1)))
    optimizer = sgd(student)
    for x, _ in batches():
        soft = (teacher(x).detach() / 2).softmax(1)
        update(optimizer, F.kl_div((student(x) / 2).log_softmax(1), soft, reduction="batchmean"))
    return teacher, student


@idiom
def maml():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        slow = dict(model.named_parameters())
        inner = F.mse_loss(model(x[:5]), y[:5])
        grads = torch.autograd.grad(inner, list(slow.values()), create_graph=True)
        fast = {name: slow[name] - 0.1 * g for name, g in zip(slow, grads, strict=True)}
        update(optimizer, F.mse_loss(torch.func.functional_call(model, fast, x[5:]), y[5:]))
    return [model]


@idiom
def reptile():
    model = mlp()
    for x, y in batches(4):
        learner = copy.deepcopy(model)
        optimizer = sgd(learner)
        for _ in range(3):
            update(optimizer, F.mse_loss(learner(x), y))
        follow(model, learner)
    return [model]


@idiom
def pcgrad():
    model = mlp(4, 2)
    optimizer, parameters = sgd(model), list(model.parameters())
    for x, y in batches(outputs=2):
        flat = []
        for loss in (model(x) - y).square().mean(0):
            optimizer.zero_grad()
            loss.backward(retain_graph=True)
            flat.append(torch.cat([p.grad.flatten() for p in parameters]))
        a, b = flat
        conflict = (a @ b).clamp(max=0)
        merged = a - conflict * b / (b @ b) + b - conflict * a / (a @ a)
        for p, grad in zip(parameters, merged.split([p.numel() for p in parameters]), strict=True):
            p.grad = grad.view_as(p)
        optimizer.step()
    return [model]


@idiom
def ewc():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(4):
        update(optimizer, F.mse_loss(model(x), y))
    fisher = {p: torch.zeros_like(p) for p in model.parameters()}
    for x, y in batches(4):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        for p in fisher:
            fisher[p] += p.grad.data**2 / 4
    anchor = {p: p.detach().clone() for p in fisher}
    for x, y in batches(4):
        penalty = sum((fisher[p] * (p - anchor[p]) ** 2).sum() for p in fisher)
        update(optimizer, F.mse_loss(model(x), -y) + penalty)
    return [model]


@idiom
def fgsm_training():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        delta = torch.zeros_like(x, requires_grad=True)
        F.mse_loss(model(x + delta), y).backward()
        update(optimizer, F.mse_loss(model(x + 0.1 * delta.grad.sign()), y))
    return [model]


@idiom
def truncated_bptt():
    rnn, head, state = nn.GRU(4, 3), nn.Linear(3, 1), torch.zeros(1, 3)
    optimizer = sgd(rnn, head)
    for x, y in batches():
        output, state = rnn(x, state.detach())
        update(optimizer, F.mse_loss(head(output), y))
    return rnn, head


@idiom
def gradient_reversal():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, strength):
            ctx.strength = strength
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return -ctx.strength * grad, None

    encoder, head, domain = mlp(4, 3), nn.Linear(3, 1), nn.Linear(3, 1)
    optimizer = sgd(encoder, head, domain)
    for step, (x, y) in enumerate(batches()):
        z = encoder(x)
        confusion = F.softplus(domain(Reverse.apply(z, step / 8))).mean()
        update(optimizer, F.mse_loss(head(z), y) + confusion)
    return encoder, head, domain


@idiom
def custom_function_through_numpy():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.from_numpy(x.detach().numpy() ** 2)

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.saved_tensors[0] * grad

    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, Square.apply(model(x) - y).mean())
    return [model]


@idiom
def progressive_unfreezing():
    layers = [nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)]
    model = nn.Sequential(*layers).requires_grad_(False)
    optimizer = sgd(model)
    for layer in reversed(layers):
        layer.requires_grad_(True)
        for x, y in batches(3):
            update(optimizer, F.mse_loss(model(x), y))
    return [model]


@idiom
def zero_layer_with_warm_up():
    model = mlp()
    nn.init.zeros_(model[2].weight)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 4))
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))
        schedule.step()
    return [model]


@idiom
def causal_attention():
    projection = nn.Linear(4, 12)
    future = torch.full((10, 10), -torch.inf).triu(1)
    optimizer = sgd(projection)
    for x, y in batches(outputs=4):
        q, k, v = projection(x).chunk(3, 1)
        update(optimizer, F.mse_loss((q @ k.T / 2 + future).softmax(1) @ v, y))
    return [projection]


@idiom
def contrastive_pairwise_distances():
    model = mlp(4, 3)
    optimizer = sgd(model)
    for x, _ in batches():
        z, labels = model(x), (x[:, :1] > 0).long()
        distance = ((z[:, None] - z[None]).square().sum(2) + 1e-8).sqrt()
        update(optimizer, torch.where(labels == labels.T, distance, F.relu(1 - distance)).mean())
    return [model]


@idiom
def weight_and_spectral_norm():
    model = mlp()
    nn.utils.parametrizations.weight_norm(model[0])
    nn.utils.parametrizations.spectral_norm(model[2])
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))
    return [model]


@idiom
def losses_normalized_by_their_own_values():
    model = mlp(4, 2)
    optimizer = sgd(model)
    for x, y in batches(outputs=2):
        first, second = (model(x) - y).square().mean(0)
        update(optimizer, first / first.detach() + second / second.item())
    return [model]


@idiom
def uncertainty_weighting():
    model, log_variance = mlp(4, 2), nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.Adam([*model.parameters(), log_variance])
    for x, y in batches(outputs=2):
        losses = (model(x) - y).square().mean(0)
        update(optimizer, (losses * (-log_variance).exp() + log_variance).sum())
    return model, log_variance


@idiom
def step_skipped_on_a_spike():
    model = mlp()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(10)):
        F.mse_loss(model(x), y * (1000 if step == 5 else 1)).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0) < 50:
            optimizer.step()
        optimizer.zero_grad()
    return [model]


@idiom
def wgan_with_a_biased_critic():
    generator, critic = mlp(4, 4), mlp()
    generator_optimizer, critic_optimizer = sgd(generator), sgd(critic)
    for step, (real, _) in enumerate(batches(12)):
        fake = generator(torch.randn(10, 4))
        update(critic_optimizer, critic(fake.detach()).mean() - critic(real).mean())
        for parameter in critic.parameters():
            parameter.data.clamp_(-0.1, 0.1)
        if step % 3 == 2:
            update(generator_optimizer, -critic(fake).mean())
    return generator, critic


@idiom
def stochastic_weight_averaging():
    model = nn.Sequential(nn.BatchNorm1d(4), mlp())
    averaged, optimizer = torch.optim.swa_utils.AveragedModel(model), sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))
        averaged.update_parameters(model)
    torch.optim.swa_utils.update_bn(batches(2), averaged)
    return model, averaged


@idiom
def lookahead():
    model = mlp()
    slow, optimizer = copy.deepcopy(model), sgd(model)
    for step, (x, y) in enumerate(batches(9)):
        update(optimizer, F.mse_loss(model(x), y))
        if step % 3 == 2:
            follow(slow, model, 0.5)
            model.load_state_dict(slow.state_dict())
    return [model]


@idiom
def k_fold_with_fresh_models():
    folds, models = batches(4), []
    for held_out in folds:
        model = mlp()
        optimizer = sgd(model)
        for x, y in (fold for fold in folds if fold is not held_out):
            update(optimizer, F.mse_loss(model(x), y))
        F.mse_loss(model(held_out[0]), held_out[1]).item()
        models.append(model)
    return models


@idiom
def input_optimization():
    model, image = mlp().eval(), torch.randn(1, 4, requires_grad=True)
    optimizer = torch.optim.Adam([image], lr=0.1)
    for _ in range(8):
        update(optimizer, -model(image).sum() + 0.01 * image.norm())
    return [image]


@idiom
def hard_gumbel_softmax():
    encoder, decoder = mlp(4, 3), mlp(3, 4)
    optimizer = sgd(encoder, decoder)
    for x, _ in batches():
        update(optimizer, F.mse_loss(decoder(F.gumbel_softmax(encoder(x), hard=True)), x))
    return encoder, decoder


@idiom
def physics_informed_network():
    model = mlp(1, 1)
    optimizer = sgd(model)
    t = torch.linspace(0, 1, 10)[:, None].requires_grad_()
    for _ in range(8):
        u = model(t)
        (slope,) = torch.autograd.grad(u, t, torch.ones_like(u), create_graph=True)
        update(optimizer, (slope + u).square().mean() + (u[0, 0] - 1) ** 2)
    return [model]


@idiom
def units_are_scored_by_a_backward_hook():
    model, scores = mlp(), []
    optimizer = sgd(model)
    for _ in range(2):
        with model[1].register_full_backward_hook(lambda _, __, out: scores.append(out[0].abs())):
            for x, y in batches(3):
                model.zero_grad()
                F.mse_loss(model(x), y).backward()
        for x, y in batches(4):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
    return [model]


@idiom
def the_accumulation_window_grows():
    model = mlp()
    optimizer = sgd(model)
    for index, (x, y) in enumerate(batches(17)):
        size = 1 if index < 10 else 2
        if (index + 1) % size:
            (F.mse_loss(model(x), y) / size).backward()
        else:
            (F.mse_loss(model(x), y) / size).backward()
            optimizer.step()
            optimizer.zero_grad()
    return [model]


@idiom
def sgd_takes_over_from_adams_checkpoint():
    model, file = mlp(), io.BytesIO()
    adam = torch.optim.Adam(model.parameters())
    for x, y in batches(4):
        update(adam, F.mse_loss(model(x), y))
    torch.save({"model": model.state_dict(), "optimizer": adam.state_dict()}, file)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()))["model"])
    finisher = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for x, y in batches(4):
        update(finisher, F.mse_loss(model(x), y))
    return [model]


@idiom
def the_critic_rests_in_turns():
    generator, critic = mlp(4, 4), mlp()
    generator_optimizer, critic_optimizer = sgd(generator), sgd(critic)
    for index, (x, _) in enumerate(batches(32)):
        critic.requires_grad_(index // 8 % 2 == 0)
        real = x.clone().requires_grad_()
        update(critic_optimizer, (critic(generator(x).detach()) - critic(real)).tanh().mean())
        critic.requires_grad_(False)
        update(generator_optimizer, -critic(generator(x)).tanh().mean())
    return [generator, critic]


def weights(parts):
    return [p for part in parts for p in ([part] if torch.is_tensor(part) else part.parameters())]


@pytest.mark.parametrize("form", IDIOMS, ids=lambda form: form.__name__)
def test_clean_and_unchanged_by_watching(form):
    torch.manual_seed(0)
    unwatched = weights(form())
    outcome = observe(form)
    assert_clean(outcome)
    for watched, expected in zip(weights(outcome.result), unwatched, strict=True):
        assert torch.equal(watched, expected)
