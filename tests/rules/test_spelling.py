"""One program gets one verdict, however it is spelled."""

import random
import runpy
import textwrap

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from harness import assert_blamed, assert_clean, assert_found, batches, mlp, observe, sgd, update
from torch import nn

TWO, ZERO = 2, 0


def verdict(form):
    outcome = observe(form)
    assert outcome.checked and not outcome.crash, outcome.crash
    return [(finding.severity, finding.rule) for finding in outcome.findings]


def accumulate(window, rescale):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=window), mlp()
    model, optimizer = accelerator.prepare(model, sgd(model))
    for x, y in batches(12):
        with accelerator.accumulate(model):
            accelerator.backward(rescale(F.mse_loss(model(x), y)))
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize(
    ("window", "rescale", "severity"),
    [
        (2, lambda loss: loss / 2, "note"),
        (2, lambda loss: loss / TWO, "note"),
        (2, lambda loss: 0.5 * loss, "note"),
        (2, lambda loss: loss.div(2.00), "note"),
        (2, lambda loss: (loss + loss.sqrt()) / TWO, "note"),
        (4, lambda loss: loss / 4, "warning"),
        (4, lambda loss: loss / (TWO * TWO), "warning"),
        (4, lambda loss: loss.mul(0.25), "warning"),
    ],
)
def test_second_division_by_the_window(window, rescale, severity):
    assert verdict(lambda: accumulate(window, rescale)) == [(severity, "accumulation-scale")]


@pytest.mark.parametrize(
    "switch_off",
    [
        lambda e: 0 * e,
        lambda e: e * 0.00,
        lambda e: e.mul(0),
        lambda e: ZERO * e,
        lambda e: e.mul(other=0),
        lambda e: torch.ones(()).add(e, alpha=0),
        lambda e: torch.mul(torch.tensor(0.0), e),
        lambda e: e.clone().mul_(0),
    ],
)
def test_factor_of_zero(switch_off):
    def form():
        model, auxiliary = mlp(), mlp()
        optimizer = sgd(model, auxiliary)
        for x, y in batches():
            update(optimizer, F.mse_loss(model(x), y) + switch_off(F.mse_loss(auxiliary(x), y)))

    assert verdict(form) == [("note", "zero-gradient")]


class NewHeadAtEachCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(4, 3)

    def forward(self, x):
        return nn.Linear(3, 1)(self.body(x))

    def predict(self, x):
        features = self.body(x)
        return nn.Linear(3, 1)(features)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model(x),
        lambda model, x: model.predict(x),
        lambda model, x: nn.Linear(3, 1)(model.body(x)),
        lambda model, x: model.body(x) @ nn.Parameter(torch.randn(3, 1)),
    ],
)
def test_layer_built_for_each_pass(call):
    def form():
        model = NewHeadAtEachCall()
        optimizer = sgd(model)
        for x, y in batches():
            update(optimizer, F.mse_loss(call(model, x), y))

    assert verdict(form) == [("warning", "not-optimized")]


def test_fresh_models_that_are_only_probed_in_a_function_called_forward():
    def forward(x):
        return mlp()(x)

    def form():
        model = mlp()
        optimizer = sgd(model)
        for x, y in batches():
            F.mse_loss(forward(x), y).backward()
            update(optimizer, F.mse_loss(model(x), y))

    assert verdict(form) == []


def test_random_networks_that_shape_an_input_are_only_a_note():
    def form():
        images = nn.Parameter(torch.randn(10, 4))
        optimizer = torch.optim.SGD([images], lr=0.1)
        for x, _ in batches():
            network = mlp()
            update(optimizer, (network(images).mean() - network(x).mean()).square())

    assert verdict(form) == [("note", "not-optimized")]


def test_input_wrapped_in_a_parameter_draws_no_warning():
    def form():
        model = mlp()
        optimizer = sgd(model)
        for _, y in batches():
            update(optimizer, F.mse_loss(model(nn.Parameter(torch.randn(10, 4))), y))

    assert_clean(observe(form))


class ListedLayers(nn.Module):
    def __init__(self, late):
        super().__init__()
        self.head = nn.Linear(4, 1)
        if not late:
            self.build()

    def build(self):
        self.layers = [nn.Linear(4, 4)]

    def forward(self, x):
        return self.head(self.layers[0](x))


@pytest.mark.parametrize("late", [False, True])
def test_plain_list_filled_in_the_constructor_or_after_it(late):
    def form():
        model = ListedLayers(late)
        if late:
            model.build()
        optimizer = sgd(model)
        for x, y in batches():
            update(optimizer, F.mse_loss(model(x), y))

    outcome = observe(form)
    assert_found(outcome, "not-optimized")
    assert "nn.ModuleList" in outcome.faults[0].help
    assert outcome.record.sites[outcome.faults[0].site].code == "[nn.Linear(4, 4)]"


LOOP = """\
import numpy as np
for x, y in data:
    loss, pen, d = (model(x) - y).square().mean(), model(x).abs().mean(), {{}}
{}
    update(optimizer, loss)
"""


def observe_penalty(folder, code):
    """Runs a loop in which `code` may add `pen` to `loss` as a Python number."""
    script = folder / "train.py"
    script.write_text(LOOP.format(textwrap.indent(code, "    ")))

    def form():
        model = mlp()
        names = {"model": model, "optimizer": sgd(model), "data": batches(), "update": update}
        runpy.run_path(str(script), {**names, "other": random.Random(0).random, "yes": True})

    return observe(form)


@pytest.mark.parametrize(
    "code",
    [
        "v = pen.item()\nloss = loss + v",
        "v = pen.item()\nloss = loss + 0.1 * v",
        "v = pen.item(); loss = loss + 0.1 * v",
        "v = pen.item(); w = 0.1 * v; loss += w",
        "v = pen.item()\nv *= 0.1\nloss = loss + v",
        "v = pen.item()\nv = 0.1 * v\nloss = loss + v",
        "v, w = pen.item(), other()\nloss = loss + 0.1 * v",
        "print(v := pen.item())\nloss = loss + 0.1 * v",
        "def add(a, b):\n    return a + 0.1 * b\nv = pen.item()\nloss = add(loss, v)",
        "d['pen'] = pen.item()\nloss = loss + 0.1 * d['pen']",
        "d.update(pen=pen.item())\nloss = loss + 0.1 * d['pen']",
        "d.update({'pen': pen.item()})\nloss = loss + 0.1 * d['pen']",
        "d.update(pen=pen.item())\nd['w'] = other()\nloss = loss + 0.1 * sum(d.values())",
        "d.setdefault('pen', pen.item())\nloss = loss + 0.1 * d['pen']",
        "d.setdefault('pen', []).append(pen.item())\nloss = loss + 0.1 * d['pen'][0]",
        "vs = []\nvs.insert(0, pen.item())\nloss = loss + 0.1 * vs[0]",
        "vs = np.zeros(1)\nvs[0] = pen.detach()\nloss = loss + 0.1 * vs[0]",
        "v = pen.item()\nif not yes:\n    v = other()\nloss = loss + v",
        "v = pen.item()\nif not yes:\n    v = other()\nloss = loss + 0.1 * v",
        "v = pen.item()\nif not yes:\n    v = other()\nelse:\n    loss = loss + 0.1 * v",
        "v = pen.item()\nfor _ in []:\n    v = other()\nloss = loss + 0.1 * v",
        "try:\n    v = pen.item()\nexcept ValueError:\n    v = other()\nloss = loss + 0.1 * v",
    ],
)
def test_number_that_comes_back(tmp_path, code):
    assert_found(observe_penalty(tmp_path, code), "graph-cut")


@pytest.mark.parametrize(
    "code",
    [
        "v = pen.item()\nv = other()\nloss = loss + v",
        "v = pen.item()\nv = other()\nloss = loss + 0.1 * v",
        "v = pen.item(); v = other(); loss = loss + 0.1 * v",
        "v, w = pen.item(), other()\nloss = loss + 0.1 * w",
        "v = pen.item()\nfor v in [other()]:\n    loss = loss + 0.1 * v",
        "v = pen.item()\nif yes:\n    v = other()\nloss = loss + v",
        "v = pen.item()\nif yes:\n    v = other()\n    loss = loss + 0.1 * v",
        "v = pen.item()\nif yes:\n    v = other()\nelse:\n    v = 1\nloss = loss + 0.1 * v",
        "d.update(pen=pen.item(), w=other())\nloss = loss + 0.1 * d['w']",
        "d['v'] = pen.item()\nd.update(v=other())\nloss = loss + 0.1 * d['v']",
        "d['v'] = pen.item()\nd = {'v': other()}\nloss = loss + 0.1 * d['v']",
        "np.isnan(pen.item())\nloss = loss + np.sqrt(other())",
    ],
)
def test_unrelated_number(tmp_path, code):
    assert_clean(observe_penalty(tmp_path, code))


class Experts(nn.ModuleList):
    pass


@pytest.mark.parametrize("container", [nn.ModuleList, Experts])
@pytest.mark.parametrize("list_is_kept", [False, True])
def test_idle_expert(container, list_is_kept):
    def form():
        each = [mlp() for _ in range(3)]
        experts = container(each)
        each = each if list_is_kept else None
        optimizer = sgd(experts)
        for step, (x, y) in enumerate(batches()):
            update(optimizer, F.mse_loss(experts[step % 2](x), y))

    assert verdict(form) == []


@pytest.mark.parametrize(
    ("name", "base", "severity"),
    [
        ("MyAdam", torch.optim.Adam, "note"),
        ("MyOptimizer", torch.optim.Adam, "note"),
        ("MyOptimizer", torch.optim.SGD, "warning"),
        ("NotAdam", torch.optim.SGD, "warning"),
    ],
)
def test_optimizer_of_the_users_own(name, base, severity):
    def form():
        model = mlp()
        optimizer = type(name, (base,), {"__module__": __name__})(model.parameters(), lr=0.01)
        for step, (x, y) in enumerate(batches(12)):
            F.mse_loss(model(x), y).backward()
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()

    assert verdict(form) == [(severity, "accumulation-scale")]


def test_the_line_that_keeps_a_graph_is_told_from_one_that_keeps_a_number():
    def as_number(loss):
        return loss.tolist()

    def form():
        model, log = mlp(), []
        optimizer = sgd(model)
        for x, y in batches():
            loss = F.mse_loss(model(x), y)
            log.append(loss)  # blame
            log.append(as_number(loss))
            update(optimizer, loss)

    assert_blamed(observe(form), "graph-retained", form)


def axis_added_inline(prediction, y):
    return prediction - y.unsqueeze(1)


def axis_added_earlier(prediction, y):
    y = y.unsqueeze(1)
    return prediction - y


@pytest.mark.parametrize("difference", [axis_added_inline, axis_added_earlier])
@pytest.mark.parametrize(
    ("penalty", "severity"),
    [(lambda e: e**2, "warning"), (lambda e: e * e, "warning"), (torch.abs, "note")],
)
def test_an_axis_is_added_to_the_targets(difference, penalty, severity):
    def form():
        model = mlp()
        optimizer = sgd(model)
        for x, y in batches():
            update(optimizer, penalty(difference(model(x).squeeze(1), y.squeeze(1))).mean())

    assert verdict(form) == [(severity, "loss-broadcast")]


@pytest.mark.parametrize(
    "straight_through",
    [
        lambda hard, soft: hard + soft - soft.detach(),
        lambda hard, soft: hard - soft.detach() + soft,
        lambda hard, soft: soft + (hard - soft).detach(),
        lambda hard, soft: soft + hard - soft.detach().clone(),
    ],
)
def test_a_straight_through_term_whose_soft_value_is_also_used_elsewhere(straight_through):
    def form():
        model = mlp()
        optimizer = sgd(model)
        for x, y in batches():
            soft = model(x).sigmoid()
            usage = straight_through((soft > 0.5).float(), soft)
            update(optimizer, F.mse_loss(soft, y.sigmoid()) + 0.1 * usage.mean())

    assert verdict(form) == []


@pytest.mark.parametrize("name", ["Round", "Sign", "Quantize"])
def test_a_custom_function_is_not_taken_for_the_operation_that_it_is_named_after(name):
    methods = {"forward": lambda ctx, x: x.round(), "backward": lambda ctx, grad: grad}
    function = type(
        name, (torch.autograd.Function,), {key: staticmethod(f) for key, f in methods.items()}
    )

    def form():
        encoder, decoder = mlp(4, 3), mlp(3, 1)
        optimizer = sgd(encoder, decoder)
        for x, y in batches():
            code = 5 * encoder(x)
            fit = F.mse_loss(decoder(function.apply(code)), y)
            update(optimizer, fit + 0.01 * code.square().mean())

    assert verdict(form) == []
