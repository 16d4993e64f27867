"""The vitals equal what the training loop saw, however much of the run was dropped."""

import copy
import math
from statistics import fmean

import msgspec
import pytest
import torch
from torch import nn

import gradlab
from gradlab._analysis.curves import Counting, joined
from gradlab._analysis.vitals import trend, vitals
from gradlab._support.name_patterns import fold_names
from gradlab._trace.events import Backward, Gap
from gradlab._trace.progress import Tally
from gradlab._views.layers import by_layer
from gradlab._views.vitals import vitals_rows, watched_text


def test_a_thinned_run_has_exact_vitals_inside_the_watch_and_once_saved(tmp_path):
    torch.manual_seed(0)
    model, losses, factors, rates = nn.Linear(4, 1), [], [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradlab.watch(model=model) as trace:
        for step in range(320):
            rates.append(0.02 * math.sin((step + 1) / 110))
            optimizer.param_groups[0]["lr"] = rates[-1]
            for x in torch.randn(2, 8, 4):
                fit, size = (model(x) - x[:, :1]).square().mean(), model.weight.abs().sum()
                loss = fit + 0.01 * size
                (loss / 2).backward()
                losses.append((loss.item(), fit.item(), size.item()))
            factors.append(2 / nn.utils.clip_grad_norm_(model.parameters(), 2).item())
            before = model.weight.detach().clone()
            optimizer.step()
            optimizer.zero_grad()
            if step == 0:
                ratio = (torch.dist(model.weight, before) / before.norm()).item()
        inside = vitals(trace._record)
        logged = trace.scalars()["loss/loss"]
    trace.save(tmp_path / "trace.json")
    assert any(isinstance(event, Gap) for event in trace._record.events)
    assert vitals(gradlab.load(tmp_path / "trace.json")._record) == inside

    [seen], [rate], [clip] = inside.losses, inside.learning_rates, inside.clipping
    totals, bites = [total for total, *_ in losses], [f for f in factors if f < 1]
    assert (seen.name, seen.passes, seen.trend) == ("loss", 640, "falls")
    assert (seen.first, seen.last, seen.start) == (
        pytest.approx(fmean(totals[:2])),
        pytest.approx(fmean(totals[-2:])),
        pytest.approx(fmean(totals[:64])),
    )
    assert [(term.name, term.first) for term in seen.terms] == [
        ("fit", losses[0][1]),
        ("size", losses[0][2]),
    ]
    assert (rate.first, rate.high, rate.last) == (rates[0], max(rates), rates[-1])
    assert 0 < len(bites) < 320
    assert (clip.calls, clip.bites, clip.kept) == (320, len(bites), pytest.approx(fmean(bites)))
    assert inside.update_ratios[0].first == pytest.approx(ratio, rel=1e-3)
    assert logged == trace.history()[-1]["loss/loss"] == pytest.approx(fmean(totals[-2:]))


def counted(values):
    counting = Counting(tally := Tally())
    for step, value in enumerate(values):
        counting.add(Backward(id=step, step=step, value=value))
    return tally.curves[0]


def test_a_hundred_thousand_steps_take_a_few_kilobytes():
    values = [math.sin(step) + 1e3 / (step + 100) for step in range(100_000)]
    curve = counted([*values, math.nan])
    whole = joined(curve.spans)
    assert (whole.count, whole.low, whole.high) == (100_000, min(values), max(values))
    assert (whole.total, curve.non_finite) == (pytest.approx(sum(values)), 1)
    assert len(msgspec.json.encode(curve)) < 16_000


@pytest.mark.parametrize("steps", [20, 100, 5000])
def test_a_trend_is_told_from_noise(steps):
    torch.manual_seed(0)
    noise, ramp = torch.randn(steps) / 10, torch.linspace(0, 2, steps)
    assert trend(counted((2 + noise).tolist())) == "flat"
    assert trend(counted((2 + noise + ramp).tolist())) == "climbs"
    assert trend(counted((2 + noise - ramp).tolist())) == "falls"
    assert trend(counted([9.0, *(2 + noise).tolist()])) == "falls"


def test_names_fold_into_patterns_that_match_no_other():
    parts = ("attn.c_attn.lora_A", "attn.c_attn.lora_B", "attn.c_attn.base", "mlp")
    names = [
        f"h.{i}.{part}.{kind}" for i in range(6) for part in parts for kind in ("weight", "bias")
    ]

    def folded(chosen):
        return {
            pattern: len(own) for pattern, own in fold_names(filter(chosen, names), names).items()
        }

    assert folded(lambda name: "lora" in name) == {"h.*.attn.c_attn.lora_{A,B}": 24}
    assert folded(lambda name: name[2] in "345") == {"h.[3-5]": 24}
    assert folded(lambda name: name[2] in "02" and "mlp.b" in name) == {"h.{0,2}.mlp.bias": 2}
    assert folded(bool) == {"h": 48}


def test_two_losses_of_one_name_have_the_names_of_their_columns():
    actor, critic, x = nn.Linear(2, 1), nn.Linear(2, 1), torch.ones(3, 2)
    with gradlab.watch(actor=actor, critic=critic) as trace:
        loss = actor(x).mean()
        loss.backward()
        loss = critic(x).square().mean()
        loss.backward()
    names = [loss.name for loss in vitals(trace._record).losses]
    assert names == [*dict.fromkeys(cell["loss"] for cell in trace.routes())]
    assert len(names) == 2 and all(name.startswith("loss (line ") for name in names)


def test_a_term_for_each_time_step_is_averaged_and_says_so():
    model, totals = nn.Linear(4, 2), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradlab.watch() as trace:
        for length in (10, 12):
            acting, judging = [], []
            for state in torch.randn(length, 4):
                acting.append(model(state)[0].square())
                judging.append(model(state)[1].abs())
            optimizer.zero_grad()
            (torch.stack(acting).sum() + torch.stack(judging).sum()).backward()
            optimizer.step()
            totals.append(sum(acting).item() / length)
    first, second = vitals(trace._record).losses[0].terms
    assert (first.name, second.name) == ("acting", "judging")
    assert [first.first, first.last] == pytest.approx(totals)
    shown = dict(vitals_rows(trace._record))["loss"]
    assert f"`acting` {totals[0]:.3g} -> {totals[1]:.3g} on average" in shown


def test_losses_of_one_method_have_the_names_of_their_columns():
    def learn(critic):
        loss = critic(torch.ones(2)).square().sum()
        loss.backward()

    first, second = nn.Linear(2, 1), nn.Linear(2, 1)
    with gradlab.watch(first=first, second=second) as trace:
        learn(first)
        learn(second)
    names = [loss.name for loss in vitals(trace._record).losses]
    assert names == [*dict.fromkeys(cell["loss"] for cell in trace.routes())]
    assert len(names) == 2


@pytest.mark.parametrize("sign", [1, -1])
def test_a_trend_never_contradicts_the_tenths_beside_it(sign):
    levels = [0.95, 0.95, 3.0, *[0.95] * 5, *[1.0] * 72]
    counting = Counting(tally := Tally())
    for step, level in enumerate(levels):
        counting.add(Backward(step=step, value=sign * level))
    assert fmean(levels[:8]) > fmean(levels[-8:]) > levels[0]
    assert trend(tally.curves[0]) == "flat"


def test_a_meta_learners_clone_is_no_model_of_its_own():
    model, x = nn.Linear(2, 1), torch.ones(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradlab.watch() as trace:
        for _ in range(3):
            learner = copy.copy(model)
            learner._parameters = {name: p.clone() for name, p in model.named_parameters()}
            optimizer.zero_grad()
            learner(x).square().mean().backward()
            optimizer.step()
    found = vitals(trace._record)
    assert ([row.pattern for row in found.trains], found.idle) == (["model"], [])
    assert [(cell["module"], cell["status"]) for cell in trace.routes()] == [("model", "reached")]


def test_a_layer_that_an_update_is_too_small_to_move_has_a_ratio_of_zero():
    model = nn.Linear(4, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-12)
    with gradlab.watch() as trace:
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    assert model.weight.eq(1).all()
    assert by_layer(trace._record)[0].ratios == [0.0]


@pytest.mark.parametrize("how", ["named", "in place", "at the call", "by labels", "by a tensor"])
def test_an_accumulated_loss_is_that_of_the_whole_step(how):
    torch.manual_seed(0)
    model, logged = nn.Linear(4, 3), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    reduction = "sum" if how.startswith("by") else "mean"
    with gradlab.watch() as trace:
        for _ in range(9):
            logged.append(0.0)
            for size in (5, 8, 6):
                scores, labels = model(torch.randn(size, 4)), torch.randint(3, (size,))
                loss = nn.functional.cross_entropy(scores, labels, reduction=reduction)
                logged[-1] += loss.item() / (19 if reduction == "sum" else 3)
                if how == "in place":
                    loss *= 1 / 3
                elif how != "at the call":
                    loss = loss / {"named": 3, "by labels": 19}.get(how, torch.tensor(19))
                (loss / 3 if how == "at the call" else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert trace.scalars()["loss/loss"] == pytest.approx(logged[-1])
    [seen] = vitals(trace._record).losses
    assert [seen.first, seen.last] == pytest.approx([logged[0], logged[-1]])
    divisor = 3 if reduction == "mean" else "the same count"
    assert f"3 passes, each divided by {divisor}" in dict(vitals_rows(trace._record))["loss"]


def test_a_weight_is_not_taken_for_a_division_among_passes():
    model, values = nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradlab.watch() as trace:
        for x in torch.randn(3, 5, 4):
            loss = model(x).square().mean() / 2
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            values.append(loss.item())
    [seen] = vitals(trace._record).losses
    assert (seen.first, seen.last, seen.window) == (values[0], values[-1], 1)


def test_the_passes_of_two_models_on_one_line_are_not_added_up():
    models, values = [nn.Linear(4, 1) for _ in range(2)], []
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    with gradlab.watch() as trace:
        for x in torch.randn(3, 5, 4):
            for model, optimizer in zip(models, optimizers, strict=True):
                loss = model(x).square().mean() / 2
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                values.append(loss.item())
    [seen] = vitals(trace._record).losses
    assert (seen.first, seen.last, seen.window) == (values[0], values[-1], 1)


def test_an_update_by_hand_and_an_optimizers_are_labelled():
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradlab.watch() as trace:
        model(x).square().mean().backward()
        with torch.no_grad():
            model.weight += 0.05 * model.weight.grad
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    first, second = dict(vitals_rows(trace._record))["update"].split("\n")
    assert first.startswith("by hand ") and second.startswith("`optimizer` ")


def test_a_model_that_gets_only_zeros_does_not_train():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    with gradlab.watch() as trace:
        (model(torch.rand(8, 4)) - 9).relu().mean().backward()
        optimizer.step()
    rows = dict(vitals_rows(trace._record))
    assert "trains" not in rows and rows["not trained"] == "`model`: 2 tensors"


@pytest.mark.parametrize("how", ["loading", "writing", "unchanged"])
def test_a_server_that_takes_its_clients_weights_is_updated(how):
    server, x = nn.Linear(4, 1), torch.randn(8, 4)
    before = server.weight.detach().clone()
    with gradlab.watch(server=server) as trace:
        for _ in range(2):
            client = copy.deepcopy(server)
            optimizer = torch.optim.SGD(client.parameters(), lr=0.1)
            for _ in range(8):
                optimizer.zero_grad()
                client(x).square().mean().backward()
                optimizer.step()
            if how == "writing":
                for own, theirs in zip(server.parameters(), client.parameters(), strict=True):
                    own.data.lerp_(theirs.data, 0.5)
            else:
                source = client if how == "loading" else server
                server.load_state_dict(copy.deepcopy(source.state_dict()))
    rows = dict(vitals_rows(trace._record))
    if torch.equal(server.weight, before):
        assert "updated" not in rows and rows["not trained"] == "`server`: 2 tensors"
    else:
        assert "not trained" not in rows
        assert rows["updated"].startswith(f"`server`: 2 tensors, by {how}")
        assert watched_text(trace._record, 4).endswith(f"updated by `optimizer` and {how}")


class Descent:
    """An optimizer that is none of torch's, with its rate under any name."""

    def __init__(self, params, name):
        self.params, self.name = [*params], name

    def set_rate(self, rate):
        self.size = rate
        groups, variable = [{"lr": rate / 2}, {"lr": rate}], Variable(torch.tensor(rate))
        held = {"param_groups": groups, "_learning_rate": variable}
        setattr(self, self.name, held.get(self.name, rate))

    def step(self):
        for param in self.params:
            param.data = param.data - self.size * param.grad
            param.grad = None


class Variable:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("name", ["lr", "param_groups", "_learning_rate", "unknown"])
def test_an_optimizer_that_is_not_torchs_has_its_class_and_its_rate(name, late):
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    optimizer, rates = Descent(model.parameters(), name), [0.1 / (n + 1) for n in range(24)]
    optimizer.set_rate(1.0)
    with gradlab.watch(model=model) as trace:
        for rate in rates:
            if not late:
                optimizer.set_rate(rate)
            model(x).square().mean().backward()
            optimizer.set_rate(rate)
            optimizer.step()
    found = vitals(trace._record)
    assert watched_text(trace._record, 4).endswith("updated by `Descent`")
    assert [ratio.name for ratio in found.update_ratios] == ["Descent"]
    expected = [] if name == "unknown" else [rates[0], rates[-1]]
    seen = [value for rate in found.learning_rates for value in (rate.first, rate.last)]
    assert seen == pytest.approx(expected)


def test_the_object_that_holds_the_loop_is_no_optimizer():
    class Trainer:
        lr = 1.0

        def fit(self, model):
            self.lr = 0.5
            for _ in range(2):
                model(torch.ones(4)).sum().backward()
                self.update(model)

        def update(self, model):
            for param in model.parameters():
                param.data -= self.lr / 10 * param.grad
                param.grad = None

    with gradlab.watch() as trace:
        Trainer().fit(nn.Linear(4, 1))
    assert watched_text(trace._record, 4).endswith("updated by hand")
    assert not vitals(trace._record).learning_rates
