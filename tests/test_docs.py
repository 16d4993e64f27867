"""The examples in the README and the manual exit as they should, and the links lead somewhere.

The output that a page shows is compared only for the notebook example here, and for the README's
finding in tests/views/test_report.py.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from gradlab._cli.main import main

REPO = Path(__file__).parent.parent
PAGES = [REPO / "README.md", REPO / "CONTRIBUTING.md", REPO / "CHANGELOG.md"]
PAGES += sorted((REPO / "docs").glob("*.md"))
# tests/rules and test_recipes.py run those of the first two. The last one's are for a checkout.
NOT_RUN_HERE = ("rules.md", "recipes.md", "CONTRIBUTING.md")
WITH_EXAMPLES = [page for page in PAGES if page.name not in NOT_RUN_HERE]
LEFT_OUT = {
    r"(pip|apt-get) install": "installs; .ci/run and .ci/check-install do that",
    r"python -m pytest": "is this suite",
    r"^gradlab lessons$": "starts a server; tests/lessons/test_jupyterlab.py drives it",
    r"^srun ": "needs SLURM; tests/launch/test_launchers.py sets its variables",
    r"^tensorboard ": "starts a server",
    r"distilbert/": "downloads a model",
    r"/usr/share/datasets": "needs the full dataset, and many minutes",
}
# The files that the examples take to be the reader's own.
OWN_FILES = {
    "train.py": """
import os
import torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
if size := int(os.environ.get("WORLD_SIZE", 0)):
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    print(f"{torch.distributed.get_world_size()} ranks of {type(model).__name__}")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(30):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
""",
    "nets.py": """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 2, 16, stride=16), nn.Flatten(), nn.Linear(392, 10))
""",
}


def blocks(language):
    """Each example as a test's parameters. Those that start ranks get that marker."""
    ranks = re.compile(r"--processes|--nproc|num_processes")
    return [
        pytest.param(
            page,
            code,
            id=f"{page.stem}-{index}",
            marks=[pytest.mark.ranks] if ranks.search(code) else [],
        )
        for page in WITH_EXAMPLES
        for index, code in enumerate(code_blocks(page, language))
    ]


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(block):
    lines = (line.partition(" # ")[0] for line in block.splitlines())
    parts = (part.strip() for line in lines for part in line.split("&&"))
    return [part for part in parts if not any(re.search(left, part) for left in LEFT_OUT)]


def shell(command, folder):
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"}
    return subprocess.run(
        command, shell=True, cwd=folder, env=environment, capture_output=True, text=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(("page", "code"), blocks("python"))
def test_a_python_example_runs(page, code, tmp_path):
    if page.name == "labs.md":
        assert main(["copy", "fit", str(tmp_path)]) == 0
    (tmp_path / "example.py").write_text(code)
    runner = "-m pytest -q" if "def test_" in code else ""
    done = shell(f'"{sys.executable}" {runner} example.py', tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("page", "code"), [b for b in blocks("sh") if commands(b.values[1])])
def test_a_command_line_example_runs(page, code, tmp_path):
    if "zero_multi_model" in code and not find_spec("deepspeed") and not os.environ.get("CI"):
        pytest.skip("needs DeepSpeed")
    shutil.copytree(REPO / "cases", tmp_path / "cases")
    for name, source in OWN_FILES.items():
        (tmp_path / name).write_text(source)
    for command in commands(code):
        done = shell(command, tmp_path)
        shows_a_fault = "two-prepares" in command
        assert done.returncode == shows_a_fault, f"{command}\n{done.stdout}{done.stderr}"
        if re.search(r"(processes|node) 2 .*train\.py", command):
            assert done.stdout.count("2 ranks of DistributedDataParallel") == 2


@pytest.mark.notebook
def test_the_notebook_example_prints_what_its_page_says(tmp_path):
    page = REPO / "docs/notebooks.md"
    cells = [nbformat.v4.new_code_cell(code) for code in code_blocks(page, "ipython")]
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    report = re.sub(r"\x1b\[[\d;]*m", "", notebook.cells[1].outputs[0].data["text/plain"])
    assert code_blocks(page, "text")[0] in report
    assert "<iframe" in notebook.cells[2].outputs[0].data["text/html"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    row = f"]({page.relative_to(REPO).as_posix()}) |"
    assert page == PAGES[0] or row in PAGES[0].read_text("utf-8")
