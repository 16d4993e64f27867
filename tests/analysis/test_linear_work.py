"""Capture, judging and the report do work in proportion to the run. Work is lines, never time."""

import functools
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

import gradlab
from gradlab._analysis import routes, terms
from gradlab._analysis.memo import once, reading
from gradlab._diagnosis.diagnose import RULE_FAULT, diagnose
from gradlab._views import folding

PACKAGE = str(Path(gradlab.__file__).parent)
SMALL, FACTOR = 12, 4


def train(params, loss, steps=2):
    optimizer = torch.optim.SGD(params, 1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def unrolled(term, total=sum):
    """A recurrent model with a term for each time step."""

    def run(length):
        model = nn.ModuleDict({"cell": nn.Linear(3, 3), "head": nn.Linear(3, 3)})

        def loss():
            state, losses = torch.ones(2, 3), []
            for _ in range(length):
                state = model.cell(state).tanh()
                losses.append(term(model.head, state))
            return total(losses)

        train(model.parameters(), loss)

    return run


def policy_term(head, state):
    policy = Categorical(logits=head(state), validate_args=False)
    return -(policy.log_prob(policy.sample()) * torch.rand(2)).sum()


def scored_draw(head, state):
    policy = Normal(state, 1.0, validate_args=False)
    draw = policy.sample()
    return head(draw).square().mean() + policy.log_prob(draw).sum() * 0.5


def discounted_advantages(length):
    """Each advantage has the graph of all the later values, and a loss is left out."""
    policy, critic = nn.Linear(3, 3), nn.Linear(3, 1)

    def loss():
        total = advantage = unused = 0
        for state in torch.randn(length, 3):
            advantage = 1 - critic(state).sum() + 0.9 * advantage
            total = total - policy(state).log_softmax(0)[0] * advantage + advantage.square()
            total = total + nn.functional.nll_loss(policy(state[None]), torch.tensor([0]))
            unused = unused + critic(state).sum().cos()
        return total

    train([*policy.parameters(), *critic.parameters()], loss, steps=3)


def stack_with_constants(losses):
    return torch.stack([x for loss in losses for x in (loss, torch.zeros(()))]).sum()


def ode_solver(length):
    """Its first layer gets so little gradient that the graph is searched for skips."""
    field, first = nn.Linear(3, 3), nn.Linear(3, 3)

    def loss():
        state = first(torch.ones(2, 3)) * 1e-9
        for _ in range(length):
            state = (state + 0.01 * field(state).tanh()).mul(0.9) + torch.ones(2, 3)
        return state.square().mean()

    train([*field.parameters(), *first.parameters()], loss)


def many_heads(count):
    trunk, heads = nn.Linear(3, 3), nn.ModuleList(nn.Linear(3, 1) for _ in range(count))

    def loss():
        features = trunk(torch.ones(2, 3))
        return sum(head(features).square().mean() for head in heads)

    train([*trunk.parameters(), *heads.parameters()], loss)


def many_parameters_left_out_or_unused(count):
    model = nn.ModuleDict(
        {name: nn.ModuleList(nn.Linear(2, 2) for _ in range(count)) for name in ("a", "b", "c")}
    )
    stepped = [*model.a.parameters(), *model.c.parameters()]
    train(stepped, lambda: nn.Sequential(*model.a, *model.b)(torch.ones(2)).sum(), steps=3)


def many_passes_a_step(count):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        for _ in range(count):
            model(torch.randn(2, 3)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def an_optimizer_for_each_parameter(count):
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(count)))
    optimizers = [torch.optim.SGD([param], 1e-3) for param in model.parameters()]
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def models_in_turn(count):
    for _ in range(count):
        model = nn.Linear(3, 1)
        train(model.parameters(), lambda model=model: model(torch.ones(2, 3)).square().mean())


def calls_over_lists(count):
    """As on a GPU, where torch clips with `foreach`; and an update and an average by hand."""
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(count)))
    params = list(model.parameters())
    average = [param.detach().clone() for param in params]
    for _ in range(2):
        model.zero_grad()
        penalty = torch.stack(torch._foreach_norm(params)).sum()
        (model(torch.ones(2)).sum() + penalty).backward()
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        with torch.no_grad():
            grads = [param.grad for param in params]
            torch._foreach_div_(grads, torch._foreach_norm(grads))
            torch._foreach_add_(params, grads, alpha=-1e-3)
            torch._foreach_lerp_(average, params, 0.1)


WORKLOADS = {
    "calls over lists": calls_over_lists,
    "a term a time step": unrolled(lambda head, state: head(state).square().mean()),
    "a cut a time step": unrolled(lambda head, state: head(state.detach()).square().mean()),
    "a dead term a time step": unrolled(
        lambda head, state: state.square().mean() + head(state).square().mean().detach()
    ),
    "a zero edge a time step": unrolled(lambda head, state: head(state.round()).square().mean()),
    "an episode": unrolled(policy_term),
    "discounted advantages": discounted_advantages,
    "scored draws": unrolled(scored_draw),
    "a stack with constants": unrolled(lambda head, state: head(state).sum(), stack_with_constants),
    "an ODE solver": ode_solver,
    "many heads": many_heads,
    "many parameters": many_parameters_left_out_or_unused,
    "many passes a step": many_passes_a_step,
    "an optimizer for each parameter": an_optimizer_for_each_parameter,
    "models in turn": models_in_turn,
}


def watched(workload, size):
    torch.manual_seed(0)
    with gradlab.watch(deep=True) as trace:
        workload(size)
    assert trace._record.failure is None
    return trace


def lines_run(action):
    """How many lines of gradlab each of its functions ran."""
    lines = Counter()

    def on_line(frame, event, argument):
        lines[frame.f_code] += 1
        return on_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if PACKAGE in frame.f_code.co_filename else None)
    try:
        action()
    finally:
        sys.settrace(before)
    return lines


def steep_functions(small, large):
    """A quadratic part grows sixteenfold, long before it shows in the total."""
    return {
        f"{Path(code.co_filename).name}:{code.co_qualname}": (small[code], count)
        for code, count in large.items()
        if count > 2 * FACTOR * small[code] > 0 and count > (FACTOR * SMALL) ** 2 / 2
    }


@pytest.mark.parametrize("name", WORKLOADS)
def test_no_function_does_more_than_its_share_of_a_larger_run(name, request):
    if name == "an optimizer for each parameter":
        reason = "each update compares every gradient of the loop with its last known state"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError))
    runs = (functools.partial(watched, WORKLOADS[name], n) for n in (SMALL, FACTOR * SMALL))
    steep = steep_functions(*map(lines_run, runs))
    assert not steep, str(steep)


@pytest.mark.parametrize("name", WORKLOADS)
def test_no_function_does_more_than_its_share_of_a_larger_trace(name, monkeypatch):
    monkeypatch.setattr(folding, "_WIDEST", 8)  # or only the larger graph would be cut into ranges
    traces = [watched(WORKLOADS[name], size) for size in (SMALL, FACTOR * SMALL)]
    assert not [n for n in diagnose(traces[0]._record).not_checked if RULE_FAULT in n.reason]

    def read(trace):
        # Up to its limit of cells, the page has one for each head and each loss.
        return (trace.findings(), trace.routes()) if name == "many heads" else trace._repr_html_()

    small, large = (lines_run(functools.partial(read, trace)) for trace in traces)
    steep = steep_functions(small, large)
    steep.pop("columns.py:join_repeats", None)  # one test of bits for each pair of columns
    assert not steep
    assert large.total() <= 1.1 * FACTOR * small.total()


def test_a_report_splits_each_loss_and_follows_the_routes_once(monkeypatch):
    trace, calls = watched(WORKLOADS["a cut a time step"], SMALL), Counter()

    def count(module, name):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: (calls.update([name]), original(*args))[1])

    count(terms, "_split")
    count(routes, "Routes")
    trace._repr_html_()
    assert calls == {"_split": 2, "Routes": 1}  # there are two backward passes


def test_nothing_is_remembered_between_two_readings():
    steps = once(lambda record: record.steps)
    model = nn.Linear(2, 1)
    with gradlab.watch() as trace:
        for expected in (2, 4):
            train(model.parameters(), lambda: model(torch.ones(2)).sum())
            with reading():
                assert steps(trace._record) == expected
