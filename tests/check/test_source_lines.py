"""Source lines are those of the code that runs, and the user's own, whatever is on disk."""

import importlib.util
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import gradlab
from gradlab._support.user_files import is_users

MODULE = """\
import torch

def train():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(6):
        out = model(torch.randn(8, 4))
        penalty = out.abs().mean().item()
        loss = (out - 1).square().mean() + 0.1 * penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
CUT = "        penalty = out.abs().mean().item()"
EDITS = {
    "shifted": lambda file: file.write_text("# one\n# two\n" + MODULE),
    "renamed": lambda file: file.write_text(MODULE.replace("penalty", "regular")),
    "mended": lambda file: file.write_text(MODULE.replace(".item()", "")),
    "broken": lambda file: file.write_text(MODULE + "def ("),
    "deleted": Path.unlink,
}


@pytest.mark.slow
def test_a_script_is_read_alike_however_it_was_saved(tmp_path):
    source = MODULE.replace("penalty", "pénalité") + "train()\n"
    saved = {
        "clean": ("# clean", "utf-8", "\n"),
        "notepad": ("# with a BOM", "utf-8-sig", "\r\n"),
        "latin": ("# -*- coding: latin-1 -*-", "latin-1", "\r\n"),
    }
    reports = []
    for name, (first_line, encoding, newline) in saved.items():
        (folder := tmp_path / name).mkdir()
        command = [sys.executable, "-X", "utf8", "-m", "gradlab", "check", "train.py"]
        for last_line in ("# gradlab: ignore[graph-cat]", ""):
            text = f"{first_line}\n{source}{last_line}\n"
            (folder / "train.py").write_text(text, encoding, newline=newline)
            done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
            reports.append((done.returncode, done.stderr.partition("= more:")[0]))
    typo, cut = reports[:2]
    assert typo[0] == 2 and "train.py:15: there is no rule 'graph-cat'" in typo[1]
    assert cut[0] == 1 and "pénalité = out.abs().mean().item()" in cut[1]
    assert reports == [typo, cut] * len(saved)


def load(folder, monkeypatch):
    (file := folder / "work.py").write_text(MODULE)
    spec = importlib.util.spec_from_file_location("work", file)
    monkeypatch.setitem(sys.modules, "work", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module, file


@pytest.mark.parametrize("edit", EDITS)
def test_a_file_edited_inside_a_watch_keeps_its_lines(tmp_path, monkeypatch, edit):
    module, file = load(tmp_path, monkeypatch)
    with gradlab.watch() as trace:
        EDITS[edit](file)
        module.train()
    (finding,) = trace.findings()
    assert (finding.rule, finding.line) == ("graph-cut", 8)
    assert "`penalty`" in finding.message
    assert CUT.strip() in str(finding)


@pytest.mark.parametrize("edit", EDITS)
def test_a_file_edited_before_the_watch_shows_no_line_and_says_so(tmp_path, monkeypatch, edit):
    module, file = load(tmp_path, monkeypatch)
    EDITS[edit](file)
    with gradlab.watch() as trace:
        module.train()
    record = trace._record
    assert record.failure is None
    assert not any(record.sources[str(file)].values())
    assert not any(s.code or s.target for s in record.sites.values() if s.file == str(file))
    assert "changed after it was imported" in record.missed["calls"][0]


def test_an_edit_elsewhere_in_the_file_costs_nothing(tmp_path, monkeypatch):
    module, file = load(tmp_path, monkeypatch)
    file.write_text(MODULE + "\nprint(1 is 1)\n")  # compiling this warns
    with gradlab.watch() as trace:
        module.train()
    assert CUT.strip() in str(trace.findings()[0])
    assert not trace._record.unseen


def test_code_that_pytest_rewrote_is_recognised():
    from gradlab._capture.source.running import _compiles_to

    code, text = sys._getframe().f_code, Path(__file__).read_text()
    assert _compiles_to(tuple(text.splitlines(keepends=True)), code)
    assert not _compiles_to(tuple(f"\n{text}".splitlines(keepends=True)), code)


@pytest.mark.slow
def test_check_keeps_each_file_as_imported_also_on_homebrew_and_windows(tmp_path):
    """Imitates Homebrew's `sysconfig`, and the zip file that a command is on Windows."""
    (tmp_path / "stdlib").symlink_to(Path(os.__file__).parent, target_is_directory=True)
    with zipfile.ZipFile(tmp_path / "gradlab.exe", "w") as launcher:
        launcher.writestr(
            "__main__.py",
            "import sys, sysconfig\n"
            "real = sysconfig.get_path\n"
            f"link = {str(tmp_path / 'stdlib')!r}\n"
            "sysconfig.get_path = lambda n, *a, **k: link if n == 'stdlib' else real(n, *a, **k)\n"
            "from gradlab._cli.main import main\n"
            "sys.exit(main())\n",
        )
    (tmp_path / "work.py").write_text(MODULE.replace("import torch\n", "\n"))
    (tmp_path / "train.py").write_text(
        "import contextlib, os, work\n"
        "os.remove(work.__file__), open(__file__, 'w').close()\n"
        "import torch\n"
        "work.torch = torch\n"
        "contextlib.contextmanager(lambda: (yield))()(work.train)()\n"
    )
    command = [sys.executable, "gradlab.exe", "check", "--save", "t.json", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1, done.stderr
    sources = json.loads((tmp_path / "t.json").read_text())["trace"]["sources"]
    assert {Path(file).name for file in sources} == {"train.py", "work.py"}
    assert sources[str(tmp_path / "work.py")]["8"] == CUT
    assert sources[str(tmp_path / "train.py")]["5"].endswith("(work.train)()")


def test_gradlabs_own_code_is_not_the_users_but_its_cases_are():
    package = Path(gradlab.__file__).parent
    assert not is_users(str(package / "_cli/main.py"))
    assert is_users(str(package / "_cases/case_a.py"))
