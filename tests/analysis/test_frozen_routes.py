"""A module that shapes a loss while it is frozen is `frozen`, in every view."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlab
from gradlab._analysis.route_table import route_table
from gradlab._views.report.losses import heat_map
from gradlab._views.routes import routes_text
from gradlab.testing import assert_isolated, assert_reaches

X = torch.linspace(-1, 1, 6).reshape(3, 2)


def cells(trace):
    return {(cell["loss"], cell["module"]): cell["status"] for cell in trace.routes()}


@pytest.fixture
def in_turn():
    maker, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    with gradlab.watch() as trace:
        for _ in range(2):
            maker.requires_grad_(True), critic.requires_grad_(False)
            fooling = -critic(maker(X)).mean()
            fooling.backward()
            maker.requires_grad_(False), critic.requires_grad_(True)
            on_fake = critic(maker(X)).mean()
            on_fake.backward()
    return trace


def test_models_frozen_in_turn_are_frozen_in_every_view(in_turn, tmp_path):
    in_turn.save(tmp_path / "trace.json")
    trace = gradlab.load(tmp_path / "trace.json")
    record = trace._record
    assert [(c["status"], c["frozen"]) for c in trace.routes()] == [
        ("reached", False),
        ("frozen", True),
        ("frozen", True),
        ("reached", False),
    ]
    assert "maker reached frozen critic frozen reached" in " ".join(
        routes_text(record, tmp_path).plain.split()
    )
    rows = heat_map(record, route_table(record), Path()).rows
    assert [cell.status for cell in rows[0].cells] == ["reached", "frozen"]
    assert "`on_fake` sends it no gradient, as it is frozen" in trace.why("maker")
    assert_isolated("on_fake", "maker", trace=trace)
    with pytest.raises(AssertionError, match="frozen: `requires_grad` was False"):
        assert_reaches("on_fake", "maker", trace=trace)


def test_a_trace_without_the_evidence_calls_nothing_unused_that_may_be_frozen(in_turn):
    record = in_turn._record
    record.evidence.remove("frozen")
    for node in record.nodes.values():
        node.frozen = ()
    assert list(cells(in_turn).values()) == ["reached", "not reached", "not reached", "reached"]
    assert "does not depend" not in in_turn.why("maker")
    assert "was not recorded" in " ".join(routes_text(record, Path()).plain.split())


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, guess, weight):
        return (guess * weight.sum()).sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(3, 2), None


def under_no_grad(teacher, guess):
    with torch.no_grad():
        target = teacher(X)
    return F.mse_loss(guess, target)


def into_a_buffer(teacher, guess):
    targets = torch.zeros(2, 3, 2)
    targets[0].copy_(teacher(X))
    return F.mse_loss(guess, targets.sum(0))


def overwritten(teacher, guess):
    target = teacher(X)
    target.copy_(X)
    return F.mse_loss(guess, target)


def only_evaluated(teacher, guess):
    print(teacher(X).mean().item())
    return F.mse_loss(guess, X * 0.5)


USES = {
    "as a target": lambda teacher, guess: F.mse_loss(guess, teacher(X)),
    "under no_grad": under_no_grad,
    "functionally": lambda teacher, guess: F.linear(guess, teacher.weight).norm(),
    "behind a cut": lambda teacher, guess: F.mse_loss(guess, teacher(guess).detach()),
    "through a leaf": lambda teacher, guess: F.mse_loss(guess, teacher(X).requires_grad_()),
    "through a buffer": into_a_buffer,
    "through a number": lambda teacher, guess: (guess - teacher(X).norm().item()).norm(),
    "through NumPy": lambda teacher, guess: guess.dist(torch.from_numpy(teacher(X).numpy() + 1)),
    "in a custom Function": lambda teacher, guess: Opaque.apply(guess, teacher.weight),
    "for its shape": lambda teacher, guess: F.mse_loss(guess, torch.ones_like(teacher(X))),
    "overwritten": overwritten,
    "only evaluated": only_evaluated,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_frozen_is_told_from_unused_as_by_perturbing(use):
    student, teacher = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)
    with gradlab.watch(student=student, teacher=teacher) as trace:
        guess = student(X)
        fit, size = use(teacher, guess), guess.norm()
        (fit + size).backward()
    teacher.weight += 1
    expected = "unused" if torch.equal(fit, use(teacher, guess)) else "frozen"
    assert cells(trace) == {
        ("fit", "student"): "reached",
        ("size", "student"): "reached",
        ("fit", "teacher"): expected,
        ("size", "teacher"): "unused",
    }
    assert [cell["frozen"] for cell in trace.routes()] == [False, False, True, True]


def test_a_frozen_model_gets_a_row_only_if_a_loss_uses_it():
    student = nn.Linear(2, 2)
    teacher, metric = (nn.Linear(2, 2).requires_grad_(False) for _ in range(2))
    with gradlab.watch() as trace:
        metric(X)
        loss = F.mse_loss(student(X), teacher(X))
        loss.backward()
    assert cells(trace) == {("loss", "student"): "reached", ("loss", "teacher"): "frozen"}


def test_a_frozen_factor_belongs_to_the_loss_that_it_scales():
    policy, reward = nn.Linear(2, 2), nn.Linear(2, 1).requires_grad_(False)
    with gradlab.watch() as trace:
        loss = policy(X).mean() * reward(X).mean()
        loss.backward()
    assert cells(trace) == {("loss", "policy"): "reached", ("loss", "reward"): "frozen"}


def test_a_frozen_parameter_that_is_read_as_a_number():
    model = nn.Linear(2, 1)
    model.margin = nn.Parameter(torch.tensor([2.0]), requires_grad=False)
    with gradlab.watch() as trace:
        loss = (model.margin.item() - model(X)).relu().mean()
        loss.backward()
    assert "unused" not in cells(trace).values()
