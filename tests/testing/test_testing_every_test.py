"""`pytest --gradlab`, in real sessions."""

import re
import subprocess
import sys

import pytest

TESTS = """
import unittest
import pytest

def train(clear=True):
    import torch  # only now, in the middle of the first test
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(6):
        if clear:
            optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()

def test_stale():
    train(clear=False)

def test_sound():
    assert "a" != "b"
    train(clear=True)

def test_with_the_fixture(gradlab_trace):
    train(clear=False)
    assert gradlab_trace.steps == 6

def test_fails_by_itself():
    train(clear=False)
    raise KeyError

def test_mixed_samples():
    import torch
    body, head = torch.nn.Linear(4, 6), torch.nn.Linear(6, 1)
    scores = head(body(torch.randn(8, 4)).softmax(0))
    torch.nn.functional.mse_loss(scores, torch.randn(8, 1)).backward()

def test_no_backward():
    import torch
    torch.optim.SGD(torch.nn.Linear(4, 1).parameters()).step()

@pytest.mark.gradlab(ignore="stale-gradient")
class TestIgnored:
    @pytest.mark.gradlab(ignore=["graph-cut"])
    def test_ignored(self):
        train(clear=False)

@pytest.mark.gradlab(watch=False)
def test_opted_out():
    train(clear=False)

@pytest.mark.gradlab(ignore="stale")
def test_mistyped():
    pass

class Case(unittest.TestCase):
    def test_unittest(self):
        train(clear=False)
"""
LIGHT = """
import sys, pytest

@pytest.mark.gradlab(watch=True)
def test_light():
    assert "torch" not in sys.modules
"""


def run(folder, source, command):
    (folder / "test_it.py").write_text(source)
    command = [sys.executable, "-m", *command.split()]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_each_test_fails_on_its_own_findings_under_xdist(tmp_path):
    out = run(tmp_path, TESTS, "pytest --gradlab -n 1 -rA -W error::pytest.PytestWarning").stdout
    found = re.findall(r"^(PASSED|FAILED|ERROR) \S+::test_(\w+)", out, re.M)
    assert {name: outcome for outcome, name in found} == {
        **dict.fromkeys(["stale", "with_the_fixture", "fails_by_itself", "unittest"], "FAILED"),
        **dict.fromkeys(["sound", "no_backward", "ignored", "opted_out"], "PASSED"),
        "mixed_samples": "FAILED",
        "mistyped": "ERROR",
    }, out
    assert out.count("\nwarning[stale-gradient]") >= 4
    assert "Did you mean stale-gradient?" in out
    assert "gradlab: watched 7 tests with a backward pass; findings failed 4" in out
    assert "warning[batch-mixing]" in out
    assert "not checked in full" not in out


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["pytest", "pytest --gradlab", "gradlab check -m pytest -W error"]
)
def test_a_suite_without_torch_stays_without_it(tmp_path, command):
    done = run(tmp_path, LIGHT, f"{command} --strict-markers")
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
    assert ("gradlab: " in done.stdout) == ("--gradlab" in command)
