"""Every notebook, from a learner's copy: run in a clean kernel, offline, with its exercises."""

import re
import time
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from notebook_answers import exercises

from gradlab._cli.main import main

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
NAMES = sorted(path.name for path in NOTEBOOKS.glob("*.ipynb"))
LESSONS = [name for name in NAMES if name[0].isdigit()]
DEADLINE_SECONDS = 90


def text_of(cell):
    return "".join(output.get("data", {}).get("text/plain", "") for output in cell.outputs)


def has_picture(output):
    data = output.get("data", {})
    return {"image/png", "image/svg+xml"} & data.keys() or "<img" in data.get("text/html", "")


def test_the_course_has_its_fifteen_lessons_in_order():
    assert [int(name[:2]) for name in LESSONS] == list(range(1, 16))
    for name, following in pairwise(LESSONS):
        assert f"({following})" in nbformat.read(NOTEBOOKS / name, 4).cells[-1].source


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_committed_clean_and_its_links_lead_somewhere(name):
    notebook = nbformat.read(NOTEBOOKS / name, 4)
    nbformat.validate(notebook)
    for cell in notebook.cells:
        assert not cell.get("outputs") and cell.get("execution_count") is None
        for link in re.findall(r"\]\((?!http)([^)#]+)", cell.source):
            assert cell.cell_type == "code" or (NOTEBOOKS / link).exists(), link
        assert "gradlab._" not in cell.source, "lessons use only the public API"
    if name in LESSONS:
        assert any("**Predict.**" in cell.source for cell in notebook.cells)
        assert len(exercises(notebook, name)) in (2, 3)


@pytest.mark.notebook
@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_runs_and_its_exercises_tell_right_from_wrong(name, tmp_path, monkeypatch):
    folder, network = tmp_path / "course", tmp_path / "network.log"
    assert main(["lessons", str(folder), "--no-open"]) == 0
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("offline")), prepend=":")
    monkeypatch.setenv("NETWORK_LOG", str(network))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(folder / name, 4)
    tasks = exercises(notebook, name)
    client = NotebookClient(notebook, resources={"metadata": {"path": folder}})

    def verdict(task, answer):
        for source in task.cells(answer):
            notebook.cells.append(nbformat.v4.new_code_cell(source))
            cell = client.execute_cell(notebook.cells[-1], len(notebook.cells) - 1)
        return text_of(cell)

    deadline = time.monotonic() + DEADLINE_SECONDS
    client.timeout_func = lambda cell: max(1, int(deadline - time.monotonic()))
    with client.setup_kernel():
        cells = [client.execute_cell(cell, index) for index, cell in enumerate(notebook.cells)]
        client.timeout_func = None
        for task in tasks:
            assert task.wrong
            for answer in task.wrong:
                said = verdict(task, answer)
                assert re.match(r"Not yet\. .*\nHint: ", said, re.DOTALL), (answer, said)
            said = verdict(task, task.solution)
            assert said.startswith("Correct."), (task.number, said)

    code = [cell for cell in cells if cell.cell_type == "code"]
    outputs = [output for cell in code for output in cell.outputs]
    assert any(map(has_picture, outputs))
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert not [cell.source for cell in code if "Correct." in text_of(cell)], "solved already"
    for cell in code:  # which may fail only where the lesson means it to
        failed = any(output.output_type == "error" for output in cell.outputs)
        assert failed == ("raises-exception" in cell.metadata.get("tags", ())), cell.source
    assert not network.exists(), network.read_text()
