"""The command line: start-up, and what it refuses."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import gradlab
from gradlab._cli.main import main
from gradlab._teaching import catalogue


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--version"], f"gradlab {gradlab.__version__}"),
        (["--help"], "gradlab lessons"),
        (["run", "--help"], "--processes N"),
        (["list"], "retain-graph"),
        (["explain"], "graph-cut"),
        (["explain", "graph-cut"], "detach"),
    ],
)
def test_quick_commands_import_nothing_slow(args, expected):
    command = [sys.executable, "-X", "importtime", "-m", "gradlab", *args]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert expected in done.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "matplotlib", "rich", "graphviz", "accelerate"}


def test_report_imports_no_torch(tmp_path):
    sample = Path(__file__).parents[1] / "samples/format-1.json"
    args = ["report", sample, "--html", tmp_path / "report.html"]
    command = [sys.executable, "-X", "importtime", "-m", "gradlab", *args]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "2 steps" in done.stdout
    assert "jinja2" in imported
    assert "torch" not in imported


def test_list_names_every_case_within_80_columns(capsys):
    assert main(["list"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == [case.name for case in catalogue.CASES]
    assert max(map(len, lines)) <= 80
    assert all(case.script.is_file() for case in catalogue.CASES)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("case_c", "Did you mean case-c?"),
        ("C", "Did you mean case-c?"),
        ("retian-graph", "Did you mean retain-graph?"),
        ("case-c --backward e", "invalid choice"),
        ("case-c --steps 0", "from 1 up"),
        ("case-c --processes -1", "from 1 up"),
        ("case-c --batch-size 3 --processes 2", "does not divide by 2 ranks"),
        ("case-c --batch-size 513", "more than the 512 images"),
        ("case-c --data cut", "is truncated"),
        ("case-c --data nowhere", "nowhere is not a folder"),
        ("case-c --out kept.json", "kept.json is not a folder"),
        ("case-c --out kept.json/below", "kept.json is not a folder"),
        ("case-c --out taken", "case-c-sum.svg: it is a folder"),
        ("case-c --json cut", "it is a folder"),
        ("case-c --json new --out new/graphs", "--out needs it as a folder"),
        ("retain-graph --backward sum", "retain-graph has no --backward"),
        ("retain-graph --processes 2", "retain-graph has no --processes"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(args, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("kept.json").write_text('{"format": "gradlab-results", "case": "case-a"}')
    Path("taken/case-c-sum.svg").mkdir(parents=True)
    Path("cut").mkdir()
    Path("cut/train-images-idx3-ubyte").write_bytes(bytes([0, 0, 8, 3, 0]))
    before = contents(tmp_path)

    assert main(["run", "--json", "kept.json", *args.split()]) == 2

    out, err = capsys.readouterr()
    assert out == ""
    assert message in err
    assert err.count("\n") == 1
    assert contents(tmp_path) == before


def test_read_only_output_folder_is_refused(tmp_path, capsys, monkeypatch):
    def refuse(**options):
        raise PermissionError(errno.EACCES, "Permission denied")

    locked = tmp_path / "locked"
    locked.mkdir(mode=0o555)
    if os.access(locked, os.W_OK):  # root ignores the mode
        monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    assert main(["run", "case-c", "--out", str(locked / "graphs")]) == 2
    assert "Permission denied" in capsys.readouterr().err
