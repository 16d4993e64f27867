"""A script that crashes on a gradient that is not there."""

import inspect

import pytest
import torch
from harness import mlp, sgd

import gradlab


def explained(rule):
    """The form raises, and draws one error of this rule at the line marked `# blame`, or none."""

    def decorate(form):
        def test():
            with pytest.raises((TypeError, AttributeError, RuntimeError)), gradlab.watch() as trace:
                form(mlp(), torch.randn(10, 4))
            lines, first = inspect.getsourcelines(form)
            blamed = [
                (rule, "error", n) for n, text in enumerate(lines, first) if "# blame" in text
            ]
            assert [(f.rule, f.severity, f.line) for f in trace.findings()] == blamed

        return test

    return decorate


@explained("graph-cut")
def test_perturbation_behind_no_grad(model, x):
    delta = torch.zeros_like(x, requires_grad=True)
    with torch.no_grad():  # blame
        smoothed = (x + delta).tanh()
    model(smoothed).sum().backward()
    delta.data -= 0.1 * delta.grad


@explained("graph-cut")
def test_update_by_hand_of_a_detached_layer(model, x):
    model[1:](model[0](x).detach()).sum().backward()  # blame
    with torch.no_grad():
        for weight in reversed([*model.parameters()]):
            weight -= weight.grad.clamp(-1, 1)


@explained("graph-cut")
def test_derivative_for_an_input_that_was_cut(model, x):
    x.requires_grad_()
    score = model(x.data).sum()  # blame
    torch.autograd.grad(score, x)


@explained("no-gradient")
def test_input_that_was_cast_after_it_required_grad(model, x):
    x = x.double().requires_grad_().float()  # blame
    model(x).sum().backward()
    with pytest.warns(UserWarning, match="not a leaf"):
        slope = x.grad
    slope.sign()


@explained("no-gradient")
def test_gradient_read_after_it_was_cleared(model, x):
    optimizer = sgd(model)
    model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()  # blame
    model[0].weight.grad.norm()


@explained("no-gradient")
def test_input_that_does_not_require_grad(model, x):
    noisy = x + torch.randn(4)  # blame
    model(noisy).sum().backward()
    noisy.grad.sign()


@explained(None)
def test_none_that_is_checked_for_before_an_unrelated_crash(model, x):
    model[1:](model[0](x).detach()).sum().backward()
    if model[0].weight.grad is None:
        raise TypeError("the log is closed")


@explained(None)
def test_another_none_after_a_none_that_is_checked_for(model, x):
    model[1:](model[0](x).detach()).sum().backward()
    norms = [p.grad.norm() for p in model.parameters() if p.grad is not None]
    {}.get("log").append(norms)
