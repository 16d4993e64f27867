"""Under nn.DataParallel, gradlab says what it says of the bare model."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from imitations import data_parallel, imitate_gpus
from torch import nn
from torch.nn.parallel import _functions
from torch.utils.checkpoint import checkpoint

import gradlab
from gradlab._diagnosis.diagnose import diagnose
from gradlab._trace.events import Backward

STEPS = 20


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    imitate_gpus(monkeypatch)


class Net(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.body, self.head = case, nn.Linear(8, 16), nn.Linear(16, 3)
        self.drop = nn.Dropout(0.2 if case == "trains in eval" else 0.0)
        if case in ("unused layer", "two heads", "head not in the loss", "losses inside"):
            self.extra = nn.Linear(16, 3)

    def forward(self, x, y):
        if self.case == "checkpoint":
            hidden = checkpoint(self.body, x.requires_grad_(), use_reentrant=True)
        else:
            with torch.no_grad() if self.case == "no_grad inside" else contextlib.nullcontext():
                hidden = self.body(x)
        hidden = self.drop(hidden.tanh())
        if self.case == "nan":
            hidden = hidden.sqrt()
        logits = self.head(hidden.detach() if self.case == "detach" else hidden)
        if self.case == "softmax twice":
            return logits.softmax(1)
        if self.case == "loss inside":
            return F.cross_entropy(logits, y)
        if self.case == "losses inside":
            main = F.cross_entropy(logits, y)
            aux = F.cross_entropy(self.extra(hidden), y)
            return main + 0.5 * aux
        return (logits, self.extra(hidden)) if "head" in self.case else logits


class Outer(nn.Module):
    """Only a part of it is wrapped, and that has no code of the user's."""

    def __init__(self, case, wrap):
        super().__init__()
        self.case, self.head = case, nn.Linear(16, 3)
        self.body = wrap(nn.Sequential(nn.Linear(8, 16), nn.Tanh()))

    def forward(self, x, y):
        with torch.no_grad() if self.case == "part under no_grad" else contextlib.nullcontext():
            hidden = self.body(x)
        return self.head(hidden)


def loss_of(case, out, y):
    if case in ("loss inside", "losses inside"):
        return out.mean()
    if case == "two heads":
        main = F.cross_entropy(out[0], y)
        aux = F.cross_entropy(out[1], y)
        return main + aux
    return F.cross_entropy(out[0] if "head" in case else out, y)


def train(case, devices):
    """The norms of each step's gradients."""
    torch.manual_seed(0)
    wrap = (lambda part: data_parallel(part, devices)) if devices else (lambda part: part)
    model = Outer(case, wrap) if case.startswith("part") else wrap(Net(case))
    named = {name.replace("module.", ""): weight for name, weight in model.named_parameters()}
    if "frozen" in case:
        named["body.weight" if "body.weight" in named else "body.0.weight"].requires_grad_(False)
    if case == "nan weight":
        nn.init.constant_(named["head.weight"], torch.nan)
    optimizer = torch.optim.Adam([p for p in named.values() if p.requires_grad], lr=0.01)
    norms = []
    for step in range(STEPS):
        x = torch.randn(32, 8)
        y = x[:, :3].argmax(1)
        if case == "trains in eval" and step == 4:
            model.eval()
            with torch.no_grad():
                F.cross_entropy(model(x, y), y)
        loss = loss_of(case, model(x, y), y)
        if case != "no zero_grad":
            optimizer.zero_grad()
        loss.backward()
        norms.append(
            {name: p.grad.norm().item() for name, p in named.items() if p.grad is not None}
        )
        optimizer.step()
    return norms


def watched(case, devices, **options):
    with gradlab.watch(**options) as trace:
        train(case, devices)
    assert trace._record.failure is None
    assert not trace._record.unseen
    return trace


def said(trace):
    findings = [(f.severity, f.rule, f.line, f.message) for f in trace.findings()]
    return findings, [(row["loss"], row["module"], row["status"]) for row in trace.routes()]


CASES = {
    "correct": None,
    "loss inside": None,
    "losses inside": None,
    "two heads": None,
    "frozen weight": None,
    "checkpoint": None,
    "part": None,
    "part frozen": None,
    "part under no_grad": "graph-cut",
    "no_grad inside": "graph-cut",
    "detach": "graph-cut",
    "unused layer": "no-gradient",
    "head not in the loss": "no-gradient",
    "trains in eval": "wrong-mode",
    "softmax twice": "wrong-loss-input",
    "no zero_grad": "stale-gradient",
    "nan": "non-finite",
    "nan weight": "non-finite",
}


@pytest.mark.filterwarnings("ignore:Was asked to gather along dimension 0")
@pytest.mark.parametrize(("case", "rule"), CASES.items())
def test_findings_lines_and_routes_are_the_bare_models(case, rule):
    trace = watched(case, 2)
    assert "DataParallel" in {module.type for module in trace._record.modules.values()}
    assert [finding.rule for finding in trace.findings()] == ([rule] if rule else [])
    assert said(trace) == said(watched(case, 0))


@pytest.mark.parametrize("case", ["correct", "two heads", "detach"])
def test_the_recorded_norms_are_those_of_a_plain_run(case):
    expected, record = train(case, 0), watched(case, 2)._record
    passes = [event for event in record.events if isinstance(event, Backward)]
    assert len(passes) == STEPS
    for event, norms in zip(passes, expected, strict=True):
        names = {param: record.params[param].name.removeprefix("model.") for param in event.reached}
        recorded = {name: event.grads[param].norm for param, name in names.items()}
        assert recorded == pytest.approx(norms, rel=1e-4)


def test_watching_changes_no_gradient():
    with gradlab.watch():
        norms = train("two heads", 2)
    assert norms == train("two heads", 2)


def test_no_finding_calls_the_zeros_none():
    (finding,) = diagnose(watched("unused layer", 2)._record).findings
    assert "is just the data-parallel wrapper's zeros" in finding.evidence[0]


def test_the_replay_rules_are_not_checked_on_several_devices():
    reasons = {
        item.rule: item.reason for item in diagnose(watched("correct", 2)._record).not_checked
    }
    for rule in ("batch-mixing", "label-leak", "padding-leak", "input-ignored"):
        assert "nn.DataParallel" in reasons[rule]


@pytest.mark.parametrize("mixes", [False, True])
def test_the_replay_works_on_one_device(mixes):
    class Mixer(nn.Linear):
        def forward(self, x):
            return super().forward(x.T.reshape(x.shape) if mixes else x)

    torch.manual_seed(0)
    with gradlab.watch() as trace:
        model = data_parallel(Mixer(8, 3), 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(STEPS):
            x = torch.randn(32, 8)
            optimizer.zero_grad()
            F.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
            optimizer.step()
    diagnosis = diagnose(trace._record)
    assert [finding.rule for finding in diagnosis.findings] == ["batch-mixing"] * mixes
    assert not {"batch-mixing", "input-ignored"} & {item.rule for item in diagnosis.not_checked}


def test_a_subclass_of_one_of_its_functions_runs_its_own_code():
    class Doubling(_functions.Gather):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

    with gradlab.watch() as trace:
        assert Doubling.apply(torch.ones(())) == 2
    assert trace._record.failure is None


@pytest.mark.filterwarnings("ignore:Was asked to gather along dimension 0")
@pytest.mark.parametrize("case", ["loss inside", "losses inside"])
def test_the_mean_over_devices_is_no_second_division_by_the_window(case):
    torch.manual_seed(0)
    with gradlab.watch() as trace:
        model = data_parallel(Net(case), 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            for x in torch.randn(4, 32, 8):
                (model(x, x[:, :3].argmax(1)).mean() / 4).backward()
            optimizer.step()
    assert trace.findings() == []
