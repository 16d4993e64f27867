"""not-learning: a flat or climbing loss, but only with a cause that the updates show."""

import torch
from harness import broken, mlp, sgd, update, without_note
from torch import nn
from torch.nn.functional import cross_entropy

import gradlab

RULE = "not-learning"


def classify(model):
    x = torch.randn(32, 4)
    return cross_entropy(model(x), x.argmax(1))


@broken(RULE, says="too small")
def test_a_tiny_rate_in_a_thinned_run():
    model = mlp(outputs=4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-8)  # blame
    for _ in range(300):
        update(optimizer, classify(model))


@broken(RULE, says="gets worse, and the learning rate is too large")
def test_a_rate_that_wipes_out_the_weights():
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=10)  # blame
    for _ in range(50):
        update(optimizer, classify(model))


@broken(RULE, says="clipping leaves almost no gradient")
def test_clipped_to_nothing():
    optimizer = sgd(model := mlp(outputs=4))
    for _ in range(50):
        optimizer.zero_grad()
        classify(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-5)  # blame
        optimizer.step()


@without_note(RULE)
def test_random_labels_under_a_sound_rate():
    optimizer = sgd(model := mlp(outputs=4))
    for _ in range(50):
        update(optimizer, cross_entropy(model(torch.randn(32, 4)), torch.randint(4, (32,))))


@without_note(RULE)
def test_the_start_of_a_long_warm_up():
    optimizer = sgd(model := mlp(outputs=4))
    for step in range(50):
        optimizer.param_groups[0]["lr"] = 1e-7 * step
        update(optimizer, classify(model))


@without_note(RULE)
def test_a_slow_backbone_beside_a_head_that_trains():
    model = mlp(outputs=4)
    slow, fast = sgd(model[0], lr=1e-6), sgd(model[2], lr=1e-4)
    for _ in range(50):
        slow.zero_grad()
        update(fast, classify(model))
        slow.step()


def test_a_diverging_run_is_still_reported_selected_and_silenced_as_exploding_gradient():
    torch.manual_seed(0)
    x, model = torch.randn(16, 4), nn.Linear(4, 1)
    with gradlab.watch() as trace:
        optimizer = sgd(model, lr=0.8)
        for _ in range(50):
            update(optimizer, model(x).square().mean())
    name = "exploding-gradient"
    assert [finding.rule for finding in trace.findings()] == [name]
    assert [finding.rule for finding in trace.findings(select=name)] == [name]
    assert not trace.findings(ignore=name)
