"""A term goes by the name that the outermost code has for it, however a helper builds it."""

# ruff: noqa: RUF059  (variables that are only there to give names)

# ruff: noqa: RUF059  (variables that are only there to give names)

from collections import namedtuple

import pytest
import torch
from torch import nn

import gradlab
from gradlab._analysis.vitals import vitals
from gradlab.testing import assert_isolated, assert_reaches

X = torch.linspace(-1, 1, 6).reshape(3, 2)


def columns(trace):
    return {cell["loss"]: cell["weight"] for cell in trace.routes()}


def reached(trace):
    return {(c["loss"], c["module"]) for c in trace.routes() if c["status"] == "reached"}


def adds_in_place(bank):
    acc = 0
    for critic in bank:
        real, fake = critic(X).square().mean(), critic(-X).abs().mean()
        acc += real + fake
    return acc


def rescales(bank):
    acc = 0
    for critic in bank:
        error = critic(X).square().mean()
        acc = 0.5 * acc + error
    return acc * 2


def decays(bank):
    acc = 0
    for critic in bank:
        error = critic(X).square().mean()
        acc = 0.5 * acc + error
    return acc


def stacks(bank):
    errors = torch.stack([critic(X).square().mean() for critic in bank])
    return errors.mean()


def fills_a_dict(bank):
    parts = {"real": bank[0](X).norm(), "fake": bank[1](X).norm()}
    return sum(parts.values())


def nests(bank):
    first, second = adds_in_place(bank[:1]), rescales(bank[1:])
    loss = first - second
    return loss


class Criterion(nn.Module):
    def forward(self, bank):
        real, fake = bank[0](X).norm(), bank[1](X).norm()
        return real + 0.1 * fake


def also_lists(bank):
    total, parts = 0, []
    for critic in bank:
        part = critic(X).square().mean()
        parts.append(part)
        total += part
    return total, parts


def passes_a_tuple_on(bank):
    return also_lists(bank)


def banks():
    return [nn.ModuleList(nn.Linear(2, 1) for _ in range(2)) for _ in range(2)]


def assert_two_terms(step, returns):
    """With `returns`, no variable is left at the backward pass, as after a `training_step`."""
    a, b = banks()
    with gradlab.watch(a=a, b=b) as trace:
        loss = step(a, b, (lambda total: total) if returns else torch.Tensor.backward)
        if returns:
            loss.backward()
    assert columns(trace) == {"fool": 1, "match": 3}
    assert reached(trace) == {("fool", "a"), ("match", "b")}


@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.parametrize(
    "helper", [adds_in_place, rescales, decays, stacks, fills_a_dict, nests, Criterion()]
)
def test_a_helpers_locals_do_not_replace_the_callers_names(helper, returns):
    def by_variables(a, b, finish):
        fool = helper(a)
        match = helper(b) if b else None
        return finish(fool + 3 * match)

    def by_keys(a, b, finish):
        losses = {"fool": helper(a), "match": helper(b)}
        return finish(sum({"fool": 1, "match": 3}[name] * x for name, x in losses.items()))

    assert_two_terms(by_variables, returns)
    assert_two_terms(by_keys, returns)


@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.parametrize("helper", [also_lists, passes_a_tuple_on])
def test_a_term_that_comes_in_a_tuple(helper, returns):
    def step(a, b, finish):
        fool, fool_parts = helper(a)
        match, _ = helper(b)
        return finish(fool + 3 * match)

    assert_two_terms(step, returns)


def elbo(a):
    recon, kl = a[0](X).norm(), a[1](X).norm()
    return recon + 0.1 * kl, recon, kl


def test_parts_that_the_caller_names_too_stay_apart():
    def step(a, b):
        vae, fit, divergence = elbo(a)
        prior = b[0](X).norm()
        return vae + prior

    a, b = banks()
    with gradlab.watch() as trace:
        step(a, b).backward()
    assert columns(trace) == pytest.approx({"fit": 1, "divergence": 0.1, "prior": 1})


def test_a_helpers_names_serve_where_the_caller_has_only_the_total():
    a, _ = banks()
    with gradlab.watch() as trace:
        whole, *_ = elbo(a)
        loss = whole / 4
        loss.backward()
    assert columns(trace) == pytest.approx({"recon": 0.25, "kl": 0.025})


def test_a_name_inside_a_term_can_still_be_asserted_on():
    a, b = banks()
    with gradlab.watch(a=a) as trace:
        vae, _, _ = elbo(a)
        prior = b[0](X).norm()
        (vae + prior).backward()
    assert columns(trace) == {"vae": 1, "prior": 1}
    assert_reaches("kl", "a.1", trace=trace)
    assert_isolated("kl", "a.0", trace=trace)


def ranking(scores):
    loss = -(scores.diag() - scores.logsumexp(1)).mean()
    return loss


def negated(scores):
    return -scores.log_softmax(1).diag().mean()


def difference(scores):
    return 0.5 * (scores.logsumexp(1).mean() - scores.diag().mean())


@pytest.mark.parametrize("rank", [ranking, negated, difference])
def test_a_term_with_no_name_is_the_whole_call_and_no_fragment(rank):
    def nested(out):
        loss = 0.0
        for size in (4, 3, 2):
            loss = loss + 2 * rank(out[:, :size])
        return loss

    net = nn.Linear(2, 4)
    with gradlab.watch() as trace:
        loss = nested(net(X)[:2])
        loss.backward()
    assert columns(trace) == {"rank(out[:, :size])": 2}


@pytest.mark.parametrize("helper", [adds_in_place, stacks, nests])
def test_nameless_calls_of_one_helper_are_told_apart_by_their_code(helper):
    a, b = banks()
    with gradlab.watch() as trace:
        whole = helper(a) + 3 * helper(b)
        whole.backward()
    assert columns(trace) == {"helper(a)": 1, "helper(b)": 3}


def test_a_loops_names_serve_where_their_sum_is_the_total():
    a, b = banks()
    with gradlab.watch() as trace:
        total = 0
        for _ in range(3):
            fool = rescales(a)
            match = rescales(b)
            total += fool + 3 * match
        total.backward()
    assert columns(trace) == {"fool": 1, "match": 3}


def test_a_loops_local_does_not_replace_the_name_of_its_sum():
    a, b = banks()
    with gradlab.watch() as trace:
        objectness = 0
        for balance, layer in enumerate(a, 1):
            error = layer(X).norm()
            objectness += balance * error
        box = b[0](X).norm()
        (box + 2 * objectness).backward()
    assert columns(trace) == {"box": 1, "objectness": 2}


def test_terms_from_a_returned_list_and_a_named_tuple():
    def pair(bank):
        first, second = bank[0](X).norm(), bank[1](X).norm()
        return [first, second]

    def step(bank):
        fit, prior = pair(bank)
        return fit + prior

    a, b = banks()
    with gradlab.watch() as trace:
        out = namedtuple("Losses", "recon kl")(*pair(b))
        (step(a) + out.recon + out.kl).backward()
    assert {*columns(trace)} == {"fit", "prior", "out.recon", "out.kl"}


def test_a_list_beats_the_local_of_the_helper_that_filled_it():
    a, _ = banks()
    with gradlab.watch() as trace:
        loss, per_critic = also_lists(a)
        loss.backward()
    assert columns(trace) == {"per_critic[0]": 1, "per_critic[1]": 1}


class Objective(nn.Module):
    def __init__(self, noise, model):
        super().__init__()
        self.noise, self.model = noise, model

    def forward(self, prediction):
        return self.noise(prediction).square().mean()


def test_a_model_is_not_named_after_the_loss_object_that_holds_it():
    model, noise = nn.Linear(2, 1), nn.Linear(1, 1)
    objective = Objective(noise, model)
    with gradlab.watch() as trace:
        loss = objective(model(X))
        loss.backward()
    assert reached(trace) == {("loss", "model"), ("loss", "noise")}


def test_parts_that_only_their_model_calls_go_by_the_model():
    encoder, decoder = nn.Linear(2, 1), nn.Linear(1, 1)
    model = nn.Sequential(encoder, decoder)
    with gradlab.watch() as trace:
        loss = model(X).norm()
        loss.backward()
    assert reached(trace) == {("loss", "model")}


class LineSearch(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self, closure):
        closure = torch.enable_grad()(closure)
        closure()
        self.move()
        self.probe(lambda: closure())
        return closure()

    def probe(self, evaluate):
        evaluate()
        self.move()

    @torch.no_grad()
    def move(self):
        for param in self.param_groups[0]["params"]:
            param -= 0.1 * param.grad


def test_a_closure_is_one_loss_wherever_its_optimizer_calls_it():
    net, values = nn.Linear(2, 1), []
    optimizer = LineSearch(net.parameters())

    def closure():
        optimizer.zero_grad()
        objective = net(X).square().mean()
        objective.backward()
        values.append(objective.item())
        return objective

    with gradlab.watch() as trace:
        for _ in range(4):
            optimizer.step(closure)
    [loss] = vitals(trace._record).losses
    assert (loss.name, loss.passes) == ("objective", 12)
    assert (loss.first, loss.last) == pytest.approx((values[0], values[-1]))
    assert not trace.findings()
