"""case-a to case-d through `gradlab run`, against the published figures and plain torch."""

import contextlib
import functools
import gzip
import html
import io
import json
import math
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from gradlab._cases.fashion_mnist import BUNDLED

from gradlab._cli.main import main
from gradlab._teaching import catalogue

G1 = [1.2601e17, 1.6547e17, 2.1513e17, 2.2090e17, 2.1946e17]
TWO_G1 = [2.5202e17, 3.3093e17, 4.3025e17, 4.4181e17, 4.3891e17]
G2 = [1.2593e19, 1.6537e19, 2.1500e19, 2.2077e19, 2.1932e19]
G12 = [1.2724e19, 1.6708e19, 2.1722e19, 2.2306e19, 2.2159e19]
H = [1.8269e20] * 5
SAMPLES = ("model.conv1.weight", "model2.fc.weight")
OPTIONS = ("loss1", "loss2", "sum", "twice", "retain")
# For each option, the first values of SAMPLES. In the error cells, as they are when it is raised.
DETACHED = [(G1, None), (None, H), (G1, H), (G1, H), (G1, H)]
TABLE = {
    "case-a": [(G1,), (G1,), (TWO_G1,), (G1,), (TWO_G1,)],
    "case-b": [(G1, None), (G2, H), (G12, H), (G1, H), (G12, H)],
    "case-c": DETACHED,
    "case-d": DETACHED,
}
ERRORS = {("case-a", "twice"), ("case-b", "twice")}
TWO_RANKS = "--backend accelerate --processes 2"


@dataclass
class Result:
    json: dict
    text: str
    out: Path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    @functools.cache
    def run(args):
        folder = tmp_path_factory.mktemp("run")
        out, document = folder / "[bold]out", folder / "result.json"
        with contextlib.redirect_stdout(io.StringIO()) as text:
            assert main(["run", *args.split(), "--out", str(out), "--json", str(document)]) == 0
        strict = json.loads(document.read_text(), parse_constant=pytest.fail)
        return Result(strict, text.getvalue(), out)

    return run


def assert_launch(result, flags):
    ranks = 2 if "--processes 2" in flags else 1
    backend = "accelerate" if "accelerate" in flags else "torch"
    assert (result["backend"], result["world_size"]) == (backend, ranks)
    assert result["ranks_agree"]
    assert result["wrappers"]["model"] == ("DistributedDataParallel" if ranks == 2 else "Net")
    assert result["wrappers"]["optimizer"] == (
        "AcceleratedOptimizer" if backend == "accelerate" else "Adam"
    )


@pytest.mark.parametrize(
    "flags", ["", "--backend accelerate", pytest.param(TWO_RANKS, marks=pytest.mark.ranks)]
)
@pytest.mark.parametrize("case", TABLE)
def test_reference_table(run, case, flags):
    result = run(f"{case} {flags}".strip()).json
    assert_launch(result, flags)
    assert list(result["runs"]) == list(OPTIONS)
    for option, cell in zip(OPTIONS, TABLE[case], strict=True):
        error, checks = result["runs"][option]["error"], result["runs"][option]["checks"]
        assert list(checks) == ["1", "2", "3", "4"]
        assert len(checks["3"]) == (8 if case == "case-a" else 10)
        assert checks["1"] == checks["2"] == dict.fromkeys(checks["3"])
        for name, expected in zip(SAMPLES, cell, strict=False):
            grad = checks["3"][name]
            assert (grad and grad["head"]) == (expected and pytest.approx(expected, rel=1e-3))
        assert all(0 < grad["norm"] < math.inf for grad in checks["3"].values() if grad)
        if (case, option) in ERRORS:
            assert "Trying to backward through the graph a second time" in error
            assert checks["4"] == {}
        else:
            assert error is None
            assert checks["4"] == checks["3"]


@pytest.mark.parametrize(
    ("args", "tolerance"),
    [
        ("case-a", 1e-5),
        ("case-c", 1e-5),
        ("case-d", 1e-5),
        # Only here do unequal gradients meet. Plain torch's float32 rounding is 1.3e-5 on some
        # CPUs, and float64 shows that rounding is all there is.
        ("case-b", 1e-4),
        ("case-b --dtype float64", 1e-12),
    ],
)
def test_gradients_add(run, args, tolerance):
    result = run(args).json
    one, two, total = (result["runs"][key]["checks"]["3"] for key in ("loss1", "loss2", "sum"))
    for name in total.keys() & SAMPLES:
        heads = [part[name]["head"] for part in (one, two) if part[name]]
        added = [sum(values) for values in zip(*heads, strict=True)]
        assert total[name]["head"] == pytest.approx(added, rel=tolerance)
    assert result["additivity"]["holds"]
    assert result["additivity"]["gap"] <= tolerance


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("case", "flags"),
    [("case-a", "--processes 2"), ("case-b", TWO_RANKS), ("case-d", TWO_RANKS)],
)
def test_two_ranks_match_one_process_at_batch_4(run, case, flags):
    alone = run(f"{case} --batch-size 4").json
    shared = run(f"{case} --batch-size 4 {flags}").json
    assert_launch(shared, flags)
    for option in OPTIONS:
        for check, grads in alone["runs"][option]["checks"].items():
            actual = shared["runs"][option]["checks"][check]
            assert actual.keys() == grads.keys()
            for name, grad in grads.items():
                assert numbers(actual[name]) == pytest.approx(numbers(grad), rel=1e-4), option


def numbers(grad):
    return [grad["sum"], grad["norm"], *grad["head"]] if grad else []


def test_batch_and_dtype_match_plain_torch(run):
    def load(name, header, count):
        data = gzip.decompress((BUNDLED / name).read_bytes())
        return torch.tensor(list(data[header : header + count]))

    x = (load("train-images-idx3-ubyte.gz", 16, 4 * 784).view(4, 1, 28, 28) / 255 - 0.5) / 0.5
    target = load("train-labels-idx1-ubyte.gz", 8, 4)[:, None]
    ones = functools.partial(torch.ones, dtype=torch.float64)
    weight = ones(1024, 1000, requires_grad=True)
    x = F.max_pool2d(F.conv2d(x.double(), ones(32, 1, 5, 5)).relu(), 2)
    x = F.max_pool2d(F.conv2d(x, ones(64, 32, 5, 5)).relu(), 2)
    output = (x.flatten(1) @ weight).relu() @ ones(1000, 10)
    ((output @ ones(10, 10) - target) ** 2).mean().backward()

    result = run("case-b --backward b --batch-size 4 --dtype float64").json
    assert list(result["runs"]) == ["loss2"]
    grad = result["runs"]["loss2"]["checks"]["3"]["model.fc1.weight"]
    assert grad["norm"] == pytest.approx(weight.grad.norm().item(), rel=1e-10)


def test_report_fits_80_columns_and_names_its_files(run):
    result = run("case-c")
    lines = [line for line in result.text.splitlines() if str(result.out.parent) not in line]
    assert max(map(len, lines)) <= 80
    for expected in ("detach", "Check1", "Check4", "grad(sum) = grad(loss1) + grad(loss2)"):
        assert expected in result.text
    assert all(any(line.startswith(option) for line in lines) for option in OPTIONS)
    files = {path.name: path for path in result.out.iterdir()}
    assert all(str(path) in result.text for path in files.values())
    assert b"<svg" in files["case-c-sum.svg"].read_bytes()
    assert "detach" in files["case-c-sum.dot"].read_text()
    assert "at case_c.py:" in files["report.html"].read_text()
    for name in ("case-c-sum.png", "case-c-sum-checks.png"):
        assert files[name].read_bytes().startswith(b"\x89PNG")


def test_the_page_opens_on_the_detach_with_the_terminals_figures(run):
    result = run("case-c")
    page = html.unescape((result.out / "report.html").read_text("utf-8"))
    first = page[page.index("<section") : page.index("</section>")]
    assert "<mark>output.detach()</mark>" in first and "fixture.py" not in first
    figures = re.findall(r"\d\.\d{4}e\+\d\d", result.text)
    assert any(float(figure) == pytest.approx(G1[0], rel=1e-3) for figure in figures)
    assert re.findall(r"\d\.\d{4}e\+\d\d", first) == figures
    (step,) = json.loads(re.search(r'id="data">(.*?)</script>', page, re.S)[1])["checks"]
    assert [code for _, code in step["lines"][2]] == ["run.backward(loss1 + loss2)"]


def test_an_expected_error_is_shown_and_torchviz_still_draws(run):
    result = run("case-b --backward d --graph torchviz")
    assert "RuntimeError: Trying to backward" in result.text
    source = (result.out / "case-b-twice-torchviz.dot").read_text()
    assert "AccumulateGrad" in source
    assert "model2.fc.weight" in source


def test_steps_train_on_and_the_checks_stay_the_first_steps(run):
    args = "case-c --backward loss1 --init xavier --batch-size 32"
    first, trained = run(args), run(f"{args} --steps 24")
    entry = trained.json["runs"]["loss1"]
    assert entry["checks"] == first.json["runs"]["loss1"]["checks"]
    assert entry["moved"] == [name for name in entry["checks"]["3"] if name.startswith("model.")]
    assert len(entry["losses"]) == 24
    assert entry["losses"][-1] < entry["losses"][0] / 2
    assert "100%" in trained.text
    header = (trained.out / "report.html").read_text("utf-8").partition("</header>")[0]
    assert "the first of 24 steps" in header and "1 step" not in header


def test_a_long_run_has_the_loss_of_every_step(run):
    losses = run("case-d --backward twice --init xavier --steps 70").json["runs"]["twice"]["losses"]
    assert len(losses) == 70
    assert min(losses) > 0


def test_overflow_is_reported_in_strict_json(run):
    result = run("case-c --dtype float16")
    assert result.json["runs"]["sum"]["checks"]["3"]["model.fc2.weight"]["norm"] in ("nan", "inf")
    assert not result.json["additivity"]["holds"]
    assert "overflowed" in result.text


@pytest.mark.slow
def test_a_case_runs_under_plain_python_without_gradlab():
    command = [sys.executable, "-X", "importtime", str(catalogue.find("case-c").script)]
    done = subprocess.run([*command, "--backward", "a"], capture_output=True, text=True, check=True)
    assert "model2.fc.weight.grad is None" in " ".join(done.stdout.split())
    assert "gradlab" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
