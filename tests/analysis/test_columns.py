"""One column for each term, with a short name and a true weight; one row for each trained thing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradlab
from gradlab._analysis.columns import short_code
from gradlab._views.diagram import build_step
from gradlab.testing import assert_isolated, assert_reaches

X = torch.linspace(-1, 1, 6).reshape(3, 2)


def columns(trace):
    return list({cell["loss"]: cell["weight"] for cell in trace.routes()}.items())


def cells(trace):
    return {(cell["loss"], cell["module"]): cell["status"] for cell in trace.routes()}


def rows(trace):
    return list(dict.fromkeys(cell["module"] for cell in trace.routes()))


@pytest.mark.parametrize("lengths", [(3, 5), (90, 90)])
def test_lists_of_time_steps_are_one_term_each(lengths):
    actor, judge = nn.Linear(2, 2), nn.Linear(2, 1)
    with gradlab.watch() as trace:
        for length in lengths:
            acting, judging = [], []
            for state in torch.randn(length, 2):
                log_prob, estimate = actor(state).log_softmax(0)[0], judge(state).squeeze()
                acting.append(-log_prob * (1 - estimate.item()))
                judging.append((estimate - 1).square())
            loss = torch.stack(acting).sum() + 0.5 * torch.stack(judging).sum()
            loss.backward()
    assert columns(trace) == [("acting", 1), ("judging", 0.5)]
    assert list(cells(trace).values()) == ["reached", "unused", "cut", "reached"]
    assert build_step(trace._record, 0).losses == ("acting", "judging")
    assert trace.why("actor").count("`acting`") == 1
    assert_isolated("acting", "judge", trace=trace)


def test_a_first_time_step_that_uses_less_has_no_column_of_its_own():
    cell, out = nn.Linear(2, 2), nn.Linear(2, 1)
    with gradlab.watch(attribute=True) as trace:
        state, loss = X, 0
        for _ in range(5):
            loss = loss + out(state).square().mean()
            state = cell(state)
        loss.backward()
    name = "out(state).square().mean()"
    assert cells(trace) == {(name, "cell"): "reached", (name, "out"): "reached"}
    assert build_step(trace._record, 0).losses == (name,)
    assert trace.attribution().norm(name, "out.bias") == pytest.approx(out.bias.grad.norm().item())


def test_time_steps_that_take_different_branches_are_one_term():
    experts = nn.ModuleList(nn.Linear(2, 1) for _ in range(3))
    with gradlab.watch() as trace:
        for length in (4, 7):
            errors = [experts[t % 3](X).norm() for t in range(length)]
            sum(errors).backward()
    assert cells(trace) == {("errors", "experts"): "reached"}


def test_a_loop_over_heads_keeps_a_column_for_each():
    heads = nn.ModuleList(nn.Linear(2, 1) for _ in range(2))
    with gradlab.watch() as trace:
        losses = [head(X).norm() for head in heads]
        sum(losses).backward()
    assert columns(trace) == [("losses[0]", 1), ("losses[1]", 1)]
    assert list(cells(trace).values()) == ["reached", "unused", "unused", "reached"]
    assert_reaches("losses", "heads", trace=trace)


def token_mean(net, tokens):
    return net(X).square().sum() / tokens


def test_a_loss_that_is_its_own_mean_has_weight_one():
    net = nn.Linear(2, 2)
    with gradlab.watch() as trace:
        for tokens in (7, 9):
            loss = token_mean(net, tokens)
            loss.backward()
    assert columns(trace) == [("loss", 1)]
    with gradlab.watch() as trace:
        loss = token_mean(net, 7)
        (loss / 4).backward()
    assert columns(trace) == [("loss", 0.25)]


@pytest.mark.parametrize(
    ("code", "short"),
    [
        ("F.mse_loss(a, b)", "F.mse_loss(a, b)"),
        ("a_very_long_variable_name_for_a_loss", "a_very_long_variable_name_for_a_loss"),
        ("torch.mean((slope - height) ** 2)", "mean((slope - height) ** 2)"),
        ("F.cross_entropy(logits.view(-1, vocabulary), labels.view(-1))", "cross_entropy(...)"),
        ("self.criterion(outputs, targets.long().to(device))", "criterion(outputs, ...)"),
        ("F.cosine_similarity(p, z.detach(), dim=-1).mean()", "cosine_similarity(...)"),
        ("net.used(torch.randn(8, 4)).square().mean()", "net.used(...).square()"),
    ],
)
def test_long_code_loses_its_innermost_parts(code, short):
    assert short_code(code) == short


def nested_sums(net):
    out = net.head(X)
    recon, kl = out.square().mean(), out.abs().mean()
    vae_loss = recon + 0.1 * kl
    parts = {"weighted": 2 * vae_loss, "diffusion": net.other(X).norm()}
    return parts["weighted"] + parts["diffusion"]


@pytest.mark.parametrize("name", ["vae_loss", "weighted"])
def test_a_named_subtotal_can_be_asserted_on(name):
    net = nn.ModuleDict({"head": nn.Linear(2, 1), "other": nn.Linear(2, 1)})
    with gradlab.watch(net=net) as trace:
        nested_sums(net).backward()
    assert_isolated(name, "net.other", trace=trace)
    assert_reaches(name, "net.head", trace=trace)
    with pytest.raises(AssertionError, match=f"`{name}` reaches 2 of 2"):
        assert_isolated(name, "net.head", trace=trace)
    with pytest.raises(LookupError, match=f"`{name}`"):
        assert_isolated("vae", "net.head", trace=trace)


@pytest.mark.parametrize("update", ["optimizer", "hand", "none"])
def test_an_input_that_requires_grad_has_no_row(update):
    net, scale = nn.Linear(2, 1), torch.ones(1, requires_grad=True)
    points = X.clone().requires_grad_()
    with gradlab.watch() as trace:
        optimizer = torch.optim.SGD([*net.parameters(), *[scale][: update == "optimizer"]], lr=0.1)
        for _ in range(4):
            (scale * net(points)).square().mean().backward()
            optimizer.step()
            if update == "hand":
                with torch.no_grad():
                    scale -= 0.1 * scale.grad
    assert sorted(rows(trace)) == (["net"] if update == "none" else ["net", "scale"])


def test_plain_tensors_are_rows_where_nothing_else_trains_or_they_were_given():
    frozen, net = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)
    image = X.clone().requires_grad_()
    with gradlab.watch() as trace:
        frozen(image).sum().backward()
    assert sorted(rows(trace)) == ["frozen", "image"]
    with gradlab.watch(image=image) as trace:
        net(image).sum().backward()
    assert sorted(rows(trace)) == ["image", "net"]


def test_a_module_left_out_of_a_passes_inputs_is_not_called_unused():
    maker, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    with gradlab.watch() as trace:
        loss = F.softplus(critic(maker(X))).mean()
        loss.backward(inputs=list(maker.parameters()))
    assert critic.weight.grad is None
    assert cells(trace) == {("loss", "maker"): "reached", ("loss", "critic"): "not reached"}
    assert_isolated("loss", "critic", trace=trace)


def test_under_compile_every_view_cannot_tell_unless_the_gradients_do():
    net = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("body", "a", "b")})
    outside = nn.Linear(2, 1)

    @torch.compile(backend="aot_eager")
    def both(x):
        hidden = net.body(x)
        return net.a(hidden), net.b(hidden.detach())

    with gradlab.watch(net=net, outside=outside) as trace:
        a, b = both(X)
        fit, probe = outside(a).norm(), b.norm()
        (fit + probe).backward()
    assert list(cells(trace).values()) == ["cannot tell", "cannot tell", "reached", "not reached"]
    with pytest.raises(AssertionError, match="cannot tell") as failure:
        assert_isolated("probe", "net.body", trace=trace)
    for text in (trace.routes()[0]["reason"], trace.why("net.body"), str(failure.value)):
        assert "gradlab check --eager" in text
    assert "reaches it" not in trace.why("net.body")

    net.zero_grad()
    with gradlab.watch(net=net) as trace:
        probe = both(X)[1].norm()
        probe.backward()
    for name, layer in net.items():
        trained = layer.weight.grad is not None and bool(layer.weight.grad.any())
        assert ("`probe` reaches it" in trace.why(f"net.{name}")) == trained == (name == "b")


def by_sum(parts):
    hints = sum(parts)
    return hints


def by_adding_up(parts):
    hints = 0
    for index in range(len(parts)):
        hints = hints + parts[index]
    return hints


def from_a_first_value(parts):
    hints = parts[0] * 1
    hints += parts[1] + parts[2]
    return hints


@pytest.mark.parametrize("add_up", [by_sum, by_adding_up, from_a_first_value])
def test_a_partial_sum_does_not_go_by_the_name_of_the_whole(add_up):
    low, middle, top = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)
    with gradlab.watch() as trace:
        features = [low(X), middle(X), top(X)]
        fit = features[0].square().mean()
        parts = [feature.abs().mean() for feature in features]
        hints = add_up(parts)
        (fit + 0.5 * hints).backward()
    assert [name for name, _ in columns(trace)].count("hints") == 0
    assert len(columns(trace)) == 4
    assert_reaches("hints", "top", trace=trace)


@pytest.mark.parametrize("unwatched", [0, 100])
def test_a_sum_keeps_its_column_once_python_has_specialized_the_call(unwatched):
    body, heads = nn.Linear(2, 2), nn.ModuleList(nn.Linear(2, 1) for _ in range(3))

    def part(head, features):
        loss = head(features).square().mean()
        return loss

    def step():
        features = body(X)
        parts = [part(head, features) for head in heads]
        fit, hints = features.abs().mean(), sum(parts)
        loss = fit + 0.5 * hints
        loss.backward()

    step.__code__ = step.__code__.replace()  # a copy has not warmed up
    for _ in range(unwatched):
        step()
    with gradlab.watch() as trace:
        for _ in range(20):
            step()
    assert columns(trace) == [("fit", 1), ("hints", 0.5)]
    places = [(site.line, site.code, site.caller) for site in trace._record.sites.values()]
    assert len(places) == len(set(places))


def test_the_variable_of_a_finished_loop_names_no_term():
    net = nn.Linear(2, 1)
    with gradlab.watch() as trace:
        losses = net(X).square().mean(), net(X).abs().mean()
        for logged in losses:
            logged.item()
        (losses[0] + losses[1]).backward()
    assert columns(trace) == [("losses[0]", 1), ("losses[1]", 1)]


def test_peers_that_share_a_column_show_the_cut_between_them():
    peers = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
    with gradlab.watch() as trace:
        outputs = [peer(X) for peer in peers]
        for own, other in (outputs, outputs[::-1]):
            mimic = (own - other.detach()).square().mean()
            mimic.backward()
    assert {(c["status"], c["reason"]) for c in trace.routes()} == {
        ("reached", "cut in some steps")
    }
