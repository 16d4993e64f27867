"""`gradlab.why` on live objects, with a watch and without, and `Trace.why` on objects and globs."""

import contextlib
import inspect

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlab


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head, self.spare = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x, cut=False):
        features = self.trunk(x).tanh()
        return self.head(features.detach() if cut else features).square().mean()


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net()


X = torch.ones(2, 4)
CUT = f"test_why.py:{inspect.getsourcelines(Net.forward)[1] + 2} `features.detach()`"


def here(lines_back=0):
    return f"test_why.py:{inspect.currentframe().f_back.f_lineno - lines_back}"


def test_a_gradients_life_with_no_watch(net):
    assert "pass `loss=`" in gradlab.why(net.head)
    loss = net(X)
    answer = gradlab.why(net.head.weight)
    assert answer.startswith("`net.head.weight`: `.grad` is None\n  `loss` reaches it")
    assert "no backward pass yet" in answer
    assert repr(answer) == answer
    loss.backward()
    assert f"has norm {net.head.weight.grad.norm():.4g}" in gradlab.why(net.head.weight)
    assert "stale" not in gradlab.why(net.head.weight)
    assert "so this is stale (" in gradlab.why(net.head, loss=net(X))
    net.zero_grad(set_to_none=False)
    assert "is all zero" in gradlab.why(net.head) and "zeroed since" in gradlab.why(net.head)
    net.zero_grad()
    assert "so it was cleared since" in gradlab.why(net.head)


def test_frozen_unused_and_trained_parts_are_told_apart(net):
    net(X).backward()
    net.trunk.requires_grad_(False)
    net.head.zero_grad()
    loss = net(X)
    loss.backward()
    trunk, head, spare, _ = gradlab.why(net).split("\n\n")
    assert trunk.startswith("`net.trunk`") and "it is frozen" in trunk and "stale" in trunk
    assert head.startswith("`net.head`") and "`loss` reaches it" in head
    assert spare.startswith("`net.spare`: `.grad` is None") and "`loss` has no path" in spare


def test_a_cut_with_no_watch_is_narrowed_down(net):
    features = net.trunk(X)
    inputs = features.detach()
    loss = net.head(inputs).square().mean()
    loss.backward()
    answer = gradlab.why(net.trunk)
    assert "`features` does depend on it" in answer and "`inputs` is the same tensor" in answer
    assert "it has no graph" in gradlab.why(inputs)
    assert "no graph at all" in gradlab.why(net.head, loss=loss.detach())


@pytest.mark.parametrize("watch", [contextlib.nullcontext, gradlab.watch])
def test_an_activation_is_no_leaf(net, watch):
    with watch() as trace:
        hidden, kept = net.trunk(X), net.trunk(X)
        line = here(1)
        kept.retain_grad()
        loss = net.head(hidden + kept).square().mean()
        loss.backward()
        answer = gradlab.why(hidden)
        assert f"has norm {kept.grad.norm():.4g}" in gradlab.why(kept)
    assert "not a leaf" in answer and "retain_grad" in answer and "`loss` reaches it" in answer
    assert (line in answer) == (trace is not None)


def test_a_watch_names_the_line_of_a_cut_a_freeze_a_clear_and_a_step(net):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with gradlab.watch():
        net.spare.bias.requires_grad_(False)
        assert f"is False, since {here(1)}" in gradlab.why(net.spare.bias)
        loss = net(X, cut=True)
        assert "no backward pass has run" in gradlab.why(net.head)
        assert f"`loss` is cut off at {CUT}" in gradlab.why(net.trunk)
        loss.backward()
        assert f"from the backward pass in step 0, at {here(1)}" in gradlab.why(net.head)
        assert f"`loss` is cut off at {CUT}" in gradlab.why(net.trunk, loss=loss)
        assert "`loss` does not depend on it" in gradlab.why(net.spare.weight)
        optimizer.step()
        assert f"`optimizer` applied it in step 0, at {here(1)}" in gradlab.why(net.head)
        assert "stale until it is cleared" in gradlab.why(net.head)
        net(X).backward()
        assert "partly stale" in gradlab.why(net.head)
        assert "stale" not in gradlab.why(net.trunk)
        optimizer.zero_grad()
        assert f"cleared in step 1, at {here(1)}" in gradlab.why(net.head)
        hidden = net.trunk(X)
        bare = hidden.detach()
        assert f"cut off at {here(1)}" in gradlab.why(bare)
        assert "is cut off at" in gradlab.why(hidden, loss=net.head(bare).sum())


@pytest.mark.parametrize("late", [3, 40])
def test_the_answer_is_about_the_latest_pass(net, late):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    with gradlab.watch():
        for step in range(late + 1):
            optimizer.zero_grad()
            loss = net(X, cut=step == late)
            loss.backward()
            answer = gradlab.why(net.trunk) if step == late else optimizer.step()
    assert "`.grad` is None" in answer and "no backward pass has reached it since" in answer
    assert (CUT if late == 3 else f"not so in step {late}: to see why, watch with deep=") in answer


def test_a_zero_gradient_gets_its_cause_and_no_word_of_an_earlier_model(net):
    earlier = nn.Linear(4, 1)
    with gradlab.watch():
        optimizer = torch.optim.SGD(earlier.parameters(), lr=0.1)
        other = earlier(X).sum()
        other.backward()
        optimizer.step()
        optimizer = torch.optim.SGD([*net.trunk.parameters(), *net.head.parameters()], lr=0.1)
        for _ in range(6):
            optimizer.zero_grad()
            loss = net.head((net.trunk(X) - 100).relu()).square().sum()
            loss.backward()
            optimizer.step()
        answer = gradlab.why(net.trunk)
        assert f"to reach it was in step 6, at {here(3)}" in answer
    assert not net.trunk.weight.grad.any() and "is all zero" in answer
    assert "`relu` turns" in answer and "`other`" not in answer


def test_asking_changes_neither_the_training_nor_the_findings():
    def train(ask):
        torch.manual_seed(0)
        net, norm = Net(), nn.BatchNorm1d(4)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        with gradlab.watch() as trace:
            for _ in range(6):
                x = torch.randn(8, 4, requires_grad=True)
                loss = net(checkpoint(norm, x, use_reentrant=False))
                ask(net, loss=loss)
                loss.backward()
                ask(net)
                optimizer.zero_grad()
                optimizer.step()
        return [f.rule for f in trace.findings()], [*norm.buffers(), torch.get_rng_state()]

    (rules, state), (asked_rules, asked_state) = train(lambda *_, **__: None), train(gradlab.why)
    assert rules == asked_rules and "gradient-discarded" in rules
    assert all(map(torch.equal, state, asked_state))


def test_a_reentrant_checkpoint_is_not_taken_for_a_cut(net):
    loss = checkpoint(net, X.clone().requires_grad_(), use_reentrant=True)
    assert "cannot tell whether `loss` sends it gradient" in gradlab.why(net.trunk, loss=loss)


def test_odd_and_bad_input(net):
    table = nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    assert f"has norm {2**0.5:.4g}" in gradlab.why(table)
    assert "has no parameters" in gradlab.why(nn.ReLU())
    assert "is lazy" in gradlab.why(nn.LazyLinear(2))
    with pytest.raises(TypeError, match=r"not its \.grad"):
        gradlab.why(net.head.weight.grad)
    with pytest.raises(TypeError, match=r"use trace\.why"):
        gradlab.why("net.head")
    with pytest.raises(TypeError, match=r"without \.item"):
        gradlab.why(net, loss=1.0)


def test_a_trace_takes_objects_and_globs(net, tmp_path):
    with gradlab.watch() as trace:
        scale = torch.ones(1, requires_grad=True)
        (scale * net(X, cut=True)).backward()
        during = trace.why(net.trunk.weight)
    assert CUT in during
    assert during == trace.why(net.trunk.weight) == trace.why("net.trunk.weight")
    assert trace.why(net.trunk) == trace.why("net.trunk") == trace.why("*.tr?nk")
    assert trace.why(scale) == trace.why("scale")
    assert "`net.head.bias`" in trace.why("*.bias") and "weight" not in trace.why("*.bias")
    trace.save(tmp_path / "trace.json")
    assert gradlab.load(tmp_path / "trace.json").why(net.trunk) == trace.why("net.trunk")
    net = Net()
    for stranger in (net.trunk, net.trunk.weight, "*.lora_*"):
        with pytest.raises(LookupError):
            trace.why(stranger)


@pytest.mark.parametrize("watched", [False, True])
def test_a_loss_from_before_the_model_was_built_again(watched):
    with gradlab.watch() if watched else contextlib.nullcontext():
        model = Net()
        loss = model(X)
        loss.backward()
        assert "earlier model" not in gradlab.why(model)  # `spare` has the shape of `head`
        model.head = nn.Linear(4, 1)
        assert "`loss` seems to come from an earlier model" in gradlab.why(model.head)
        assert "`loss` reaches it" in gradlab.why(model.trunk, loss=loss)
        model = Net()
        assert "`loss` seems to come from an earlier model" in gradlab.why(model)
        loss = model(X)
        assert "earlier model" not in gradlab.why(model)


def test_a_twin_that_a_variable_holds_is_no_earlier_model(net):
    twin = Net()
    answer = gradlab.why(twin, loss=net(X))
    assert "has no path to it" in answer and "earlier model" not in answer


def test_a_layer_in_a_closure_is_no_earlier_model(net):
    def make_criterion():
        projection = nn.Linear(4, 1)
        return lambda features: projection(features).sum()

    criterion = make_criterion()
    assert "earlier model" not in gradlab.why(net.spare, loss=criterion(net.trunk(X)))
