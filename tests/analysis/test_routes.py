"""The table of losses against modules, and its views."""

from pathlib import Path

import pytest
import torch
from rich.cells import cell_len
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlab
from gradlab._analysis.replay import grads_at
from gradlab._analysis.route_table import route_table
from gradlab._api.report import judged
from gradlab._trace import storage
from gradlab._trace.events import Attribution
from gradlab._trace.record import Job
from gradlab._views.attribution import attribution_json, attribution_text
from gradlab._views.diagram import build_step
from gradlab._views.layers import by_layer, layer_sizes
from gradlab._views.report.losses import heat_map
from gradlab._views.routes import routes_text
from gradlab._views.summary import closing_text

X = torch.ones(3, 2)
HERE = Path(__file__).parent


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in names})


def statuses(record):
    return {row.part.name: [cell.status for cell in row.cells] for row in route_table(record).rows}


@pytest.fixture
def record():
    net = layers("stem", "body", "head", "probe", "rare")
    net.stem.requires_grad_(False)
    with gradlab.watch(net=net) as trace:
        for step in range(6):
            hidden = net.body(net.stem(X))
            fit = net.head(net.rare(hidden) if step == 4 else hidden).mean()
            aux = net.probe(hidden.detach()).mean()
            (fit + step / 10 * aux).backward()
    return trace._record


def test_the_table_names_cuts_weights_and_frozen_modules(record):
    line = next(site.line for site in record.sites.values() if site.code == "hidden.detach()")
    assert routes_text(record, HERE).plain.splitlines()[1:] == [
        "             fit      aux",
        "  (weight)   1        0.5 (varies)",
        "  net.stem   frozen   frozen",
        f"  net.body   reached  cut at line {line}",
        "  net.head   reached  unused",
        "  net.probe  unused   reached",
        "  net.rare   reached  unused",
        "  cut: the module shapes the loss's value, but gets no gradient from it",
        f"    test_routes.py:{line}  hidden.detach()",
    ]
    cut = [cell for cell in route_table(record).records(record) if cell["status"] == "cut"]
    assert [(c["loss"], c["module"], c["line"]) for c in cut] == [("aux", "net.body", line)]


def test_micro_batches_merge_and_namesakes_get_their_lines():
    net = layers("a", "b")
    with gradlab.watch(net=net) as trace:
        for _ in range(2):
            loss = net.a(X).mean()
            loss.backward()
        loss = net.b(X).mean()
        loss.backward()
    first, second = (loss.name for loss in route_table(trace._record).losses)
    assert first.startswith("loss (line ")
    assert first != second
    assert statuses(trace._record) == {
        "net.a": ["reached", "unused"],
        "net.b": ["unused", "reached"],
    }


def test_every_view_calls_namesakes_the_same(tmp_path):
    net = layers("a", "b")
    with gradlab.watch(net=net, attribute=True) as trace:
        for _ in range(2):
            loss = net.a(X).mean()
            loss.backward()
        loss = net.b(net.a(X)).mean()
        loss.backward()
    trace.save(tmp_path / "trace.json")
    trace = gradlab.load(tmp_path / "trace.json")
    record = trace._record
    names = [loss.name for loss in route_table(record).losses]
    assert trace.attribution().losses == names
    assert list(heat_map(record, route_table(record), HERE).losses) == names
    assert build_step(record, 0).losses == tuple(names)


def test_repeats_that_share_a_column_are_attributed_together():
    net = nn.Linear(2, 2)
    with gradlab.watch(net=net, attribute=True) as trace:
        total = 0
        for scale in (1, -2, 5):
            part = net(X * scale).mean()
            total = total + part
        total.backward()
    assert trace.attribution().losses == ["part"]
    expected = net.weight.grad.norm().item()
    assert trace.attribution().norm("part", "net.weight") == pytest.approx(expected)


def fit_a_new_model(cut=False):
    model = layers("a", "b")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    hidden = model.a(X)
    loss = model.b(hidden.detach() if cut else hidden).mean()
    loss.backward()
    optimizer.step()
    return torch.cat([p.grad.flatten() for p in model.b.parameters()]).norm().item()


def test_models_built_one_after_another_count_as_one():
    with gradlab.watch() as trace:
        norms = [fit_a_new_model() for _ in range(3)]
    record = trace._record
    assert [(cell["loss"], cell["module"], cell["status"]) for cell in trace.routes()] == [
        ("loss", "model", "reached")
    ]
    assert (
        "`model` (4 parameters), updated by `optimizer`\n"
        in closing_text(judged(Job.of(record))[0]).plain
    )
    scalars = trace.scalars()
    assert scalars["grad/parameters"] == 4
    assert scalars["grad_norm/model.b"] == pytest.approx(norms[-1])
    assert by_layer(record)[1].norms[-1] == pytest.approx(norms[-1])
    last = grads_at(record, 3, record.steps - 1)
    assert layer_sizes(record, last)["model.b"].norm == pytest.approx(norms[-1])


def test_namesake_models_with_different_routes_keep_whole_cells():
    with gradlab.watch() as trace:
        fit_a_new_model()
        fit_a_new_model(cut=True)
    expected = {"model.a": ["reached", "cut"], "model.b": ["reached", "reached"]}
    assert statuses(trace._record) == expected


def test_master_weights_are_not_called_unused():
    net, idle = nn.Linear(2, 2), nn.Linear(2, 2)
    idle(X).sum().backward()  # a gradient from before the watch was not set by hand
    masters = [nn.Parameter(param.detach().clone()) for param in net.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.1)
    with gradlab.watch(net=net, idle=idle) as trace:
        for _ in range(2):
            net(X).mean().backward()
            for master, param in zip(masters, net.parameters(), strict=True):
                master.grad = param.grad.clone()
            optimizer.step()
    assert statuses(trace._record) == {"net": ["reached"], "idle": ["unused"]}
    assert "no row for `masters[0]` and `masters[1]`" in route_table(trace._record).caveats[0]


def test_alike_siblings_fold_and_a_uniform_model_is_one_row():
    net, other = nn.Sequential(*(nn.Linear(2, 2) for _ in range(40))), layers("a", "b")
    with gradlab.watch(net=net, other=other) as trace:
        other.a(other.b(net[:39](X))).sum().backward()
    expected = {"net.0 and 38 more": ["reached"], "net.39": ["unused"], "other": ["reached"]}
    assert statuses(trace._record) == expected


def test_many_long_and_hostile_names_fit_the_terminal():
    net = layers(*(f"\x1b[31m{'한' * 30}{i}" for i in range(15)))
    with gradlab.watch(net=net) as trace:
        names = ("long_" * 9 + letter for letter in "abcdefghijklmno")
        losses = {name: layer(X).sum() for name, layer in zip(names, net.values(), strict=True)}
        sum(losses.values()).backward()
    text = routes_text(trace._record, HERE).plain
    assert all(line.isprintable() and cell_len(line) <= 80 for line in text.splitlines())
    assert "long_" * 9 + "a" in "".join(text.split())
    assert f"not shown: {15 - text.count('reached')} more losses" in text


def test_a_reentrant_checkpoint_hides_only_what_two_losses_share():
    net = nn.Linear(2, 2)
    with gradlab.watch(net=net) as trace:
        checkpoint(net, X.clone().requires_grad_(), use_reentrant=True).sum().backward()
    assert statuses(trace._record) == {"net": ["reached"]}
    with gradlab.watch(net=net) as trace:
        out = checkpoint(net, X.clone().requires_grad_(), use_reentrant=True)
        (out.sum() + out.norm()).backward()
    assert statuses(trace._record) == {"net": ["cannot tell"] * 2}
    assert "caution: a reentrant checkpoint" in routes_text(trace._record, HERE).plain


def test_attribution_keeps_unreached_apart_from_zero(record):
    assert attribution_json(record) is None
    body, head = (record.params_called(name)[0] for name in ("net.body", "net.head"))
    split = Attribution(
        id=10**6,
        step=2,
        terms=("fit", "aux"),
        reach={body: (0, 1), head: (0,)},
        products={body: (9.0, -1.5, -1.5, 1.0), head: (0.0,)},
        rank_local=True,
    )
    record.events += [split, Attribution(id=10**6 + 1, step=3, declined="a hook would refire")]
    text = " ".join(attribution_text(record).plain.split())
    assert "from 1 of them; rank 0's batch only" in text
    assert "net.body 75% 25% left out, as one loss alone pushes each: `net.head`" in text
    assert "fit with aux -0.50" in text
    assert "a hook would refire" in text
    norms = {(n["loss"], n["module"]): n["norm"] for n in attribution_json(record)["norms"]}
    assert (norms["fit", "net.head"], norms["aux", "net.head"]) == (0, None)


def test_a_saved_attribution_needs_a_key_for_each_term(record):
    record.events.append(Attribution(id=10**6, step=0, terms=("a", "b"), keys=(("a", None, 1),)))
    with pytest.raises(ValueError, match="one key for each term"):
        storage.loads(storage.dumps(record).encode(), "trace.json")


@pytest.mark.parametrize("teacher_steps", [3, 40])
@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
def test_labels_that_are_cached_at_either_depth_keep_their_source(teacher_steps, block):
    net = layers("teacher", "bystander", "student")
    first, second = (
        torch.optim.SGD([p for name in names for p in net[name].parameters()], 0.01)
        for names in (["teacher", "bystander"], ["student"])
    )
    with gradlab.watch(net=net) as trace:
        for _ in range(teacher_steps):
            first.zero_grad()
            (net.teacher(X) * net.bystander(X)).square().mean().backward()
            first.step()
        with block():
            soft, _ = net.teacher(X).softmax(1), net.bystander(X)
        soft = soft.clone()
        for _ in range(6):
            second.zero_grad()
            (net.student(X) - soft).square().mean().backward()
            second.step()
    assert statuses(trace._record) == {
        "net.teacher": ["reached", "cut"],
        "net.bystander": ["reached", "unused"],
        "net.student": ["unused", "reached"],
    }


def encoder_cell(trace, loss):
    [cell] = (c for c in trace.routes() if (c["loss"], c["module"]) == (loss, "encoder"))
    return cell["status"], cell["reason"]


@pytest.mark.parametrize("how", ["seed", "surrogate", "target", "hook", "logged", "attack"])
def test_a_cached_gradient_reaches_the_encoder_only_if_a_later_pass_takes_it_on(how):
    encoder, judge, x = nn.Linear(4, 3), nn.Linear(3, 1), torch.randn(6, 4)
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.0)

    def objective(codes):
        return (codes @ codes.T).logsumexp(1).mean()

    def replay(upstream):
        with torch.enable_grad():
            (torch.dot(encoder(x).flatten(), code.grad.flatten()) * upstream).backward()

    expected = torch.autograd.grad(objective(encoder(x)), encoder.weight)[0]
    with gradlab.watch(encoder=encoder) as trace:
        for _ in range(2):
            optimizer.zero_grad()
            with torch.no_grad():
                code = encoder(x)
            contrast = objective(code.requires_grad_())
            contrast.backward()
            if how == "seed":
                encoder(x).backward(code.grad)
            elif how == "surrogate":
                for rows, cached in zip(x.split(3), code.grad.clone().split(3), strict=True):
                    (encoder(rows) * cached).sum().backward()
            elif how == "target":
                ((encoder(x) - (code - code.grad).detach()).square().sum() / 2).backward()
            elif how == "attack":
                judge(encoder(x) + code.grad.sign()).sum().backward()
            elif how == "hook":
                total = contrast.detach().requires_grad_()
                total.register_hook(replay)
                total.backward()
            else:
                (encoder(x).sum() * code.grad.abs().mean()).backward()
            optimizer.step()
    arrives = torch.allclose(encoder.weight.grad, expected, atol=1e-5)
    assert arrives == (how not in ("logged", "attack"))
    relayed = ("reached", "through a later pass")
    assert encoder_cell(trace, "contrast") == (relayed if arrives else ("cut", None))
    if how == "hook":
        assert encoder_cell(trace, "total") == ("reached", None)


def test_a_gradient_is_followed_through_the_stages_of_a_split_model():
    encoder, middle, head = nn.Linear(4, 3), nn.Linear(3, 3), nn.Linear(3, 1)
    with gradlab.watch(encoder=encoder, middle=middle, head=head) as trace:
        first = encoder(torch.randn(6, 4))
        second = middle(sent := first.detach().requires_grad_())
        loss = head(passed := second.detach().requires_grad_()).square().mean()
        loss.backward()
        second.backward(passed.grad)
        first.backward(sent.grad)
    assert encoder_cell(trace, "loss") == ("reached", "through a later pass")
