"""`gradlab.graph` and `Trace.graph` on real autograd graphs."""

import inspect
import re
import sys

import pytest
import torch
from torch import nn

import gradlab
from gradlab._capture.live import record_graph
from gradlab._capture.state.graph import leaves_behind, live_nodes
from gradlab._views import diagram


def networks():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)), nn.Linear(2, 2)


def losses_of(wiring, model, model2):
    output = model(torch.ones(1, 3))
    second = output
    if wiring != "single":
        second = model2(output.detach() if wiring == "detached" else output)
    return {"loss1": output.square().mean(), "loss2": second.square().mean()}


def picture_of(losses, **modules):
    record, roots = record_graph(losses, modules)
    return diagram.build(record, {name: [root] for name, root in roots.items()})


@pytest.mark.parametrize("wiring", ["single", "duplicated", "detached"])
def test_colours_agree_with_autograd(wiring):
    model, model2 = networks()
    losses = losses_of(wiring, model, model2)
    picture = picture_of(losses, model=model, model2=model2)
    drawn = {v.title: v.reached_by for v in picture.vertices if v.kind == "leaf"}

    for name, p in [*model.named_parameters("model"), *model2.named_parameters("model2")]:
        grads = [
            torch.autograd.grad(loss, p, retain_graph=True, allow_unused=True)[0]
            for loss in losses.values()
        ]
        assert drawn.get(name, ()) == tuple(i for i, g in enumerate(grads) if g is not None)


def test_modules_are_inferred_outside_watch():
    model, model2 = networks()
    losses = losses_of("duplicated", model, model2)
    picture = picture_of(losses, model=model, model2=model2)

    def homes(title):
        groups = [v.group for v in picture.vertices if v.title == title]
        return [None if group is None else picture.groups[group].name for group in groups]

    assert homes("AddmmBackward0") == homes("TBackward0") == ["model.0", "model.2", "model2"]
    assert homes("ReluBackward0") == ["model"]
    assert homes("PowBackward0") == [None, None]


def test_a_watched_detach_is_a_cut_with_its_line():
    model, model2 = networks()
    with gradlab.watch(model=model, model2=model2) as trace:
        output = model(torch.ones(1, 3))
        line, head = inspect.currentframe().f_lineno, model2(output.detach())
        loss1 = output.square().mean()
        loss2 = head.square().mean()
        live = gradlab.graph({"loss2": loss2}, {"model": model, "model2": model2})
        (loss1 + loss2).backward()
    for source in (live.source, trace.graph().source):
        assert "cut: .detach()" in source
        assert f"test_graph.py:{line}" in source
        assert "model.0.weight" in source
    assert "gets no gradient" in live.source
    assert re.findall(r"gets gradient from (\w+)", trace.graph().source) == ["loss1", "loss2"]


def test_a_term_lost_to_item_is_shown_as_training_nothing():
    model, model2 = networks()
    with gradlab.watch(model=model, model2=model2) as trace:
        main, aux = losses_of("duplicated", model, model2).values()
        (main + aux.item()).backward()
    source = trace.graph().source
    assert "no graph: trains nothing" in source
    assert "model2.weight" in source
    assert re.findall(r"gets gradient from (\w+)", source) == ["main"]


def test_a_detached_state_does_not_pull_in_earlier_steps():
    cell = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
    state = torch.ones(1, 2)
    with gradlab.watch(cell=cell) as trace:
        for _ in range(2):
            optimizer.zero_grad()
            state = cell(state.detach())
            state.sum().backward()
            optimizer.step()
    source = trace.graph(step=-1).source
    assert source.count("AddmmBackward0") == 1
    assert "from an earlier step" in source


@pytest.mark.parametrize("style", ["gradlab", "torchviz"])
def test_output_is_reproducible_and_leaves_gradients_alone(style):
    pairs = [networks(), networks()]
    drawn = [gradlab.graph(losses_of("duplicated", *pair), pair[0], style) for pair in pairs]
    assert drawn[0].source == drawn[1].source
    assert "model.2.bias" in drawn[0].pipe(format="svg", encoding="utf-8")
    assert all(p.grad is None for p in pairs[0][0].parameters())


@pytest.mark.parametrize("style", ["gradlab", "torchviz"])
def test_deep_graphs(style):
    limit = sys.getrecursionlimit()
    value = torch.ones((), requires_grad=True)
    for _ in range(limit + 500):
        value = value.sin()
    assert gradlab.graph(value, style=style).source.count("SinBackward0") == limit + 500
    assert sys.getrecursionlimit() == limit


def test_torchviz_keeps_names_as_text():
    layer = nn.Linear(1, 1)
    dot = gradlab.graph({"<script>": layer(torch.ones(1))}, {'a"b\\': layer}, style="torchviz")
    svg = dot.pipe(format="svg", encoding="utf-8")
    assert ">a&quot;b\\.weight<" in svg
    assert ">&lt;script&gt;<" in svg


LOSS = torch.ones((), requires_grad=True)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (([LOSS],), TypeError, "a tensor or a dict"),
        (({},), ValueError, "empty"),
        (({"kl": 0.5},), TypeError, r"losses\['kl'\] must be a tensor"),
        (({1: LOSS},), TypeError, "keys of losses"),
        ((LOSS, {"vae": LOSS}), TypeError, "must be a torch.nn.Module"),
        ((LOSS, None, "dot"), ValueError, "style must be"),
        ((torch.ones(()),), ValueError, "no graph to draw"),
        ((torch.ones(()), None, "torchviz"), ValueError, "no graph to draw"),
    ],
)
def test_bad_input(arguments, error, words):
    with pytest.raises(error, match=words):
        gradlab.graph(*arguments)


def test_the_live_walk_visits_a_repeated_top_once():
    weight = torch.ones(2, requires_grad=True)
    tops = [(weight * weight).sum().grad_fn] * 2
    assert [node.name() for node in live_nodes(tops)] == ["SumBackward0", "MulBackward0"]
    assert [id(node.variable) for node in leaves_behind(tops)] == [id(weight)]
