"""Gradient that arrives, but is always zero."""

import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, noted, observe, sgd, update
from torch import nn

RULE = "zero-gradient"


@broken(RULE)
def test_binary_weights_without_straight_through():
    layer, head = nn.Linear(4, 3), nn.Linear(3, 1)
    optimizer = sgd(layer, head)
    for x, y in batches():
        binary = layer.weight.sign()  # blame
        update(optimizer, F.mse_loss(head(F.linear(x, binary, layer.bias)), y))


@broken(RULE)
def test_log_variance_starts_outside_its_clamp():
    model = mlp()
    log_variance = nn.Parameter(torch.tensor(-8.0))  # blame
    optimizer = torch.optim.Adam([*model.parameters(), log_variance])
    for x, y in batches():
        bounded = log_variance.clamp(-2, 2)  # blame
        update(optimizer, F.mse_loss(model(x), y) / bounded.exp() + bounded)


@broken(RULE)
def test_every_relu_is_dead():
    hidden, head = nn.Linear(4, 6), nn.Linear(6, 1)
    nn.init.constant_(hidden.bias, -50)  # blame
    optimizer = sgd(hidden, head)
    for x, y in batches():
        features = F.relu(hidden(x))  # blame
        update(optimizer, F.mse_loss(head(features), y))


@broken(RULE)
def test_mask_that_is_always_empty():
    model, auxiliary = mlp(), mlp()
    optimizer = sgd(model, auxiliary)
    for x, y in batches():
        extra = ((y > 99) * (auxiliary(x) - y).square()).mean()  # blame
        update(optimizer, F.mse_loss(model(x), y) + extra)


@broken(RULE)
def test_cross_entropy_over_one_class():
    model = mlp(4, 1)  # blame
    optimizer = sgd(model)
    for x, y in batches():
        loss = F.cross_entropy(model(x), (y > 0).float())  # blame
        update(optimizer, loss)


@healthy
def test_straight_through_rounding():
    encoder, head = mlp(4, 3), nn.Linear(3, 1)
    optimizer = sgd(encoder, head)
    for x, y in batches():
        code = 4 * encoder(x)
        update(optimizer, F.mse_loss(head(code + (code.round() - code).detach()), y))


@healthy
def test_gate_that_starts_at_zero():
    branch, gate = mlp(4, 4), nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.Adam([gate, *branch.parameters()])
    for x, y in batches(outputs=4):
        update(optimizer, F.mse_loss(x + gate * branch(x), y))


@healthy
def test_hinge_loss_that_becomes_satisfied():
    model = nn.Linear(4, 1)
    optimizer = sgd(model, lr=1.0)
    x = torch.randn(10, 4)
    y = x[:, :1].sign()
    for _ in range(12):
        update(optimizer, F.relu(1 - y * model(x + 3 * y)).mean())


@healthy
def test_bias_before_batch_norm():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 1))
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, F.mse_loss(model(x), y))


@broken("zero-gradient")
def test_output_relu_dies_after_a_huge_step():
    model = nn.Linear(4, 1)
    nn.init.constant_(model.bias, 5.0)
    optimizer = sgd(model, lr=50.0)
    for x, y in batches(30):
        update(optimizer, F.mse_loss(model(0.01 * x).relu(), y.abs()))  # blame


@broken(RULE, says="every label is masked")
def test_truncation_leaves_no_label_to_count():
    model = mlp(4, 3)
    optimizer = sgd(model)
    for x, _ in batches():
        labels = torch.tensor(([-100] * 12 + [1, 2])[:10])  # blame
        shifted = F.pad(labels, (0, 1), value=-100)[1:].contiguous()
        total = F.cross_entropy(model(x), shifted, reduction="sum")
        update(optimizer, total / (labels != -100).sum())


@broken(RULE, says="all 0")
def test_inverted_padding_mask():
    model, criterion = mlp(4, 3), nn.CrossEntropyLoss(ignore_index=0)
    optimizer = sgd(model)
    for x, _ in batches():
        labels = torch.randint(1, 3, (10,))
        labels[labels != 0] = 0  # blame
        update(optimizer, criterion(model(x), labels.view(-1)))


@broken(RULE, says="all 255")
def test_every_pixel_is_void():
    model = nn.Conv2d(1, 3, 1)
    optimizer = sgd(model)
    for _ in range(6):
        labels = torch.randint(3, (2, 4, 4))
        labels = labels.masked_fill(labels < 3, 255)  # blame
        logits = model(torch.randn(2, 1, 4, 4))
        each = F.cross_entropy(logits, labels, ignore_index=255, reduction="none")
        update(optimizer, each.sum() / (labels != 255).sum().clamp(min=1))


@healthy
def test_some_batches_have_no_label():
    model = mlp(4, 3)
    optimizer = sgd(model)
    for step, (x, _) in enumerate(batches()):
        labels = torch.full((10,), -100)
        labels[: step % 3] = 1
        total = F.cross_entropy(model(x), labels, reduction="sum")
        update(optimizer, total / (labels != -100).sum())


@noted(RULE)
def test_detector_level_without_objects():
    fine, coarse = mlp(), mlp()
    optimizer = sgd(fine, coarse, lr=1e-3)
    for x, _ in batches():
        truth = torch.rand(10) + 1
        widths = 4 + torch.cat([fine(x), coarse(x)]).squeeze(1)
        guess = widths[torch.cat([truth < 3, truth >= 3])]  # blame
        update(optimizer, -(torch.minimum(guess, truth) / torch.maximum(guess, truth)).mean())


@noted(RULE)
def test_expert_runs_on_no_rows():
    experts = [mlp(), mlp()]
    optimizer = sgd(*experts)
    for x, y in batches():
        result = torch.zeros(10, 1)
        for expert, rows in zip(experts, (x[:, 0] < 9, x[:, 0] >= 9), strict=True):
            result[rows] = expert(x[rows])  # blame
        update(optimizer, F.mse_loss(result, y))


@noted(RULE)
def test_branch_that_where_never_takes():
    near, far = mlp(), mlp()
    optimizer = sgd(near, far)
    for x, y in batches():
        update(optimizer, F.mse_loss(torch.where(y < 9, near(x), far(x)), y))  # blame


@broken(RULE, says="other parts")
def test_slice_drops_a_whole_branch():
    first, second = mlp(), mlp()
    optimizer = sgd(first, second)
    for x, y in batches():
        both = torch.cat([first(x), second(x)], 1)  # blame
        update(optimizer, F.mse_loss(both[:, :1], y))


@broken(RULE, says="empty selection")
def test_no_sample_at_all_is_selected():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        update(optimizer, model(x)[y > 99].square().sum())  # blame


def adapter():
    down, up = nn.Linear(4, 2, bias=False), nn.Linear(2, 1, bias=False)
    nn.init.zeros_(up.weight)
    return down, up


def train_adapter(down, up, optimizer):
    for x, y in batches():
        up.zero_grad()
        update(optimizer, F.mse_loss(up(down(x)), y))


@broken("not-optimized", says="sets the learning rate to 0")
def test_zeros_follow_from_a_schedule_at_zero():
    down, up = adapter()
    optimizer = torch.optim.AdamW([down.weight, up.weight])
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step // 10)  # blame
    train_adapter(down, up, optimizer)


@broken("not-optimized", says="leaves out `up`")
def test_zeros_follow_from_a_factor_in_no_optimizer():
    down, up = adapter()
    train_adapter(down, up, torch.optim.Adam(down.parameters()))  # blame


@broken(RULE, says="`up` has a learning rate of 0")
def test_zeros_follow_from_one_group_at_rate_zero():
    down, up = adapter()
    groups = [{"params": [down.weight]}, {"params": [up.weight], "lr": 0.0}]
    train_adapter(down, up, torch.optim.AdamW(groups))  # blame


@healthy
def test_adapter_warms_up_from_zero():
    down, up = adapter()
    optimizer = torch.optim.AdamW([down.weight, up.weight])
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    for x, y in batches():
        update(optimizer, F.mse_loss(up(down(x)), y))
        schedule.step()


@broken(RULE, says="all zero from step 40 on")
def test_hidden_relus_die_while_the_last_bias_learns_on():
    hidden, head = nn.Linear(4, 6), nn.Linear(6, 1)
    optimizer = sgd(hidden, head)
    for step, (x, y) in enumerate(batches(150)):
        if step == 40:
            nn.init.constant_(hidden.bias, -50)
        update(optimizer, F.mse_loss(head(hidden(x).relu()), y))  # blame


@broken(RULE, says="all zero from step 10 on")
def test_a_deep_network_saturates_with_gradients_cleared_to_zero():
    first, second, head = nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 1)
    optimizer = sgd(first, second, head, lr=0.01)
    for step, (x, y) in enumerate(batches(40)):
        if step == 10:
            nn.init.constant_(second.bias, 50)
        features = F.hardtanh(second(first(x).tanh()))  # blame
        optimizer.zero_grad(set_to_none=False)
        F.mse_loss(head(features), y).backward()
        optimizer.step()


@healthy
def test_a_hinge_that_is_met_while_another_term_goes_on():
    ranker, scale = mlp(), nn.Linear(4, 1)
    optimizer = sgd(ranker, scale, lr=0.2)
    for x, y in batches(80):
        hinge = (1 - ranker(x * 0.1)).relu().mean()
        update(optimizer, hinge + F.mse_loss(scale(x), y))
    assert not ranker[0].weight.grad.any()


@healthy
def test_a_small_gate_dies_inside_a_model_that_learns():
    model, squeeze, excite = mlp(), nn.Linear(4, 1), nn.Linear(1, 1)
    optimizer = sgd(model, squeeze, excite)
    for step, (x, y) in enumerate(batches(40)):
        if step == 5:
            nn.init.constant_(squeeze.bias, -50)
        update(optimizer, F.mse_loss(model(x) * excite(squeeze(x).relu()).sigmoid(), y))


@healthy
def test_relus_that_come_back():
    hidden, head = nn.Linear(4, 6), nn.Linear(6, 1)
    optimizer = sgd(hidden, head)
    for step, (x, y) in enumerate(batches(60)):
        shift = 50 if 10 <= step < 40 else 0
        update(optimizer, F.mse_loss(head((hidden(x) - shift).relu()), y))


@broken(RULE, says="every unit is inactive")
def test_a_dead_density_also_silences_what_it_weighs():
    field = mlp(3, 4)
    nn.init.constant_(field[2].bias, -3.0)
    optimizer = sgd(field)
    for points in torch.rand(6, 5, 8, 3):
        raw = field(points)
        density = raw[..., 3].relu()  # blame
        opacity = 1 - (-density).exp()
        share = opacity * (1 - opacity + 1e-10).cumprod(-1)
        pixel = (share.unsqueeze(-1) * raw[..., :3].sigmoid()).sum(1)
        update(optimizer, (pixel - 0.5).square().mean())


@broken(RULE, says="`gate` and `model`")
def test_a_clamped_gate_also_silences_the_other_factor_of_a_matrix_product():
    gate, model = mlp(4, 10), mlp()
    optimizer = sgd(gate, model)
    for x, y in batches():
        mix = (gate(x) - 9).clamp(min=0)  # blame
        update(optimizer, F.mse_loss(mix @ model(x), y))


def test_two_branches_that_are_silenced_apart_are_two_findings():
    def form():
        first, second = mlp(), mlp()
        optimizer = sgd(first, second)
        for x, y in batches():
            dead = (first(x) - 9).relu()
            masked = second(x) * torch.zeros(10, 1)
            update(optimizer, F.mse_loss(dead + masked, y))

    assert [finding.rule for finding in observe(form).faults] == [RULE, RULE]
