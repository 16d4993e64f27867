"""`gradlab lessons` copies the course, and never overwrites."""

from pathlib import Path

import gradlab._cases.requirements as requirements
import pytest

from gradlab._cli.main import main

FIRST, SECOND = "01-graph-and-grad.ipynb", "02-two-losses.ipynb"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_second_run_keeps_the_learners_work_and_restores_what_is_missing(capsys):
    folder = Path("gradlab-lessons")
    assert main(["lessons", "--no-open"]) == 0
    original = (folder / SECOND).read_bytes()
    (folder / FIRST).write_text("my answers")
    (folder / "cases/case_a.py").unlink()
    (folder / "cases/case_a.py").symlink_to("gone")
    (folder / SECOND).unlink()
    capsys.readouterr()

    assert main(["lessons", "--no-open"]) == 0
    assert (folder / FIRST).read_text() == "my answers"
    assert (folder / "cases/case_a.py").is_symlink() and not (folder / "cases/gone").exists()
    assert (folder / SECOND).read_bytes() == original
    said = capsys.readouterr().out
    assert "copied 1 of" in said and FIRST in said and SECOND not in said


@pytest.mark.parametrize("obstacle", ["mine", "mine/course"])
def test_a_file_in_the_way_is_named_and_nothing_is_written(obstacle, capsys):
    Path(obstacle).parent.mkdir(exist_ok=True)
    Path(obstacle).write_text("mine")
    assert main(["lessons", "mine", "--no-open"]) == 2
    assert f"{obstacle} is not a folder" in capsys.readouterr().err
    assert [path for path in Path().rglob("*") if path.is_file()] == [Path(obstacle)]


def test_without_jupyter_it_copies_and_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setattr(requirements, "find_spec", lambda name: None)
    assert main(["lessons", "my course"]) == 2
    assert "pip install jupyterlab ipywidgets" in capsys.readouterr().err
    assert Path("my course", FIRST).exists()
    assert main(["lessons", "my course", "--no-open"]) == 0
    assert "gradlab lessons 'my course'" in capsys.readouterr().out
