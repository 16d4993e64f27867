"""The verdict, the stage and the line, for whole training loops."""

import itertools
from functools import partial

import pytest
import torch
from in_process import diff, run
from torch import nn
from torch.nn.functional import mse_loss

from gradlab._comparison.result import Incomparable
from gradlab._views.diff import diff_json, diff_text
from gradlab._views.report.diff_page import diff_html


def train(*changes, width=8, lr=0.05):
    torch.manual_seed(torch.seed() if "unseeded" in changes else int("seed" in changes))
    body = nn.Sequential(nn.Linear(4, width), nn.Tanh())
    head = nn.Linear(width, 1)
    spare = nn.Linear(2, 2) if "spare" in changes else nn.Identity()
    body[0].bias.requires_grad_("frozen" not in changes)
    params = [*body.parameters(), *head.parameters(), *spare.parameters()]
    decay = 0.3 * ("decay" in changes)
    optimizer = torch.optim.AdamW(params, lr, weight_decay=decay, fused="fused" in changes)
    scaler = torch.amp.GradScaler("cpu", 256.0, enabled="scaler" in changes)
    parts = 4 if {"split", "undivided"} & {*changes} else 1
    for step in itertools.count():
        batch = torch.randn(16, 4, generator=torch.Generator().manual_seed(step))
        batch[0] += "batch" in changes and step == 2
        if "stale" not in changes:
            optimizer.zero_grad()
        for x in batch.chunk(parts):
            with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in changes):
                features = body(x)
                y = head(features.detach() if "detach" in changes else features)
            loss = mse_loss(y.float(), x[:, :1] ** 2) + features.float().square().mean()
            scaler.scale(loss if "undivided" in changes else loss / parts).backward()
        if "closure" in changes:
            optimizer.step(lambda: None)
        else:
            scaler.step(optimizer)
            scaler.update()
        if "clamp" in changes:
            head.weight.data.clamp_(-0.1, 0.1)
        if "evaluate" in changes:
            with torch.no_grad():
                head(body(torch.ones(3, 4)))


def against(changes, steps=3, **options):
    return diff(train, partial(train, *changes.split(), **options), steps)


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ("evaluate", "identical"),
        ("closure", "identical"),
        ("scaler", "identical"),
        ("split", "rounding"),
        ("split scaler fused", "rounding"),
        ("autocast", "rounding"),
    ],
)
def test_an_equivalent_loop(changes, verdict):
    assert against(changes).result.verdict == verdict


@pytest.mark.parametrize(
    ("changes", "step", "stage", "code"),
    [
        ("seed", 0, "weights", "nn.Linear(4, width)"),
        ("batch", 2, "data", "body(x)"),
        ("batch autocast", 2, "data", "body(x)"),
        ("detach", 0, "backward", "features.detach()"),
        ("stale split", 1, "backward", "scaler.scale("),
        ("decay", 0, "update", "scaler.step(optimizer)"),
        ("decay split", 0, "update", "scaler.step(optimizer)"),
        ("clamp", 0, "update", "head.weight.data.clamp_("),
    ],
)
def test_a_fault_is_found_at_its_step_stage_and_line(changes, step, stage, code):
    found = against(changes)
    parting = found.result.parting
    assert (found.result.verdict, parting.step, parting.stage) == ("different", step, stage)
    assert found.site.code.startswith(code)


def test_a_frozen_parameter_is_the_only_one_named():
    assert against("frozen").result.parting.parameters == ["body.0.bias"]


def test_a_cut_that_only_a_makes_is_shown_in_a():
    text = diff_text(diff(partial(train, "detach"), train)).plain
    assert "only A cuts the graph" in text and "B has no such cut" in text


def test_a_factor_comes_with_its_usual_cause():
    parting = against("undivided").result.parting
    assert parting.factor == pytest.approx(4, rel=1e-5)
    assert "not divided by its 4 backward passes" in parting.help


def test_rounding_that_grows_stays_rounding_and_says_what_it_hides():
    def chaotic(parts):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for batch in torch.randn(150, 8, 4):
            optimizer.zero_grad()
            for x in batch.chunk(parts):
                (5 * model(x)).sin().sum().backward()
            optimizer.step()

    result = diff(partial(chaotic, 1), partial(chaotic, 2), None, reruns := []).result
    assert (result.verdict, result.steps) == ("rounding", 150)
    assert [variant.precision for variant in reruns] == ["float64"]
    assert max(gap.seen for gap in result.overall.values()) > 0.1
    assert any("rounding could also cause" in note for note in result.notes)


def test_an_unseeded_script_is_told_so():
    with pytest.raises(Incomparable, match=r"A is not repeatable.*initial weights"):
        diff(partial(train, "unseeded"), train)


def test_other_models_are_not_compared_and_an_extra_part_is_listed():
    with pytest.raises(Incomparable, match=r"only B has `body.0.weight` \[9, 4\]"):
        against("", width=9)
    result = against("spare").result
    assert (result.verdict, result.only_in_b) == ("identical", ["spare.weight", "spare.bias"])


def by_hand(rate):
    torch.manual_seed(0)
    w = torch.randn(5, requires_grad=True)
    for _ in range(4):
        (w**4).sum().backward()
        with torch.no_grad():
            w -= rate * w.grad
        w.grad = None


def test_an_update_by_hand_is_compared_too():
    assert diff(partial(by_hand, 0.01), partial(by_hand, 0.01)).result.verdict == "identical"
    parting = diff(partial(by_hand, 0.01), partial(by_hand, 0.02)).result.parting
    assert (parting.step, parting.stage) == (0, "update")
    assert "B's update is 2 times A's" in parting.seen


def test_variable_names_do_not_matter():
    def plain():
        torch.manual_seed(0)
        first, second = nn.Linear(3, 3), nn.Linear(3, 3)
        second(first(torch.ones(3))).sum().backward()

    def bundled():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        net(torch.ones(3)).sum().backward()

    result = diff(plain, bundled).result
    assert (result.verdict, result.only_in_a, result.only_in_b) == ("identical", [], [])


def test_sketching_changes_neither_the_weights_nor_the_generator():
    def noisy(ends):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(True), nn.Dropout(), nn.BatchNorm1d(4))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            model(torch.randn(8, 4)).exp().sum().backward()
            optimizer.step()
        ends.append([torch.get_rng_state(), *model.state_dict().values()])

    noisy(ends := [])
    assert len(run(partial(noisy, ends), None).record.sketches) == 3 + 1  # and the end
    assert all(map(torch.equal, *ends))


def take_turns(nudged=None):
    torch.manual_seed(0)
    pool = nn.ModuleList(nn.Linear(4, 4) for _ in range(8))
    optimizer = torch.optim.SGD(pool.parameters(), 0.1)
    for step in range(6):
        pool[step](torch.ones(2, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == nudged:
            pool[7].weight.data += 0.5


def test_an_idle_parameter_is_stored_once_and_still_compared():
    sketches = run(take_turns, None).record.sketches
    # The layer whose turn it is, and the one whose gradient has just gone.
    assert [len(step.params) for step in sketches.values()] == [16, 4, 4, 4, 4, 4, 16]
    assert diff(take_turns, take_turns, None).result.verdict == "identical"
    parting = diff(take_turns, partial(take_turns, 3), None).result.parting
    assert (parting.step, parting.stage, parting.parameters) == (3, "update", ["pool.7.weight"])


def test_a_write_through_data_between_two_modules_shows_in_the_taps():
    def clamped():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        hidden = model[0](torch.ones(2, 4))
        hidden.data.fill_(3.0)
        model[1](hidden).sum().backward()
        optimizer.step()

    taps = [tap for tap in run(clamped, None).record.sketches[0].taps if tap.side != "op"]
    assert [tap.side for tap in taps] == ["in", "out", "in", "out"]
    assert taps[1].value.squares != pytest.approx(72) == taps[2].value.squares


def test_the_json_has_every_key_and_the_page_keeps_text_as_text():
    found = against("detach")
    assert diff_json(found)["file"] == "test_diff_runs.py"
    same = diff_json(against(""))
    assert [same[key] for key in ("step", "stage", "factor", "module", "file", "line")] == [
        None
    ] * 6
    page = diff_html(found, "<script>.py", "b.py")
    assert "<script>" not in page and "<mark>features.detach()</mark>" in page
    assert page.count('class="apart"') == 1 and page.count('class="same"') == 1


def test_steps_by_hand_are_counted_when_zero_grad_comes_first():
    def loop():
        model = nn.Linear(2, 2)
        for _ in range(60):
            model.zero_grad()
            model(torch.ones(2)).sum().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad

    record = run(loop, 40).record
    assert (record.steps, record.stopped_early, len(record.sketches)) == (40, True, 40 + 1)


def test_a_bias_before_batch_norm_has_only_noise_to_compare():
    def loop(layout):
        torch.manual_seed(0)
        blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(4)]
        model = nn.Sequential(*itertools.chain(*blocks)).to(memory_format=layout)
        model(torch.randn(16, 8, 16, 16)).mean((2, 3)).logsumexp(1).mean().backward()

    runs = (partial(loop, layout) for layout in (torch.contiguous_format, torch.channels_last))
    assert diff(*runs).result.verdict == "rounding"
