"""loss-spike: the first step that leaves its range, and the batch that it was given."""

import itertools

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from harness import broken, mlp, observe, sgd, update, without_note
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

RULE = "loss-spike"


def readings(bad=651):
    x = torch.randn(800, 4)
    y = x.sum(1, keepdim=True)
    y[bad] = 500
    return TensorDataset(x, y)


def in_windows(loader):
    """As a trainer does that counts the tokens of a whole window first."""
    batches = iter(loader)
    while window := [*itertools.islice(batches, 3)]:
        yield from window


LOADERS = {
    "shuffled": lambda data: DataLoader(data, 8, sampler=[*range(200, 800, 2), *range(1, 800, 2)]),
    "subset": lambda data: DataLoader(Subset(data, range(100, 800)), 8),
    "workers": lambda data: DataLoader(data, 8, num_workers=2),
    "one ahead": lambda data: prepare_data_loader(
        DataLoader(data, 8), num_processes=1, process_index=0
    ),
    "windows": lambda data: in_windows(DataLoader(data, 8)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_step_and_the_sample_are_named_in_a_steady_step(kind, fresh_accelerate):
    def form():
        optimizer, held_out = sgd(model := mlp(), lr=0.01), DataLoader(torch.randn(4, 4), 2)
        for step, (x, y) in enumerate(LOADERS[kind](readings())):
            if step % 9 == 0:
                with torch.no_grad():
                    model(next(iter(held_out)))
            if y.max() == 500:
                expected = step, int(y.argmax())
            update(optimizer, (model(x.clone()) - y).square().mean())
        return expected

    outcome = observe(form)
    (step, row), [finding] = outcome.result, outcome.findings
    assert (finding.rule, finding.step) == (RULE, step)
    assert f"sample 651 (row {row}) has 500 in `batch[1]`" in outcome.text(RULE)
    assert not next(e for e in outcome.record.events if getattr(e, "spike", None)).roots


def test_no_sample_is_named_where_batches_are_used_in_no_fixed_order():
    def form():
        optimizer, batches = sgd(model := mlp(), lr=0.01), [*DataLoader(readings(13), 8)]
        for x, y in reversed(batches):
            update(optimizer, (model(x) - y).square().mean())

    text = observe(form).text(RULE)
    assert "row 5 has 500 in `y`" in text and "sample" not in text


@broken(RULE, says="row 3 has 9000 in `x`")
def test_a_bad_input_with_no_loader():
    optimizer, table = sgd(model := nn.Linear(4, 1), lr=1e-7), torch.randn(8, 4)
    table[0] = 1e6  # stands out more, and is no part of the batch
    for step in range(40):
        x = torch.randn(8, 4)
        if step == 39:
            x[3, 1] = 9000
        optimizer.zero_grad()
        (model(x) - 1).abs().mean().backward()  # blame
        optimizer.step()


@broken(RULE, says="the gradient norm of")
def test_only_the_gradient_spikes():
    optimizer = sgd(model := nn.Linear(4, 1), lr=1e-4)
    for step in range(35):
        output = model(torch.randn(8, 4))
        distance = output - output.detach() + (1e-5 if step == 30 else 1.0)
        optimizer.zero_grad()
        distance.sqrt().mean().backward()  # blame
        optimizer.step()


def test_a_later_nan_points_back_to_a_spike_that_thinning_kept():
    def form():
        optimizer = sgd(model := mlp(), lr=0.01)
        for step in range(400):
            x = torch.randn(8, 4)
            y = x[:, :1] + {151: 100, 390: torch.nan}.get(step, 0)
            update(optimizer, (model(x) - y).square().mean())

    outcome = observe(form)
    assert "the loss spiked in step 151" in outcome.text("non-finite")
    assert "row 0 has nan in `y`" in outcome.text("non-finite")
    assert "in step 151" in outcome.text(RULE)


@without_note(RULE)
def test_a_new_model_starts_high_again():
    for _ in range(2):
        optimizer = sgd(model := nn.Linear(4, 1), lr=0.2)
        for x in torch.randn(300, 8, 4):
            update(optimizer, (model(x) - x[:, :1]).square().mean())


@without_note(RULE)
def test_a_policy_gradient_with_skewed_returns():
    optimizer = sgd(policy := mlp(outputs=3), lr=0.01)
    for _ in range(300):
        choice = torch.distributions.Categorical(logits=policy(torch.randn(4, 4)))
        returns = torch.empty(4).exponential_() * 10
        update(optimizer, -(choice.log_prob(choice.sample()) * returns).mean())


def test_a_gan_draws_no_note():
    def form():
        generator, critic = mlp(outputs=4), mlp()
        first, second = (torch.optim.Adam(m.parameters(), 0.02) for m in (critic, generator))
        for _ in range(300):
            fake, real = generator(torch.randn(16, 4)), torch.randn(16, 4) + 3
            softplus = nn.functional.softplus
            update(first, (softplus(critic(fake.detach())) + softplus(-critic(real))).mean())
            update(second, softplus(-critic(fake)).mean())

    outcome = observe(form)
    assert {RULE, "not-learning"} <= outcome.checked - set(outcome.notes), repr(outcome)
