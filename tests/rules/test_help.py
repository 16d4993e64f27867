"""The advice fits the mistake, where one rule covers several."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_clean, assert_found, batches, mlp, observe, sgd, update
from torch.distributions import Bernoulli, Categorical, Laplace, Normal

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


def train_through(bottleneck):
    encoder, decoder = mlp(4, 2), mlp(2, 4)
    optimizer = sgd(encoder, decoder)
    for x, _ in batches():
        update(optimizer, F.mse_loss(decoder(bottleneck(encoder(x))), x))


HUGE = torch.tensor(3e38)


@torch.no_grad()
def sample_under_no_grad(h):
    return Normal(h, 1).rsample()


@pytest.mark.parametrize(
    ("bottleneck", "rule", "advice"),
    [
        (lambda h: Normal(h, 1).sample(), "graph-cut", "rsample()"),
        (lambda h: Laplace(h, 1).sample(), "graph-cut", "rsample()"),
        (lambda h: Bernoulli(logits=h).sample(), "graph-cut", "log_prob"),
        (lambda h: torch.eye(2)[Categorical(logits=h).sample()], "graph-cut", "gumbel_softmax"),
        (sample_under_no_grad, "graph-cut", "with grad enabled"),
        (lambda h: h.detach(), "graph-cut", "no `detach`"),
        (lambda h: torch.normal(h, 1.0), "zero-gradient", "rsample()"),
        (lambda h: h.sigmoid().bernoulli(), "zero-gradient", "log_prob"),
        (lambda h: h / (h[:1].std(0) + 1e-8), "non-finite", "a single value"),
        (lambda h: h + h[:1].var(0), "non-finite", "a single value"),
        (lambda h: h + h[h > 99].mean(), "non-finite", "no values"),
        (lambda h: h + (h - h).sqrt(), "non-finite", "epsilon inside"),
    ],
)
def test_bottleneck(bottleneck, rule, advice):
    outcome = observe(lambda: train_through(bottleneck))
    assert_found(outcome, rule)
    assert advice in outcome.faults[0].help


def test_rsample_is_clean():
    assert_clean(observe(lambda: train_through(lambda h: Normal(h, 1).rsample())))


def train_with_penalty(weights_of):
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches():
        penalty = sum(weight.square().sum() for weight in weights_of(model))
        update(optimizer, F.mse_loss(model(x), y) + 0.01 * penalty)


def test_penalty_from_the_state_dict():
    outcome = observe(lambda: train_with_penalty(lambda model: model.state_dict().values()))
    assert_found(outcome, "graph-cut")
    assert "`state_dict()`" in outcome.faults[0].help
    assert_clean(observe(lambda: train_with_penalty(lambda model: model.parameters())))


@pytest.mark.parametrize(
    ("operation", "advice"),
    [
        (lambda h: (h - h).log(), "keep the argument positive"),
        (lambda h: torch.log2(h - h), "keep the argument positive"),
        (lambda h: torch.special.expm1(h + 1e3), "clamp the exponent"),
        # Their names contain "log" and "norm", and they need neither's advice.
        (lambda h: F.binary_cross_entropy_with_logits(h - 9, torch.ones(10, 2), HUGE), "inputs"),
        (lambda h: F.layer_norm(h - h, (2,), eps=0), "inputs"),
    ],
)
def test_advice_on_a_nan_goes_by_the_whole_name_of_the_function(operation, advice):
    outcome = observe(lambda: train_through(lambda h: h + operation(h)))
    assert_found(outcome, "non-finite")
    assert advice in outcome.faults[0].help
