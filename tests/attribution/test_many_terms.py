"""Losses of many terms: the figures against `autograd.grad`, and the work that they take."""

import itertools

import pytest
import torch
from torch import nn

import gradlab
from gradlab._experiments.attribution import replay


def flat(loss, module):
    grads = torch.autograd.grad(loss, [*module.parameters()], retain_graph=True)
    return torch.cat([grad.flatten() for grad in grads]).double()


def unrolled(cell, length):
    """The error at each time step, and a penalty on the last state."""
    state, errors = torch.zeros(4, 3), []
    for frame in torch.randn(length, 4, 2):
        state = cell(frame, state)
        error = (state - frame[:, :1]).square().mean()
        errors.append(error)
    size = state.abs().mean()
    return errors, size


def test_time_steps_are_one_term_with_the_gradient_of_their_sum():
    torch.manual_seed(0)
    cell, expected = nn.GRUCell(2, 3), []
    optimizer = torch.optim.SGD(cell.parameters(), lr=0)
    for length in (5, 7, 2, 30):
        torch.manual_seed(length)
        errors, size = unrolled(cell, length)
        expected.append((flat(sum(errors), cell), flat(size, cell)))
    with gradlab.watch(cell=cell, attribute=True) as trace:
        for length in (5, 7, 2, 30):
            torch.manual_seed(length)
            errors, size = unrolled(cell, length)
            optimizer.zero_grad()
            (sum(errors) + size).backward()
            optimizer.step()
    for step, (first, second) in enumerate(expected):
        result = trace.attribution(step)
        (name,) = set(result.losses) - {"size"}
        assert result.norm(name) == pytest.approx(first.norm().item(), rel=1e-4)
        cosine = torch.cosine_similarity(first, second, 0).item()
        assert result.cosine(name, "size") == pytest.approx(cosine, abs=1e-4)


def test_the_nodes_that_are_replayed_grow_with_the_length_and_no_faster(monkeypatch):
    calls, derivative = [], replay._derivative
    monkeypatch.setattr(replay, "_derivative", lambda *args: calls.append(1) or derivative(*args))

    def replayed(length):
        calls.clear()
        with gradlab.watch(attribute=True) as trace:
            errors, size = unrolled(nn.GRUCell(2, 3), length)
            (sum(errors) + size).backward()
        assert len(trace.attribution().losses) == 2
        return len(calls)

    assert replayed(50) <= 12 * replayed(5)


@pytest.mark.parametrize("scale", [1.0, 1e-25, 1e25])
def test_a_loop_over_heads_gives_a_term_for_each(scale):
    """At the extreme scales, the products are out of float32's range."""
    torch.manual_seed(0)
    trunk, heads = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 1) for _ in range(5))
    x = torch.randn(8, 4)

    def forward():
        features = trunk(x)
        return [(scale * head(features).square()).mean() for head in heads]

    grads = [flat(loss, trunk) for loss in forward()]
    with gradlab.watch(trunk=trunk, heads=heads, attribute=True) as trace:
        losses = forward()
        sum(losses).backward()
    result = trace.attribution()
    by_name = dict(zip(result.losses, grads, strict=True))
    for name, grad in by_name.items():
        assert result.norm(name, "trunk") == pytest.approx(grad.norm().item(), rel=1e-4, abs=0)
    for (a, first), (b, second) in itertools.combinations(by_name.items(), 2):
        cosine = (first @ second / first.norm() / second.norm()).item()
        assert result.cosine(a, b, "trunk") == pytest.approx(cosine, abs=1e-4)
