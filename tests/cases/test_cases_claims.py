"""retain-graph, and the path that every case with claims takes."""

import json
import shutil

import pytest

from gradlab._cli.main import main
from gradlab._teaching import catalogue


@pytest.mark.parametrize("flags", ["", "--backend accelerate --init xavier --batch-size 4"])
def test_retain_graph_claims_hold(flags, tmp_path):
    assert main(["run", "retain-graph", *flags.split(), "--json", str(tmp_path / "r.json")]) == 0
    result = json.loads((tmp_path / "r.json").read_text())
    assert result["case"] == "retain-graph"
    assert [claim["holds"] for claim in result["claims"]] == [True] * 8


def test_retain_graph_shows_the_error_the_gradients_and_the_bytes(capsys):
    assert main(["run", "retain-graph"]) == 0
    lines = capsys.readouterr().out.splitlines()

    def cells(label):
        return next(line for line in lines if line.startswith(label)).removeprefix(label).split()

    assert max(map(len, lines)) <= 80
    assert cells("  RuntimeError:")[:3] == ["Trying", "to", "backward"]
    assert cells("changes what is learned") == ["no", "yes", "no"]
    first = [float(cell) for cell in cells("model.conv1.weight.grad, first value")]
    assert first == pytest.approx([1.2724e19, 1.2601e17, 1.2724e19], rel=1e-3)

    # The image, ReLU and pool outputs, model's and model2's outputs, the target; int64 indices.
    floats = 28 * 28 + 32 * 24 * 24 + 32 * 12 * 12 + 64 * 8 * 8 + 1024 + 1000 + 10 + 10 + 10
    whole = f"{4 * floats + 8 * (32 * 12 * 12 + 1024):,}"
    assert cells("saved bytes after forward") == [whole] * 3
    assert cells("saved bytes after the first backward") == [whole, str(4 * 30), "0"]
    assert cells("ConvolutionBackward0 (model.conv1)")[-1] == "freed"
    assert cells("AddmmBackward0 (model2.fc)")[-1] == "kept"


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Make `retain-graph` run an edited copy of its script."""

    def edit(old, new):
        script = shutil.copytree(catalogue.FOLDER, tmp_path / "cases") / "retain_graph.py"
        script.write_text(script.read_text().replace(old, new))
        monkeypatch.setattr(catalogue, "FOLDER", script.parent)

    return edit


def test_a_broken_cure_fails_its_claim(edit, capsys):
    edit("[loss1 + loss2]", "[loss1 + 2 * loss2]")
    assert main(["run", "retain-graph"]) == 1
    assert "FAILS" in capsys.readouterr().out


def test_a_crash_shows_its_traceback_and_writes_nothing(edit, capsys, tmp_path):
    edit("report = Report()", "report = 1 / 0")
    assert main(["run", "retain-graph", "--json", str(tmp_path / "r.json")]) == 3
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert not (tmp_path / "r.json").exists()
