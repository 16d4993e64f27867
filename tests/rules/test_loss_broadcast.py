"""Shapes that broadcast by accident on the way to a loss."""

import pytest
import torch
import torch.nn.functional as F
from harness import batches, broken, healthy, mlp, observe, sgd, update
from torch import nn

RULE = "loss-broadcast"


@broken(RULE)
def test_sample_weights_as_a_column():
    model = mlp(4, 3)
    optimizer = sgd(model)
    for x, y in batches():
        each = F.cross_entropy(model(x), torch.randint(3, (10,)), reduction="none")
        weighted = each * y.abs()  # blame
        update(optimizer, weighted.mean())


@broken(RULE)
def test_td_target_crosses_rewards_and_values():
    q, target_q = mlp(), mlp()
    optimizer = sgd(q)
    for state, _ in batches():
        reward = torch.randn(10)
        with torch.no_grad():
            target = reward + 0.9 * target_q(state + 1)  # blame
        error = q(state) - target
        update(optimizer, error.square().mean())


@pytest.mark.filterwarnings("ignore:Using a target size")
@broken(RULE)
def test_criterion_module_with_a_squeezed_output():
    model, criterion = mlp(), nn.SmoothL1Loss()
    optimizer = sgd(model)
    for x, y in batches():
        prediction = model(x).squeeze()  # blame
        loss = criterion(prediction, y)  # blame
        update(optimizer, loss)


@broken(RULE)
def test_dice_mask_without_a_channel():
    def dice(probs, mask):
        overlap = (probs * mask).sum()  # blame
        return 1 - 2 * overlap / (probs.sum() + mask.sum())

    model = nn.Conv2d(2, 1, 3, padding=1)
    optimizer = sgd(model)
    for _ in range(8):
        images = torch.randn(3, 2, 5, 5)
        loss = dice(model(images).sigmoid(), (images[:, 0] > 0).float())  # blame
        update(optimizer, loss)


@healthy
def test_pairwise_ranking_loss():
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        scores, relevance = model(x).squeeze(1), y.squeeze(1)
        better = relevance[:, None] > relevance[None, :]
        update(optimizer, (F.softplus(scores[None, :] - scores[:, None]) * better).mean())


@healthy
def test_quantile_regression():
    model, levels = mlp(4, 3), torch.tensor([0.1, 0.5, 0.9])
    optimizer = sgd(model)
    for x, y in batches():
        error = y - model(x)
        update(optimizer, torch.maximum(levels * error, (levels - 1) * error).mean())


@healthy
def test_as_many_classes_as_samples():
    model, class_weights = mlp(4, 10), torch.rand(10)
    optimizer = sgd(model)
    for x, y in batches(outputs=10):
        logits = model(x)
        log_probs = logits - logits.logsumexp(1, keepdim=True)
        update(optimizer, -(log_probs * y.softmax(1) * class_weights).mean())


@healthy
def test_squared_distances_by_expansion():
    model = mlp(4, 3)
    optimizer = sgd(model)
    for x, _ in batches():
        z = model(x)
        norms = z.square().sum(1)
        distances = norms.unsqueeze(1) + norms - 2 * z @ z.T
        update(optimizer, (-distances).exp().mean())


def train_on(combine):
    model = mlp()
    optimizer = sgd(model)
    for x, _ in batches(3):
        output = model(x)
        column, vector = F.softplus(-output), (output * x).square().sum(1)
        update(optimizer, combine(column, vector))


def has_the_right_mean(combine):
    column, vector = torch.rand(10, 1), torch.rand(10)
    return torch.allclose(combine(column, vector), combine(column.squeeze(1), vector), atol=1e-6)


@pytest.mark.parametrize(
    ("combine", "right"),
    [
        (lambda a, b: (a + b).mean(), True),
        (lambda a, b: (-(0.5 * (a - b)) / 3 + 1).mean(), True),
        (lambda a, b: torch.mean(torch.add(b, a, alpha=2) + b), True),
        (lambda a, b: (a + b).sum(), False),
        (lambda a, b: (a * b).mean(), False),
        (lambda a, b: ((a + b) * b.detach()).mean(), False),
        (lambda a, b: (1 / (a + b)).mean(), False),
        (lambda a, b: (a - b).abs().mean(), False),
    ],
)
def test_a_crossed_sum_is_a_fault_only_if_it_changes_the_loss(combine, right):
    assert has_the_right_mean(combine) == right
    outcome = observe(lambda: train_on(combine))
    assert RULE in outcome.checked
    assert [finding.rule for finding in outcome.faults] == [RULE] * (not right)
