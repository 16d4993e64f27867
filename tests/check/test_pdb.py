"""Real pdb sessions, with their commands on stdin."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """\
import torch
from torch import nn


def train(steps, cut_from):
    trunk, head = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*trunk.parameters(), *head.parameters()], lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        features = trunk(torch.ones(2, 4))
        fit, size = head(features).square().mean(), features.abs().mean()
        loss = fit + (size.item() if step >= cut_from else size)
        loss.backward()
        optimizer.step()
        done = step + 1
    return head


"""
BREAKPOINT = """\
net = nn.Linear(4, 1)
loss = net(torch.ones(4)).square()
breakpoint()
loss.backward()
pass
"""


def session(folder, arguments, ending, *commands):
    """What was printed before the first prompt and after each command, and the exit code."""
    (folder / "train.py").write_text(SCRIPT + ending)
    done = subprocess.run(
        [sys.executable, "-u", *arguments.split(), "train.py"],
        cwd=folder,
        input="".join(f"{command}\n" for command in commands),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    print(done.stdout)
    return done.stdout.split("(Pdb) "), done.returncode


def test_why_at_a_plain_breakpoint(tmp_path):
    ask = "gradlab.why(net.bias)"
    commands = "import gradlab", ask, "until 23", "net.zero_grad()", ask, "c"
    said, status = session(tmp_path, "", BREAKPOINT, *commands)
    assert status == 0
    assert said[2].startswith("`net.bias`: `.grad` is None\n  `loss` reaches it\n  no backward")
    assert "so it was cleared since" in said[5]


def test_it_stops_at_a_warning_and_again_after_a_crash(tmp_path):
    ending = "head = train(8, cut_from=0)\nhead(torch.ones(3))\n"
    commands = "p step", "why trunk", "where", "next", "c", "why(head.bias)", "c"
    said, status = session(tmp_path, "-m gradlab check --pdb", ending, *commands)
    assert "warning[graph-cut]" in said[0] and "train.py(14)train()" in said[0]
    assert said[1] == "4\n"
    assert "is cut off at train.py:12" in said[2] and "applied it in step 4" in said[2]
    assert "train.py(19)<module>()" in said[3].splitlines()[0]
    assert "train.py(15)train()" in said[4]
    assert "RuntimeError" in said[5] and "train.py(20)<module>()" in said[5]
    assert "applied it in step 7, at train.py:14" in said[6]
    assert "8 steps" in said[7] and status == 3


def test_quitting_ends_the_run_with_its_report(tmp_path):
    said, status = session(tmp_path, "-m gradlab check --pdb", "train(10**9, 0)", "q")
    assert "stopped      in the debugger" in said[1] and "Traceback" not in said[1]
    assert status == 1


def test_a_short_run_stops_at_its_end(tmp_path):
    said, status = session(tmp_path, "-m gradlab check --pdb", "train(3, 0)", "p done", "c")
    assert "the script has ended" in said[0] and said[1] == "3\n"
    assert status == 1
