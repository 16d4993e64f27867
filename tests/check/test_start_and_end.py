"""The watch starts whoever imports torch, and the report comes however the script leaves."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

STALE = """
import torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    model(torch.randn(3, 2)).square().mean().backward()
    optimizer.step()
"""


def check(folder, source, *options):
    (folder / "train.py").write_text(source)
    command = [sys.executable, "-m", "gradlab", "check", "--json", "out.json", *options, "train.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    result = json.loads((folder / "out.json").read_text())
    return done.returncode, result["incomplete"], [f["rule"] for f in result["findings"]]


@pytest.mark.parametrize(
    "first",
    [
        "from safetensors.torch import load_file",
        "from gradlab import watch",
        "import gradlab._capture.measure.tensors",  # as a loaded snapshot's `tensor` does
    ],
)
def test_it_does_not_matter_who_imports_torch(first, tmp_path):
    assert check(tmp_path, first + STALE) == (1, None, ["stale-gradient"])


@pytest.mark.parametrize(
    "source",
    [
        STALE + "import os; os._exit(0)",
        "import os, sys\nif len(sys.argv) == 1:\n"
        "    os.execv(sys.executable, [sys.executable, *sys.argv, 'again'])" + STALE,
    ],
    ids=["exit", "exec"],
)
def test_leaving_through_os_is_no_pass(source, tmp_path):
    assert check(tmp_path, source) == (1, None, ["stale-gradient"])
