"""Medians, ranges and suggested weights, against figures from `autograd.grad` at every step."""

import contextlib
import statistics

import pytest
import torch
from torch import nn

import gradlab
from gradlab._views.attribution import attribution_json, attribution_text


def flat(loss, module):
    grads = torch.autograd.grad(loss, [*module.parameters()], retain_graph=True)
    return torch.cat([grad.flatten() for grad in grads])


def text_of(trace):
    return " ".join(attribution_text(trace._record).plain.split())


def three_tasks(weights, watched, steps=100):
    """The trace, or else each step's shares of the trunk's gradient."""
    torch.manual_seed(0)
    trunk = nn.Sequential(nn.Linear(8, 16), nn.Tanh())
    heads = nn.ModuleList(nn.Linear(16, 2) for _ in range(3))
    optimizer = torch.optim.Adam([*trunk.parameters(), *heads.parameters()], lr=1e-3)
    maps, shares = torch.randn(3, 8, 2), []
    watch = gradlab.watch(attribute=True) if watched else contextlib.nullcontext()
    with watch as trace:
        for _ in range(steps):
            x = torch.randn(256, 8)
            features = trunk(x)
            depth = (heads[0](features) - 30 * x @ maps[0]).square().mean()
            edges = (heads[1](features) - x @ maps[1]).abs().mean()
            label = nn.functional.cross_entropy(heads[2](features), (x @ maps[2]).argmax(1))
            if not watched:
                terms = zip(weights, (depth, edges, label), strict=True)
                norms = torch.stack([w * flat(term, trunk).norm() for w, term in terms])
                shares.append((norms / norms.sum()).tolist())
            optimizer.zero_grad()
            (weights[0] * depth + weights[1] * edges + weights[2] * label).backward()
            optimizer.step()
    return trace if watched else [statistics.median(each) for each in zip(*shares, strict=True)]


def test_the_suggested_weights_equalize_the_shares():
    weights = [1.0, 0.5, 2.0]
    trace = three_tasks(weights, watched=True)
    found = attribution_json(trace._record)["weights"]
    assert [(w["loss"], w["weight"]) for w in found] == [("depth", 1), ("edges", 0.5), ("label", 2)]
    before = three_tasks(weights, watched=False)
    assert before[0] > 0.9
    assert [w["run_share"]["median"] for w in found] == pytest.approx(before, abs=0.02)
    after = three_tasks([w["suggested"] for w in found], watched=False)
    assert after == pytest.approx([1 / 3] * 3, abs=0.05)
    text = text_of(trace)
    assert "one loss alone pushes each: `heads.0`, `heads.1` and `heads.2`" in text
    assert "equalize their pull on `trunk`" in text


@pytest.mark.parametrize("opposed", [range(20), range(20, 200)], ids=["at first", "afterwards"])
def test_the_crowded_first_samples_do_not_decide(opposed):
    model = nn.Linear(2, 1, bias=False)
    optimizer, cosines = torch.optim.SGD(model.parameters(), lr=1e-3), []
    with gradlab.watch(model=model, attribute=True) as trace:
        for step in range(200):
            other = torch.tensor([-1.0 if step in opposed else 1.0, 1.0])
            one, two = model(torch.tensor([1.0, 0.0])).sum(), model(other).sum()
            cosines.append((other[0] / other.norm()).item())
            optimizer.zero_grad()
            (one + two).backward()
            optimizer.step()
    result = attribution_json(trace._record)
    assert statistics.median(result["samples"]) < 20
    figure = result["cosines"][0]["run_cosine"]
    expected = [statistics.median(cosines), min(cosines), max(cosines)]
    assert [figure[key] for key in ("median", "low", "high")] == pytest.approx(expected)
    assert f"one with two {expected[0]:+.2f} (-0.71 to +0.71)" in text_of(trace)
    assert bool(trace.findings(select="loss-conflict")) == (expected[0] < 0)


def test_the_worst_pair_comes_first_and_the_rest_are_counted():
    model = nn.Linear(4, 1, bias=False)
    with gradlab.watch(model=model, attribute=True) as trace:
        a, b, c = (model(x).sum() for x in torch.eye(4)[:3])
        up = model(torch.eye(4)[3]).sum()
        down = model(-torch.eye(4)[3]).sum()
        (a + b + c + up + down).backward()
    text = text_of(trace)
    assert "median (and range) up with down -1.00" in text
    assert "and 4 more pairs, with no median below +0.00" in text


def test_a_varying_weight_gets_a_factor_and_a_term_with_no_pull_is_named():
    model, head = nn.Linear(2, 1, bias=False), nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=1e-3)
    with gradlab.watch(attribute=True) as trace:
        for beta in (1.0, 2.0, 3.0):
            fit = model(torch.tensor([4.0, 0.0])).sum()
            size = model(torch.tensor([0.0, 1.0])).sum()
            probe = head(torch.ones(2)).sum()
            optimizer.zero_grad()
            (fit + beta * size + probe).backward()
            optimizer.step()
    text = text_of(trace)
    assert "size 2 33% - 2 times as much" in text
    assert "with no pull there: `probe`" in text


def test_losses_that_share_nothing_get_one_line():
    first, second = nn.Linear(2, 1), nn.Linear(2, 1)
    with gradlab.watch(attribute=True) as trace:
        a, b = first(torch.ones(2)).sum(), second(torch.ones(2)).sum()
        (a + b).backward()
    assert text_of(trace) == "attribution: no step applied two losses to one parameter"
    assert attribution_json(trace._record)["weights"] == []
