"""`gradlab copy` hands over a script that runs, and overwrites nothing."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gradlab
import gradlab.testing
from gradlab._cli.main import main
from gradlab._teaching import catalogue
from gradlab._teaching.script import run_script

MODULES = {
    path.stem for pattern in ("*.py", "labs/*.py") for path in catalogue.FOLDER.glob(pattern)
}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("case", catalogue.CASES, ids=lambda case: case.name)
def test_a_copy_holds_every_sibling_that_it_imports(case, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["copy", case.name]) == 0
    script = Path(case.name, case.script.name)
    assert script.read_bytes() == case.script.read_bytes()
    assert capsys.readouterr().out.count(str(script)) == 2  # written, and how to run it
    copied = {path.stem: path for path in script.parent.glob("*.py")}
    imported = {script.stem}
    for path in copied.values():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {getattr(node, "module", alias.name) for alias in node.names}
    assert imported & MODULES == copied.keys()


def private_names(text):
    """The names in gradlab that a text spells out or imports, but for the public ones."""
    names = set(re.findall(r"\bgradlab(?:\.testing)?\.\w+", text))
    for module, imported in re.findall(r"from (gradlab[\w.]*) import (\([^)]*|.*)", text):
        names |= {f"{module}.{name}" for name in re.findall(r"(?:^\(?|,)\s*(\w+)", imported)}
    public = {f"gradlab.{name}" for name in (*gradlab.__all__, "testing")}
    return names - public - {f"gradlab.testing.{name}" for name in gradlab.testing.__all__}


@pytest.mark.parametrize(
    ("text", "private"),
    [
        ("from gradlab import Trace as T, testing\ngradlab.watch()", None),
        ("from gradlab._trace.record import Record", "gradlab._trace"),
        ("from gradlab import (\n    load,\n    _trace,\n)", "gradlab._trace"),
        ("import_module('gradlab.testing._sums')", "gradlab.testing._sums"),
    ],
)
def test_a_private_name_is_found_however_it_is_imported(text, private):
    assert min(private_names(text), default=None) == private


def test_copies_and_lessons_use_only_public_names(tmp_path):
    for case in catalogue.CASES:
        assert main(["copy", case.name, str(tmp_path / case.name)]) == 0
    assert main(["lessons", "--no-open", str(tmp_path / "lessons")]) == 0
    texts = {path: path.read_text("utf-8") for path in tmp_path.rglob("*.py")}
    for path in tmp_path.rglob("*.ipynb"):  # all cells, since the solutions are Markdown
        cells = json.loads(path.read_bytes())["cells"]
        texts[path] = "\n".join("".join(cell["source"]) for cell in cells)
    assert {path.stem for path in texts} >= {*MODULES - {"__init__"}, "playground", "04-detach"}
    assert not {path: names for path, text in texts.items() if (names := private_names(text))}


@pytest.mark.slow
def test_a_copied_lab_runs_with_plain_python(tmp_path):
    assert main(["copy", "per-sample", str(tmp_path / "mine")]) == 0
    (tmp_path / "claims.py").write_text("raise SystemExit('the folder above is not ours')")
    command = [sys.executable, "mine/per_sample.py", "--variant", "correct"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "holds their mean is the batch gradient" in done.stdout
    assert (tmp_path / "gradlab-out/per-sample.png").is_file()
    assert (tmp_path / "mine/data/LICENSE").is_file()


def test_copies_share_a_folder_and_a_case_runs_from_it(tmp_path, capsys):
    for name in ("fit", "case-c"):
        assert main(["copy", name, str(tmp_path)]) == 0
    variables = {}
    run_script(tmp_path / "case_c.py", [], variables)
    assert "model2.fc.weight.grad" in capsys.readouterr().out
    assert Path(variables["Fixture"].__init__.__code__.co_filename).parent == tmp_path


@pytest.mark.parametrize("name", ["fit.py", "options.py", "data", "data/LICENSE"])
@pytest.mark.parametrize("kind", ["file", "dangling link"])
def test_nothing_is_written_if_a_name_is_taken(name, kind, tmp_path, capsys):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    if kind == "file":
        path.write_text("precious")
    else:
        path.symlink_to(tmp_path / "absent")
    before = contents(tmp_path)
    assert main(["copy", "fit", str(tmp_path)]) == 2
    assert str(path) in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_second_copy_and_a_wrong_name_are_refused(tmp_path, capsys):
    assert main(["copy", "ensemble", str(tmp_path)]) == 0
    assert main(["copy", "ensemble", str(tmp_path)]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert main(["copy", "ensmble", str(tmp_path)]) == 2
    assert "Did you mean ensemble?" in capsys.readouterr().err
