"""Lines and names when an installed library holds the loop, and when it only helps the user's."""

import gc
import linecache
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import gradlab


def text(file, line):
    return linecache.getline(str(file), line).strip()


def cells(trace):
    return {(cell["loss"], cell["module"]): cell for cell in trace.routes()}


def losses(trace):
    return {cell["loss"] for cell in trace.routes()}


def optimizers(trace):
    return {info.name for info in trace._record.optimizers.values()}


def test_a_librarys_losses_models_and_cuts_have_its_own_names_and_lines(coach):
    with gradlab.watch() as trace:
        agent = coach.Agent()
        agent.learn(1)  # even the first step is right
    table = cells(trace)
    assert {key for key, cell in table.items() if cell["status"] == "reached"} == {
        ("critic_loss", "agent.critic"),
        ("actor_loss", "agent.critic"),
        ("actor_loss", "agent.actor"),
    }
    cut = table["critic_loss", "agent.target"]
    assert cut["status"] == "cut" and text(cut["file"], cut["line"]).endswith("# target")
    assert optimizers(trace) == {"actor_optimizer", "critic_optimizer"}


def test_wrappers_do_not_displace_the_librarys_loop_at_either_depth(coach):
    with gradlab.watch() as trace:
        agent = coach.Agent()
        agent.learn(30)
    assert not trace.findings()
    for step in (0, 29):
        events = [event for event in trace.timeline() if event["step"] == step][:4]
        comments = [text(e["file"], e["line"]).partition("# ")[2] for e in events]
        assert comments == ["zero_grad", "backward", "clip", "step"]
    last = [event for event in trace.timeline() if event["event"] == "backward"][-1]
    assert text(last["file"], last["line"]) == "actor_loss.backward()"


def test_forward_and_backward_in_separate_helpers(coach, booster):
    model = booster.Regressor()
    with gradlab.watch() as trace:
        coach.Runner(model).run(3)
    assert {cell["loss"]: cell["weight"] for cell in trace.routes()} == pytest.approx(
        {"fit": 1, "size": 0.1}
    )
    assert cells(trace)["size", "model.head"]["status"] == "unused"
    assert optimizers(trace) == {"optimizer"}


def test_the_users_names_beat_those_of_the_library_that_calls_them(coach):
    class Lit(nn.Linear):
        def training_step(self, x):
            error = self(x).square()
            objective = error.mean()
            return objective

    with gradlab.watch() as trace:
        fitter = coach.Fitter()
        fitter.fit(Lit(4, 1), 3)
    assert set(cells(trace)) == {("objective", "Lit")}
    assert optimizers(trace) == {"optimizer"}
    assert not trace.findings()


def test_a_finding_begins_at_the_users_call_and_shows_the_librarys_line(coach):
    with gradlab.watch() as trace:
        agent = coach.Agent(broken=True)
        agent.learn(4)
    [finding] = trace.findings()
    assert finding.rule == "graph-cut"
    assert text(finding.file, finding.line) == "agent.learn(4)"
    inner = finding.related[0]
    assert text(inner.file, inner.line).endswith("# fault")
    shown = str(finding)
    assert shown.index("agent.learn(4)") < shown.index("actions.detach()")
    assert f"leads to coach.py:{inner.line}" in shown
    assert f"ignore[graph-cut]` to line {finding.line}" in shown
    page = trace._repr_html_()
    assert f"leads to coach.py:{inner.line}" in page and "actions.detach()" in page


def test_a_comment_on_the_users_call_silences_a_finding_in_the_library(coach):
    with gradlab.watch() as trace:
        agent = coach.Agent(broken=True)
        agent.learn(4)  # gradlab: ignore[graph-cut]
    assert trace.steps == 4 and not trace.findings()


def test_the_librarys_lines_survive_saving(coach, tmp_path):
    with gradlab.watch() as trace:
        coach.Agent(broken=True).learn(4)
    trace.save(tmp_path / "trace.json")
    [finding] = gradlab.load(tmp_path / "trace.json").findings()
    assert "actions.detach()" in str(finding) and "`actor`" in str(finding)


@pytest.mark.parametrize("closure", [False, True])
def test_under_the_users_loop_every_line_is_the_users(booster, closure):
    with gradlab.watch() as trace:
        model = booster.Regressor()
        wrapper = booster.Booster(torch.optim.SGD(model.parameters(), 0.01))

        def passes():
            wrapper.zero_grad()
            x = torch.randn(8, 4)
            main, extra = model(x), model.encode(x).abs().mean()
            wrapper.backward(main + extra)
            wrapper.clip(model.parameters())

        for _ in range(3):
            if not closure:
                passes()
            wrapper.step(passes if closure else None)
    files = {site.file for site in trace._record.sites.values()} - {"<string>"}  # xdist's start
    assert set(map(Path, files)) == {Path(__file__)}
    assert losses(trace) == {"main", "extra"}
    assert not trace.findings()


def test_a_look_at_a_librarys_frames_changes_no_result_and_keeps_no_graph(coach):
    def train():
        torch.manual_seed(0)
        agent, outputs = coach.Agent(), []
        agent.actor.register_forward_hook(lambda m, x, out: outputs.append(weakref.ref(out)))
        agent.learn(3)
        return agent.policy.state_dict(), [output() for output in outputs]

    expected, _ = train()
    gc.disable()
    try:
        with gradlab.watch():
            weights, alive = train()
    finally:
        gc.enable()
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert alive == [None] * 3


def test_a_librarys_shell_adds_no_prefix(booster):
    with gradlab.watch() as trace:
        model = booster.Shell(nn.Linear(4, 1))
        model(torch.ones(4)).sum().backward()
    assert set(trace.grads()) == {"model.weight", "model.bias"}


def test_attributes_of_self_are_named_without_it():
    class Experiment:
        def __init__(self):
            self.net = nn.Linear(4, 1)
            self.scale = torch.ones((), requires_grad=True)
            self.optimizer = torch.optim.SGD([*self.net.parameters(), self.scale], 0.01)

        def step(self):
            self.fit = (self.scale * self.net(torch.ones(4))).square().mean()
            self.decay = self.net.weight.square().sum()
            self.total = self.fit + self.decay
            self.total.backward()
            self.optimizer.step()

    with gradlab.watch() as trace:
        Experiment().step()
    assert losses(trace) == {"fit", "decay"}
    assert set(trace.grads()) == {"net.weight", "net.bias", "scale"}
    assert optimizers(trace) == {"optimizer"}


def test_a_missing_division_is_put_on_the_function_that_the_library_calls(coach):
    class Mine(coach.Accumulator):
        def compute_loss(self, model, x):
            return model(x).square().mean()  # undivided

    with gradlab.watch() as trace:
        Mine().train(nn.Linear(4, 1), 3)
    [finding] = trace.findings()
    assert finding.rule == "accumulation-scale"
    assert text(finding.file, finding.line).endswith("# undivided")
    assert "`compute_loss`" in finding.help and "micro_loss" not in finding.help
