"""Which tests a pytest command selects, and that `.ci/run` leaves none out."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

REPO = Path(__file__).parent.parent
SETTINGS = tomllib.loads((REPO / "pyproject.toml").read_text())["tool"]["pytest"]["ini_options"]
MARKERS = [line.partition(":")[0] for line in SETTINGS["markers"]]

pytestmark = pytest.mark.slow


@pytest.fixture
def passed(tmp_path):
    """Runs pytest, with this project's settings, on one test for each marker and a plain one."""
    (tmp_path / "tests").mkdir()
    for name in ("pyproject.toml", "tests/conftest.py"):
        shutil.copy(REPO / name, tmp_path / name)
    marked = "".join(f"@pytest.mark.{name}\ndef test_{name}(): pass\n" for name in MARKERS)
    (tmp_path / "tests/test_all.py").write_text(f"import pytest\ndef test_plain(): pass\n{marked}")

    def run(args):
        command = [sys.executable, "-m", "pytest", "-rp", *shlex.split(args, comments=True)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        return sorted(re.findall(r"^PASSED .*::test_(\w+)", done.stdout, re.M))

    return run


def test_ci_runs_the_readmes_command_and_then_every_marked_test(passed):
    quick, marked = re.findall(r"^python -m pytest (.*)", (REPO / ".ci/run").read_text(), re.M)
    assert f"python -m pytest {quick.partition('#')[0]}" in (REPO / "README.md").read_text("utf-8")
    assert passed(quick) == ["plain"]
    assert passed(marked) == sorted(MARKERS)


def test_a_path_selects_its_marked_tests_too(passed):
    assert passed("-n 2 tests/test_all.py") == sorted(["plain", *MARKERS])
