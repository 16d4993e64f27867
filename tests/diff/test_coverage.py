"""A pass covers every step, every tensor and every kind of optimizer, or says what it left out."""

import copy
from functools import partial

import pytest
import torch
from in_process import diff
from torch import nn
from torch.nn.functional import mse_loss

from gradlab._views.diff import diff_json, diff_text
from gradlab._views.report.diff_page import diff_html


def train(steps=6, decay=0.99, momentum=0.1, last=1.0, kept_in="module", parts=1, **more):
    """The models are gone when it returns, as in a script with a `main`."""
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(8, momentum=momentum) if momentum else nn.Identity()
    model = nn.Sequential(nn.Linear(8, 8, bias=False), norm, nn.Tanh(), nn.Linear(8, 1))
    average = copy.deepcopy(model).requires_grad_(False) if kept_in == "module" else None
    shadow = (
        [*average.parameters()] if average else [w.detach().clone() for w in model.parameters()]
    )
    if "start" in more:
        shadow = [torch.full_like(weight, more["start"]) for weight in shadow]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        batch, is_last = torch.randn(32, 8), step == steps - 1
        optimizer.param_groups[0]["lr"] *= last if is_last else 1
        optimizer.zero_grad()
        for x in batch.chunk(parts):
            y = model(x)
            if step >= more.get("bent_from", steps):
                y = y.detach() + (y - y.detach()) * x[:, :1].sign()
            (mse_loss(y, x[:, :1]) / parts).backward()
        optimizer.step()
        rate = 1 - (more.get("last_decay", decay) if is_last else decay)
        with torch.no_grad():
            shadow = [*shadow] if kept_in == "new lists" else shadow
            for place, weight in enumerate(model.parameters()):
                if kept_in.startswith("new"):
                    shadow[place] = shadow[place].lerp(weight, rate)
                else:
                    shadow[place].lerp_(weight, rate)


def parting_of(change, **shared):
    found = diff(partial(train, **shared), partial(train, **shared | change), None)
    assert found.result.verdict == "different", diff_text(found).plain
    return found.result.parting


@pytest.mark.parametrize("kept_in", ["module", "list"])
def test_a_long_run_is_identical_with_nothing_left_out(kept_in):
    result = diff(*[partial(train, 210, kept_in=kept_in)] * 2, None).result
    assert (result.verdict, result.steps, result.notes) == ("identical", 210, [])


def test_the_last_update_of_a_long_run_counts():
    parting = parting_of({"last": 100}, steps=210)
    assert (parting.step, parting.stage) == (209, "update")
    assert "`lr` is 0.01 in A and 1 in B" in parting.seen


def test_a_late_fault_is_found_after_rounding_and_the_page_opens_on_it():
    late = partial(train, 230, momentum=0)
    found = diff(late, partial(late, parts=4, bent_from=220), None)
    assert (found.result.parting.step, found.result.parting.stage) == (220, "backward")
    page = diff_html(found, "a", "b")
    assert page.index("step 220</th>") < page.index("step 219</th>") < page.index("step 0</th>")
    assert 'class="apart"' in page and "average" not in page


def test_other_running_statistics_are_a_difference_in_state():
    parting = parting_of({"momentum": 0.9})
    assert (parting.step, parting.stage, parting.module) == (0, "state", "model.1")


@pytest.mark.parametrize("kept_in", ["module", "list", "new tensors"])
def test_another_average_is_one_too_however_it_is_kept(kept_in):
    assert parting_of({"decay": 0.9}, kept_in=kept_in).stage == "state"


@pytest.mark.parametrize("kept_in", ["module", "list", "new tensors"])
def test_so_is_an_average_that_differs_only_after_the_last_update(kept_in):
    parting = parting_of({"last_decay": 0.5}, steps=30, kept_in=kept_in)
    assert (parting.step, parting.stage) == (29, "state")
    assert all(name.startswith("average.") for name in parting.parameters)


def test_an_average_that_is_lost_sight_of_is_said_to_be():
    result = diff(*[partial(train, 30, kept_in="new lists")] * 2, None).result
    assert result.verdict == "identical" and "plain tensors" in result.notes[0]


def logs(kept, parts=1):
    """Keeps a tensor with the shape of a weight, which has no effect on the training."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    optimizer, log = torch.optim.SGD(model.parameters(), lr=1e-5), {}
    for _ in range(4):
        optimizer.zero_grad()
        for x in torch.randn(32, 8).chunk(parts):
            y = model(x)
            (mse_loss(y, x[:, :4]) / parts).backward()
        update = -model[2].weight.detach()
        optimizer.step()
        update = update + model[2].weight.detach()
        log[kept] = {
            "update": update,
            "last outputs": y.detach().mean(0),
            "gradient": 100 * parts * model[0].weight.grad,
            "weight": model[0].weight.detach().clone(),
            "bias": model[0].bias.detach().clone(),
        }[kept]


@pytest.mark.parametrize("kept", ["update", "last outputs", "gradient"])
def test_what_is_kept_for_a_log_is_no_copy_of_the_weights(kept):
    result = diff(partial(logs, kept), partial(logs, kept, parts=4), None).result
    assert (result.verdict, result.notes) == ("rounding", [])


def test_copies_of_other_weights_are_not_compared_and_that_is_said():
    result = diff(partial(logs, "weight"), partial(logs, "bias"), None).result
    assert result.verdict == "identical" and "different sizes" in result.notes[0]


@pytest.mark.parametrize("kept_in", ["list", "new tensors"])
def test_an_average_that_starts_from_zero_is_followed(kept_in):
    assert parting_of({"decay": 0.9}, kept_in=kept_in, start=0).stage == "state"


def test_a_run_that_goes_on_is_not_identical():
    parting = parting_of({"steps": 8})
    assert (parting.step, parting.message) == (6, "B trains on where A has ended")
    assert diff(train, partial(train, 8), 4).result.verdict == "identical"


def test_batch_norm_is_named_where_it_explains_a_difference():
    parting = parting_of({"parts": 2})
    assert (parting.stage, parting.module) == ("forward", "model.1")
    assert parting.message.startswith("batch norm takes its statistics from other samples")


def with_closure(kind, lr=0.1, limit=0.1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = kind(model.parameters(), lr=lr)
    for x in torch.randn(4, 32, 8):

        def closure(x=x):
            optimizer.zero_grad()
            (loss := mse_loss(model(x), x[:, :1])).backward()
            nn.utils.clip_grad_norm_(model.parameters(), limit)
            return loss

        optimizer.step(closure=closure)


@pytest.mark.parametrize("kind", [torch.optim.Adam, partial(torch.optim.LBFGS, max_iter=4)])
def test_closures(kind):
    plain = partial(with_closure, kind)
    same = diff(plain, plain, None).result
    assert (same.verdict, same.steps) == ("identical", 4)
    parting = diff(plain, partial(plain, lr=0.2)).result.parting
    assert (parting.step, parting.stage) == (0, "update")
    assert diff(plain, partial(plain, limit=0.05)).result.parting.factor == pytest.approx(0.5, 1e-4)


def test_the_json_has_the_evidence_and_the_help_as_printed():
    found = diff(train, partial(train, last=2), None)
    result, printed = diff_json(found), " ".join(diff_text(found).plain.split())
    assert len(result["evidence"]) == 3 and len(result["help"]) == 1
    assert all(f"seen: {line}" in printed for line in result["evidence"])
    assert f"help: {result['help'][0]}" in printed


def in_turns(*changes):
    torch.manual_seed(0)
    maker, judge = nn.Linear(4, 2), nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    making = torch.optim.SGD(maker.parameters(), 0.1)
    judging = torch.optim.SGD(judge.parameters(), 0.2 if "rate" in changes else 0.1)
    for noise in torch.randn(3, 16, 4):
        made = maker(noise)
        if "stale" not in changes:
            judging.zero_grad()
        judge(made.detach()).square().mean().backward()
        judging.step()
        making.zero_grad()
        (judge(made) - 1).square().mean().backward()
        making.step()


@pytest.mark.parametrize(
    ("change", "step", "stage", "code"),
    [("rate", 0, "update", "judging.step()"), ("stale", 1, "backward", "judge(made.detach())")],
)
def test_of_two_optimizers_the_first_that_differs_is_blamed(change, step, stage, code):
    found = diff(in_turns, partial(in_turns, change))
    assert (found.result.parting.step, found.result.parting.stage) == (step, stage)
    assert found.site.code.startswith(code)


def test_an_optimizer_that_only_clears_while_the_update_is_made_by_hand():
    def loop(by_hand, late_rate=0.1):
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, x in enumerate(torch.randn(12, 8, 4)):
            optimizer.zero_grad()
            mse_loss(model(x), x[:, :1]).backward()
            with torch.no_grad():
                for weight in model.parameters() if by_hand else ():
                    weight -= (late_rate if step == 11 else 0.1) * weight.grad
            if not by_hand:
                optimizer.step()

    assert diff(partial(loop, False), partial(loop, True), None).result.verdict == "rounding"
    parting = diff(partial(loop, False), partial(loop, True, 0.2), None).result.parting
    assert (parting.step, parting.stage) == (11, "update")
