"""A loss term that trains nothing, or parameters cut off from the loss."""

import pytest
import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, noted, observe, sgd, update, without_note
from torch import nn

RULE = "graph-cut"


@broken(RULE)
def test_detach_before_a_custom_function():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight.T

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad @ weight, grad.T @ x

    body, head = mlp(4, 2), nn.Linear(2, 1, bias=False)
    optimizer = sgd(body, head)
    for x, y in batches():
        hidden = body(x).detach()  # blame
        update(optimizer, F.mse_loss(Product.apply(hidden, head.weight), y))


@broken(RULE)
def test_detach_inside_forward():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(4, 2), mlp(2, 4)

        def forward(self, x):
            self.code = self.encoder(x).detach()  # blame
            return self.decoder(self.code)

    model = Autoencoder()
    optimizer = sgd(model)
    for x, _ in batches():
        update(optimizer, F.mse_loss(model(x), x))


@broken(RULE)
def test_float_in_a_dict_of_losses():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        output = model(x)
        losses = {"fit": F.mse_loss(output, y)}
        losses["sparse"] = output.abs().mean().item()  # blame
        update(optimizer, sum(losses.values()))


@broken(RULE)
def test_weight_penalty_from_data():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        penalty = sum(p.data.abs().sum() for p in model.parameters())  # blame
        update(optimizer, F.mse_loss(model(x), y) + 0.01 * penalty)


@broken(RULE)
def test_no_grad_decorator_on_a_trainable_encoder():
    encoder, head = mlp(4, 3), nn.Linear(3, 1)

    @torch.no_grad()  # blame
    def embed(x):
        return encoder(x)  # blame

    optimizer = sgd(encoder, head)
    for x, y in batches():
        features = embed(x)  # blame
        update(optimizer, F.mse_loss(head(features), y))


@broken(RULE)
def test_features_smoothed_in_numpy():
    encoder, head = mlp(4, 3), nn.Linear(3, 1)
    optimizer = sgd(encoder, head)
    for x, y in batches():
        array = encoder(x).detach().cpu().numpy()  # blame
        smoothed = torch.from_numpy(array.cumsum(axis=1) / 3)  # blame
        update(optimizer, F.mse_loss(head(smoothed), y))


@broken(RULE)
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_matrix_built_with_the_tensor_constructor():
    angle, model = nn.Parameter(torch.tensor(0.3)), mlp(2, 1)
    optimizer = torch.optim.Adam([angle, *model.parameters()])
    for x, y in batches():
        cos, sin = angle.cos(), angle.sin()
        rotation = torch.tensor([[cos, -sin], [sin, cos]])  # blame
        update(optimizer, F.mse_loss(model(x[:, :2] @ rotation), y))


@broken(RULE)
def test_hypernetwork_output_wrapped_in_a_parameter():
    hyper, layer, head = mlp(4, 12), nn.Linear(4, 3, bias=False), nn.Linear(3, 1)
    optimizer = sgd(hyper, head)
    for x, y in batches():
        layer.weight = nn.Parameter(hyper(x.mean(0)).view(3, 4))  # blame
        update(optimizer, F.mse_loss(head(layer(x)), y))


@broken(RULE)
def test_predicted_bin_cast_to_long():
    binner, table = mlp(), nn.Embedding(5, 1)
    optimizer = sgd(binner, table)
    for x, y in batches():
        index = (binner(x).sigmoid() * 4).long()  # blame
        update(optimizer, F.mse_loss(table(index.squeeze(1)), y))


@broken(RULE, crashes=True)
def test_thresholded_prediction_does_not_require_grad():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        prediction = (model(x) > 0).float()  # blame
        update(optimizer, F.mse_loss(prediction, y))


@broken(RULE, crashes=True)
def test_losses_collected_with_the_tensor_constructor():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        losses = [F.mse_loss(model(x), y), F.l1_loss(model(-x), -y)]
        total = torch.tensor(losses).mean()  # blame
        update(optimizer, total)


@broken(RULE, crashes=True)
def test_grad_mode_left_off_after_validation():
    model = mlp()
    optimizer = sgd(model)
    with torch.enable_grad():
        for step, (x, y) in enumerate(batches()):
            loss = F.mse_loss(model(x), y)  # blame
            update(optimizer, loss)
            if step == 3:
                torch.set_grad_enabled(False)  # blame


@broken(RULE)
def test_crash_hidden_by_forcing_requires_grad():
    model = mlp(4, 3)
    optimizer = sgd(model)
    for x, y in batches():
        prediction = model(x).argmax(dim=1, keepdim=True)  # blame
        loss = F.mse_loss(prediction.float(), y)
        loss.requires_grad = True
        update(optimizer, loss)


@broken(RULE)
def test_loss_rewrapped_as_a_new_leaf():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        error = F.mse_loss(model(x), y)
        loss = torch.tensor(error.item(), requires_grad=True)  # blame
        update(optimizer, loss)


@healthy
def test_metrics_logged_by_every_means():
    model, log = mlp(), []
    optimizer = sgd(model)
    for x, y in batches():
        output = model(x)
        loss = F.mse_loss(output, y)
        log.append((loss.item(), output.detach().numpy(), output.data.max(), output.argmax()))
        update(optimizer, loss)


@healthy
def test_pseudo_labels_from_the_model_itself():
    model = mlp(4, 3)
    optimizer = sgd(model)
    for x, _ in batches():
        with torch.no_grad():
            confidence, label = model(x).softmax(1).max(1)
        each = F.cross_entropy(model(x + torch.randn_like(x)), label, reduction="none")
        update(optimizer, (each * (confidence > 0.35)).mean())


@healthy
def test_linear_probe_on_detached_features():
    encoder, decoder, probe = mlp(4, 3), mlp(3, 4), nn.Linear(3, 1)
    optimizer = sgd(encoder, decoder, probe)
    for x, y in batches():
        code = encoder(x)
        update(optimizer, F.mse_loss(decoder(code), x) + F.mse_loss(probe(code.detach()), y))


@healthy
def test_backbone_under_no_grad_and_outside_the_optimizer():
    backbone, head = mlp(4, 3), nn.Linear(3, 1)
    optimizer = sgd(head)
    for x, y in batches():
        with torch.no_grad():
            features = backbone(x)
        update(optimizer, F.mse_loss(head(features), y))


@healthy
def test_logsumexp_with_a_detached_maximum():
    model = mlp(4, 3)
    optimizer = sgd(model)
    for x, _ in batches():
        logits = model(x)
        top = logits.max().detach()
        update(optimizer, top + (logits - top).exp().sum().log() - logits[:, 0].mean())


@broken("graph-cut")
def test_one_detach_serves_both_turns_of_a_gan():
    generator, critic = mlp(4, 4), mlp()
    g_opt, d_opt = sgd(generator), sgd(critic)
    for x, _ in batches():
        fake = generator(torch.randn(10, 4)).detach()  # blame
        update(d_opt, F.softplus(critic(fake)).mean() + F.softplus(-critic(x)).mean())
        update(g_opt, F.softplus(-critic(fake)).mean())


@broken("graph-cut")
def test_generated_weights_assigned_to_data():
    layer, hyper = nn.Linear(4, 1), mlp(1, 4)
    optimizer = torch.optim.SGD([*hyper.parameters(), layer.bias], lr=0.05)
    for x, y in batches():
        layer.weight.data = hyper(torch.ones(1, 1))  # blame
        layer.zero_grad()
        update(optimizer, F.mse_loss(layer(x), y))


@broken(RULE, crashes=True, says="freezes the last")
def test_adapter_that_is_taken_out_of_its_base_and_frozen():
    base, adapter = nn.Linear(4, 1), nn.Linear(4, 1, bias=False)
    base.weight.data = base.weight - adapter.weight
    base.requires_grad_(False)
    adapter.requires_grad_(False)  # blame
    for x, y in batches():
        update(sgd(adapter), F.mse_loss(base(x) + adapter(x), y))


@broken("graph-cut", says="it depends on `layers`, but")
def test_a_term_is_cut_in_each_of_several_layers():
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
    optimizer = sgd(layers)
    for x, _ in batches():
        loss = 0
        for layer in layers:
            x = layer(x)
            loss = loss + x.square().mean() + layer.bias.dot(layer.weight[0]).item()  # blame
        update(optimizer, loss)


@pytest.mark.parametrize(
    ("cut", "start", "steps", "severity"),
    [
        (torch.Tensor.detach, 3, 20, "note"),
        (torch.Tensor.detach, 9, 20, "note"),
        (torch.Tensor.detach, 40, 120, "note"),
        (torch.tensor, 9, 20, "note"),
        (torch.tensor, 40, 120, "warning"),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_cut_that_starts_later_is_judged_by_its_kind_and_step(cut, start, steps, severity):
    def form():
        encoder, head = mlp(4, 3), nn.Linear(3, 1)
        optimizer = sgd(encoder, head)
        for step, (x, y) in enumerate(batches(steps)):
            features = cut(encoder(x)) if step >= start else encoder(x)
            update(optimizer, F.mse_loss(head(features), y))

    assert [(f.rule, f.severity, f.step) for f in observe(form).findings] == [
        (RULE, severity, start)
    ]


@noted(RULE)
def test_a_bias_that_a_schedule_retires():
    stem, head = nn.Linear(4, 3), nn.Linear(3, 1)
    optimizer = sgd(stem, head)
    for step, (x, y) in enumerate(batches(60)):
        bias = stem.bias if step < 30 else stem.bias.detach()  # blame
        update(optimizer, F.mse_loss(head(F.linear(x, stem.weight, bias)), y))


@broken(RULE)
def test_a_table_that_an_evaluation_caches_stays_cut():
    table, head, cache = nn.Linear(4, 4), nn.Linear(4, 1), []
    optimizer = sgd(table, head)
    for step, (x, y) in enumerate(batches(50)):
        weights = cache[0] if cache else table(torch.eye(4))
        update(optimizer, F.mse_loss(head(x @ weights), y))
        if step == 30:
            with torch.no_grad():  # blame
                cache.append(table(torch.eye(4)))  # blame


def test_a_late_cut_that_comes_and_goes_is_no_schedule():
    def form():
        encoder, head = mlp(4, 3), nn.Linear(3, 1)
        optimizer = sgd(encoder, head)
        for step, (x, y) in enumerate(batches(50)):
            features = encoder(x).detach() if step in (30, 31) else encoder(x)
            update(optimizer, F.mse_loss(head(features), y))

    assert [finding.rule for finding in observe(form).faults] == [RULE]


def stopped(tensors):
    return [tensor.detach() for tensor in tensors]


def distance(first, second):
    return F.mse_loss(first[0], second[0]) + F.mse_loss(first[1], second[1])


@broken(RULE, says="leave the helper")
def test_the_wrong_call_of_a_shared_helper_kills_a_term():
    left, right = nn.Linear(4, 8), nn.Linear(4, 8)
    optimizer = sgd(left, right)
    for x, _ in batches():
        a, b = left(x).chunk(2, 1), right(x).chunk(2, 1)
        pull = distance(a, stopped(b))
        push = distance(stopped(a), stopped(b))  # blame
        update(optimizer, F.mse_loss(a[0] + b[0], x) + pull + push)


@broken(RULE, says="leave the helper")
def test_the_wrong_call_of_a_shared_helper_starves_a_layer():
    encoder, head, other = mlp(4, 3), nn.Linear(3, 1), mlp()
    optimizer = sgd(encoder, head, other)
    for x, y in batches():
        (target,) = stopped([guess := other(x)])
        (features,) = stopped([encoder(x)])  # blame
        update(optimizer, F.mse_loss(head(features), target) + F.mse_loss(guess, y))


@broken(RULE)
def test_a_helper_that_harms_all_that_learn_through_it_is_marked_itself():
    def embed(encoder, x):
        return encoder(x).detach()  # blame

    student, teacher, head = mlp(4, 3), mlp(4, 3), nn.Linear(3, 3)
    optimizer = sgd(student, head)
    for x, _ in batches():
        first = head(embed(student, x))
        second = head(embed(student, -x))
        update(optimizer, F.mse_loss(first + second, embed(teacher, x)))


@broken(RULE)
def test_a_policy_that_also_acts_is_blamed_itself_for_sampling():
    policy, critic = mlp(), mlp(5)
    optimizer = sgd(policy)
    critic.requires_grad_(False)

    def act(state):
        normal = torch.distributions.Normal(policy(state), 1.0)
        action = normal.sample()  # blame
        return action, normal.log_prob(action)

    for x, _ in batches():
        moved = act(x[0])[0].item()
        state = torch.tensor([[moved] * 4] * 10) + x
        action, log_prob = act(state)
        value = critic(torch.cat([state, action], 1))
        update(optimizer, (0.1 * log_prob - value).mean())


def unrolled(cell, each_step, cut):
    """`cut(state, time)` gives what the cell is to go on from."""
    head = nn.Linear(6, 1)
    optimizer = sgd(cell, head)
    for x, y in batches():
        state, losses = torch.zeros(10, 6), []
        for time in range(8):
            state = cell(x * (time + 1), cut(state, time))
            losses.append(F.mse_loss(head(state), y) if each_step or time == 7 else 0)
        update(optimizer, sum(losses))


@noted(RULE)
def test_a_state_that_is_cut_at_every_time_step():
    unrolled(nn.GRUCell(4, 6), False, lambda state, _: state.detach())  # blame


@noted(RULE)
def test_the_same_with_a_loss_at_every_time_step():
    unrolled(nn.RNNCell(4, 6), True, lambda state, _: state.data)  # blame


@without_note(RULE)
def test_a_state_that_is_cut_once_in_some_time_steps():
    unrolled(nn.RNNCell(4, 6), True, lambda state, time: state if time % 2 else state.detach())


@without_note(RULE)
def test_an_estimate_that_is_cut_beside_a_state_that_is_not():
    cell, head = nn.RNNCell(1, 6), nn.Linear(6, 1)
    optimizer = sgd(cell, head)
    for x, y in batches():
        estimate, state, loss = x[:, :1], None, 0
        for _ in range(8):
            estimate = estimate.detach()
            state = cell(estimate, state)
            estimate = estimate + head(state)
            loss = loss + F.mse_loss(estimate, y)
        update(optimizer, loss)


@broken(RULE)
def test_a_penalty_that_starts_late_has_no_graph():
    model = mlp()
    optimizer = sgd(model)
    for step, (x, y) in enumerate(batches(8)):
        penalty = torch.zeros(())
        if step > 3:
            penalty = torch.tensor([p.square().sum() for p in model.parameters()]).sum()  # blame
        update(optimizer, F.mse_loss(model(x), y) + 0.1 * penalty)
