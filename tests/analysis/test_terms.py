"""The terms, weights and names that are recovered from a total, against plain autograd."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

import gradlab
from gradlab._analysis.terms import terms
from gradlab._trace.events import Backward

WEIGHTS = torch.tensor([0.5, 2.0, -3.0])


def recovered(trace):
    record = trace._record
    passes = [e for e in record.events if isinstance(e, Backward) and e.accumulates]
    return [(term.name, term.weight) for event in passes for term in terms(record, event)]


def in_place(a, b, c):
    total = 0
    total += a
    total += 0.25 * b
    total -= c
    return total


def from_zero_tensor(a, b, c):
    total = torch.zeros(())
    for weight, term in zip(WEIGHTS, (a, b, c), strict=True):
        total = total + weight * term
    return total


FORMS = {
    "plain": lambda a, b, c: a + 0.1 * b + c,
    "signs": lambda a, b, c: -a - b / 4 + (1 - c),
    "nested": lambda a, b, c: 0.5 * (a + 3 * (b - c)),
    "twice": lambda a, b, c: a + b + c + 2 * a,
    "alpha": lambda a, b, c: torch.add(a, b, alpha=0.3).sub(c, alpha=2),
    "in place": in_place,
    "from a zero tensor": from_zero_tensor,
    "list": lambda a, b, c: sum([a, 2 * b, c]),
    "generator": lambda *parts: sum(w * t for w, t in zip((1, 2, 3), parts, strict=True)) / 3,
    "dict": lambda a, b, c: sum({"x": a, "y": b, "z": c}.values()),
    "stack mean": lambda *parts: torch.stack(parts).mean(),
    "cat": lambda *parts: torch.cat([part.view(1) for part in parts]).sum(),
    "vector on the left": lambda *parts: (WEIGHTS * torch.stack(parts)).sum(),
    "vector on the right": lambda *parts: (2 * torch.stack(parts) * WEIGHTS).mean(),
    "vector divides": lambda *parts: (torch.stack(parts) / WEIGHTS).sum(),
    "dot": lambda *parts: torch.dot(WEIGHTS, torch.stack(parts)),
    "matmul": lambda *parts: torch.stack(parts) @ WEIGHTS,
    "constant in a stack": lambda a, b, c: c + WEIGHTS @ torch.stack([torch.ones(()), a, b]),
    "adaptive vector": lambda *p: (torch.stack(p).detach().softmax(0) * torch.stack(p)).sum(),
    "adaptive number": lambda a, b, c: a + b / b.detach() + c * a.item(),
    "cast": lambda a, b, c: a.double() + (b + c).double() * 7,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_weights_equal_autograds(form):
    x = torch.tensor([0.3, 0.7], requires_grad=True)
    with gradlab.watch() as trace:
        a, b, c = x.sin().sum(), x.exp().mean(), x.norm()
        loss = form(a, b, c)
        expected = [w.item() for w in torch.autograd.grad(loss, [a, b, c], retain_graph=True)]
        loss.backward()
    names, weights = zip(*recovered(trace), strict=True)
    assert names == ("a", "b", "c")
    assert weights == pytest.approx(expected, rel=1e-6)


def error(x):
    squares = x.square().sum()
    return squares / 2


def criterion(x):
    value = x.abs().mean()
    return value


def helper_locals(x):
    fit = error(x)
    reg = criterion(x)
    return fit + 0.1 * reg


def paired(x):
    fit, reg = error(x), x.norm()
    return fit + 0.1 * reg


def dict_literal(x):
    parts = {"fit": error(x), "reg": x.norm()}
    return parts["fit"] + 0.1 * parts["reg"]


def dict_filled(x):
    parts = dict(fit=criterion(x))  # noqa: C408
    parts["reg"] = sum(part.abs() for part in x)
    return sum({"fit": 1, "reg": 0.1}[name] * part for name, part in parts.items())


@pytest.mark.parametrize("build", [helper_locals, paired, dict_literal, dict_filled])
def test_names_outlive_the_helper_that_gave_them(build):
    with gradlab.watch() as trace:
        build(torch.ones(2, requires_grad=True)).backward()
    assert recovered(trace) == [("fit", 1), ("reg", pytest.approx(0.1))]


def test_a_loop_variable_does_not_rename_a_dicts_last_entry():
    x = torch.ones(2, requires_grad=True)
    with gradlab.watch() as trace:
        losses, total = {"fit": x.sum(), "reg": x.norm()}, 0
        for value in losses.values():
            total = total + value
        total.backward()
    assert recovered(trace) == [("fit", 1), ("reg", 1)]


def test_unnamed_terms_are_called_by_their_code():
    x = torch.ones(2, requires_grad=True)
    with gradlab.watch() as trace:
        loss = sum([x.norm(), 2 * x.mean()])
        loss.backward()
        loss = x.sum()
        loss += x.mean()
        loss.backward()
    assert recovered(trace) == [("x.norm()", 1), ("x.mean()", 2), ("x.sum()", 1), ("x.mean()", 1)]


def test_a_helpers_running_total_is_no_term():
    def accumulate(x):
        total = 0
        for weight in (1, 2, 3):
            total += weight * x.norm()
        return total / 2

    with gradlab.watch() as trace:
        loss = accumulate(torch.ones(2, requires_grad=True))
        loss.backward()
    assert recovered(trace) == [("x.norm()", 0.5), ("x.norm()", 1), ("x.norm()", 1.5)]


def test_detached_terms_and_separate_calls_are_listed():
    x = torch.ones(2, requires_grad=True)
    with gradlab.watch() as trace:
        a, b, c = x.norm(), x.mean(), x.sum()
        (a + b.item() + WEIGHTS[:2] @ torch.stack([b.detach(), a])).backward()
        (0.5 * c).backward()
    assert dict(recovered(trace)) == {"a": 3, "b.item()": 1, "b.detach()": 0.5, "c": 0.5}


def test_a_scaler_and_accelerate_add_no_weight():
    x = torch.ones(2, requires_grad=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    scaler = torch.amp.GradScaler("cpu")
    try:
        with gradlab.watch() as trace:
            scaler.scale(helper_locals(x)).backward()
            accelerator.backward(helper_locals(x))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    assert recovered(trace) == [("fit", 1), ("reg", pytest.approx(0.1))] * 2


def test_the_arithmetic_inside_one_call_gives_no_weights():
    x = torch.ones((), requires_grad=True)
    normal = torch.distributions.Normal(torch.zeros(()), torch.ones(()))
    with gradlab.watch() as trace:
        normal.log_prob(x).backward()
        (x.cos() - 2 * normal.log_prob(x)).backward()
    assert recovered(trace) == [
        ("normal.log_prob(x)", 1),
        ("x.cos()", 1),
        ("normal.log_prob(x)", -2),
    ]
