"""The released Python API: its names, its signatures, and the members of what it returns."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import graphviz
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import gradlab
import gradlab.testing

SIGNATURES = {
    "watch": "*unnamed, tensors=False, attribute=False, deep=False, **named",
    "load": "path",
    "graph": "losses, modules=None, style='gradlab'",
    "attribute": "losses, modules=None",
    "Trace.grads": "self, check=3, step=0, optimizer=None",
    "Trace.moved": "self, step=0",
    "Trace.timeline": "self",
    "Trace.history": "self",
    "Trace.scalars": "self, depth=2",
    "Trace.routes": "self",
    "Trace.attribution": "self, step=None",
    "Trace.findings": "self, select=None, ignore=None",
    "Trace.why": "self, name",
    "Trace.graph": "self, step=0",
    "Trace.plot": "self, step=0",
    "Trace.plot_history": "self",
    "Trace.save": "self, path",
    "testing.assert_no_findings": "trace, *, select=None, ignore=None",
    "testing.assert_reaches": "loss, target, *, trace=None",
    "testing.assert_isolated": "loss, target, *, trace=None",
    "testing.assert_grad_sums": (
        "trace, expected, *, check=3, step=0, optimizer=None, rtol=1e-4, atol=0.0"
    ),
    "testing.assert_additive": "losses, modules=None, *, total=None, rtol=None, atol=None",
}
BY_POSITION = inspect.Parameter.POSITIONAL_OR_KEYWORD


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_still_fits_the_signature(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    present = inspect.signature(eval(f"gradlab.{name}")).parameters
    for key, parameter in released.items():
        assert (present[key].kind, present[key].default) == (parameter.kind, parameter.default)
    positional = [key for key in released if released[key].kind == BY_POSITION]
    assert list(present)[: len(positional)] == positional
    assert all(
        present[key].default is not inspect.Parameter.empty for key in present - released.keys()
    )


def one_weight():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


def train(steps=2, **options):
    """SGD at 0.1 on w ** 2 + 0.5 * |w| from w = 1, with a third term that is cut from `probe`."""
    model, probe = one_weight(), one_weight()
    optimizer = torch.optim.SGD([model.weight, probe.weight], lr=0.1)
    with gradlab.watch(model=model, probe=probe, **options) as trace:
        for _ in range(steps):
            optimizer.zero_grad()
            output = model(torch.ones(1))
            fit, size = output.square().sum(), output.abs().sum()
            aux = probe(output).sum().item()
            loss = fit + 0.5 * size + aux
            loss.backward()
            optimizer.step()
    return trace


def line_of(text):
    lines, first = inspect.getsourcelines(train)
    return next(number for number, line in enumerate(lines, first) if text in line)


@pytest.fixture(scope="module", params=["watched", "loaded"])
def trace(request, tmp_path_factory):
    watched = train(tensors=True, attribute=True)
    path = tmp_path_factory.mktemp("release") / "trace.json"
    watched.save(path)
    assert json.loads(path.read_text()).keys() == {"format", "version", "trace"}
    return watched if request.param == "watched" else gradlab.load(path)


def test_snapshots_at_the_four_checks(trace):
    assert isinstance(trace, gradlab.Trace)
    assert trace.steps == 2
    assert trace.grads(1) == trace.grads(2) == {"model.weight": None, "probe.weight": None}
    grad = trace.grads(check=3, step=0, optimizer="optimizer")["model.weight"]
    assert (grad.sum, grad.norm, grad.absmax, [*grad.head]) == (2.5, 2.5, 2.5, [2.5])
    assert (grad.zero, grad.finite, grad.tensor.tolist()) == (False, True, [[2.5]])
    assert trace.grads(4, step=-1)["model.weight"].sum == 2 * 0.75 + 0.5
    assert trace.moved() == {"model.weight": True, "probe.weight": False}


def test_the_plain_records(trace):
    events = [record["event"] for record in trace.timeline()]
    assert events == ["zero_grad", "backward", "step"] * 2
    assert trace.timeline()[0].keys() >= {"step", "effective", "note", "file", "line"}
    first = next(record for record in trace.history() if record["parameter"] == "model.weight")
    assert (first["step"], first["norm"], first["update_ratio"]) == (0, 2.5, pytest.approx(0.25))
    routes = {(record["loss"], record["module"]): record for record in trace.routes()}
    assert [routes[loss, "probe"]["status"] for loss in ("fit", "aux")] == ["unused", "cut"]
    assert routes["fit", "model"]["status"] == "reached"
    cut = routes["aux", "probe"]
    assert (Path(cut["file"]).name, cut["line"]) == (Path(__file__).name, line_of(".item()"))
    assert {key: value for key, value in trace.scalars().items() if key.startswith("grad")} == {
        "grad/norm": 2,
        "grad/parameters": 2,
        "grad/none": 1,
        "grad/zero": 0,
        "grad/non_finite": 0,
        "grad_norm/model": 2,
    }


def test_findings_and_why(trace):
    [finding] = trace.findings()
    assert (finding.rule, finding.severity, finding.step) == ("graph-cut", "warning", 0)
    assert (Path(finding.file).name, finding.line) == (Path(__file__).name, line_of(".item()"))
    assert [*finding.parameters] == ["probe.weight"]
    assert finding.message and finding.help and finding.evidence
    assert "warning[graph-cut]" in str(finding)
    assert any(r.file == finding.file and r.line and r.label for r in finding.related)
    assert trace.findings(select=["graph-cut"]) == [finding]
    assert trace.findings(ignore=["graph-cut"]) == []
    assert str(finding.line) in trace.why("probe")


def assert_splits_the_gradient(result):
    assert {"fit", "size"} <= {*result.losses}
    assert not result.rank_local
    assert (result.norm("fit"), result.norm(loss="size", module="model")) == (2, 0.5)
    assert result.share(loss="fit", module="model.weight") == pytest.approx(0.8)
    assert result.cosine(first="fit", second="size", module="model") == pytest.approx(1)
    assert result.norm("fit", "probe") is None
    assert all(row.keys() >= {"module", "loss", "norm", "share"} for row in result.table(depth=1))


def test_the_attribution_of_a_run(trace):
    assert_splits_the_gradient(trace.attribution(step=0))
    assert trace.attribution().norm("fit") == 1.5


def test_the_pictures_of_a_run(trace):
    assert isinstance(trace.graph(), graphviz.Digraph)
    assert isinstance(trace.plot(), Figure)
    assert isinstance(trace.plot_history(), Figure)
    assert "<iframe" in trace._repr_html_()


def test_live_tensors():
    modules = {"model": one_weight(), "probe": one_weight()}
    output = modules["model"](torch.ones(1))
    losses = {"fit": output.square().sum(), "size": 0.5 * output.sum()}
    assert_splits_the_gradient(gradlab.attribute(losses, modules=modules))
    for style in ("gradlab", "torchviz"):
        assert "model.weight" in gradlab.graph(losses, modules, style=style).source
    gradlab.testing.assert_additive(losses, modules, total=sum(losses.values()))
    with pytest.raises(AssertionError):
        gradlab.testing.assert_additive(losses, modules, total=losses["fit"])


def test_the_fixture_and_the_assertions_on_a_trace(gradlab_trace):
    body, head = nn.Linear(2, 2), nn.Linear(2, 1)
    loss = head(body(torch.ones(3, 2)).detach()).sum()
    gradlab.testing.assert_reaches(loss, head)
    loss.backward()
    gradlab.testing.assert_isolated("loss", "body", trace=gradlab_trace)
    gradlab.testing.assert_grad_sums(gradlab_trace, {"body": None, "head.bias": 3.0})
    gradlab.testing.assert_no_findings(gradlab_trace, select=["non-finite"])
    with pytest.raises(AssertionError):
        gradlab.testing.assert_reaches(loss, body)
    with pytest.raises(LookupError):
        gradlab.testing.assert_reaches("lost", "body", trace=gradlab_trace)


def test_a_long_run_keeps_the_steps_that_were_asked_for():
    trace = train(steps=400, deep=range(250, 252))
    assert trace.steps == 400
    assert all(trace.grads(3, step)["model.weight"].head for step in (0, 19, 250, 251))
    assert trace.grads(3, -1)["model.weight"].finite
    with pytest.raises(AssertionError, match="graph-cut"):
        gradlab.testing.assert_no_findings(trace)


@pytest.mark.notebook
def test_the_cell_magic_takes_its_options_and_keeps_the_trace(tmp_path):
    cell = """%%gradlab trace --steps 3 --deep 0:2 --why weight --attribute \
--select stale-gradient,graph-cut --ignore graph-cut --html a.html --json b.json --save c.json
for _ in range(5):
    weight.square().sum().backward()
    optimizer.step()
"""
    cells = [
        "%load_ext gradlab\nimport torch\nweight = torch.ones(1, requires_grad=True)",
        "optimizer = torch.optim.SGD([weight], lr=0.1)",
        cell,
        "assert (trace.steps, [f.rule for f in trace.findings()]) == (3, ['stale-gradient'])",
    ]
    program = (
        "from IPython import InteractiveShell\n"
        f"for cell in {cells!r}:\n"
        "    InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()"
    )
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {path.name for path in tmp_path.iterdir()} >= {"a.html", "b.json", "c.json"}
