"""Runs the `gpu` tests, and those that only the stand-in can stage, in a process that has it."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no Python backends")
def test_on_the_stand_in(tmp_path):
    files = [HERE / "test_accelerator.py", HERE / "stand_in_only.py"]
    command = [sys.executable, "-m", "pytest", "-p", "fakegpu", "-q", "--tb=short", *files]
    command += [f"--junitxml={tmp_path / 'results.xml'}", f"--basetemp={tmp_path / 'tests'}"]
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    cases = ElementTree.parse(tmp_path / "results.xml").iter("testcase")
    skipped = [case.get("name") for case in cases if case.find("skipped") is not None]
    assert skipped == ["test_a_real_cuda_graph_is_captured_and_replayed"]
