"""`.ci/gpu`, at a tiny size on the stand-in device."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

HERE = Path(__file__).parent
COMMAND = HERE.parents[1] / ".ci" / "gpu"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="uses killpg")]


def run(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no Python backends")
def test_it_prints_the_tables(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import fakegpu\n")
    done = run(
        *(COMMAND, "--size", "tiny", "--cases", "retain-graph", "zero-multi-model"),
        PYTHONPATH=f"{tmp_path}{os.pathsep}{HERE}",
        PYTEST_ADDOPTS="-k 'random_state_is_kept or real_cuda_graph'",
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"`.ci/gpu` on fake, torch {torch.__version__}")
    assert "| The `gpu` tests | 1 passed, 1 skipped |" in done.stdout
    assert "| `gradlab run retain-graph` | passed |" in done.stdout
    assert "| `gradlab run zero-multi-model` | skipped: needs " in done.stdout
    for model in ("ResNet", "GPT-2"):
        assert re.search(rf"{model} \| \d+ ms( \| \d+\.\d\d){{3}} \|\n", done.stdout)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is an accelerator")
def test_it_says_that_there_is_no_accelerator():
    done = run(COMMAND)
    assert (done.returncode, done.stdout) == (2, "")
    assert "finds no accelerator" in done.stderr


def test_it_names_the_missing_packages():
    done = run("-I", "-S", COMMAND)  # with no site-packages
    assert (done.returncode, done.stdout) == (2, "")
    assert re.search("pip install torch .* pytest hypothesis", done.stderr)


def test_a_part_that_fails_or_takes_too_long_fails_the_run(tmp_path):
    runner = runpy.run_path(str(COMMAND))["Runner"](tmp_path)
    assert runner.python("passes", ["-c", "print(1)"], ends=600) == (None, "1\n")
    assert not runner.failed
    assert runner.python("fails", ["-c", "1 / 0"], ends=600).problem == "failed"
    assert runner.failed
    assert runner.python("late", ["-c", "pass"], ends=0).problem == "not run: out of time"

    runner = type(runner)(tmp_path / "again")
    before = psutil.Process().children()
    hanging = runner.python("hangs", ["-c", "import signal; signal.pause()"], ends=5)
    assert hanging.problem == "stopped: out of time"
    assert psutil.Process().children() == before
