"""`gradlab check` on runs that last: `--deep`, findings as they come, and the flushed trace."""

import errno
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import gradlab
from gradlab._check import live
from gradlab._cli.main import main
from gradlab._rules.catalogue import RULES
from gradlab._trace import storage
from gradlab._trace.record import Record

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")

GRADLAB = [sys.executable, "-m", "gradlab"]
SETUP = """\
import os, sys, time
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(8, 4)
"""
LATE_NAN = """\
for step in range(1200):
    optimizer.zero_grad()
    size = model(x).square().mean()
    root = (size + (-1e3 if step == int(sys.argv[1]) else 1)).sqrt()
    root.backward()
    optimizer.step()
"""
CUT = """\
def step():
    optimizer.zero_grad()
    fit, size = model(x).square().mean(), model(x).abs().mean()
    loss = fit + size.item()
    loss.backward()
    optimizer.step()
"""
# Ends when told to, and gives up in the end so that a failing test cannot hang.
UNTIL_TOLD = """\
for count in range(4000):
    step()
    time.sleep(0.01)
    if count > 100 and os.path.exists("enough"):
        break
"""


def run(folder, *args):
    return subprocess.run([*GRADLAB, *args], cwd=folder, capture_output=True, text=True, timeout=90)


def start(folder, *args):
    """The process, and its stderr up to the end of the first finding."""
    process = subprocess.Popen([*GRADLAB, *args], cwd=folder, stderr=subprocess.PIPE, text=True)
    told = ""
    while "= more:" not in told and (line := process.stderr.readline()):
        told += line
    return process, told


@pytest.mark.slow
def test_a_late_nan_prints_the_options_that_name_its_line(tmp_path):
    script = "a training script with a name that is too long to share one line.py"
    (tmp_path / script).write_text(SETUP + LATE_NAN)
    first = run(tmp_path, "check", script, "1100", "it's  $HOME")
    assert first.returncode == 1
    assert "not finite in step 1100" in first.stderr
    assert re.search(r"1,200 steps \(\d\d traced in full\), 1,200 backward passes", first.stderr)
    assert "forward pass was not seen" not in first.stderr

    [options] = re.findall(r"add `(--deep .*?)` to your", first.stderr)
    again = run(tmp_path, "check", *shlex.split(options), script, "1100", "it's  $HOME")
    assert "`sqrt` makes NaN" in again.stderr
    assert f"{script}:10:" in again.stderr


@pytest.mark.parametrize("steps", ["5", "a:b", "1:2:3", "-1:4", "7:7", "9:3"])
def test_a_bad_deep_range_is_refused(steps, capsys):
    assert main(["check", f"--deep={steps}", "train.py"]) == 2
    assert re.search("--deep: (expected steps as FROM:TO|.* no step)", capsys.readouterr().err)


@pytest.mark.slow
def test_a_killed_run_has_told_its_finding_and_left_a_trace(tmp_path):
    (tmp_path / "train.py").write_text(SETUP + CUT + UNTIL_TOLD)
    process, told = start(tmp_path, "check", "--save", "new/trace.json", "train.py")
    process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert re.search(r"found so far, after \d+ steps.*\nwarning\[graph-cut\]", told)

    assert gradlab.load(tmp_path / "new/trace.json").steps >= 20
    report = run(tmp_path, "report", "new/trace.json")
    assert report.returncode == 1
    assert "warning[graph-cut]" in report.stdout
    assert re.search("stopped +early", report.stdout)


@pytest.mark.ranks
def test_ranks_tell_a_finding_once_flush_and_trace_the_steps_asked_for(tmp_path):
    hurry = "sys.modules['gradlab._check.live']._HOLD_SECONDS = 0.1\n"
    (tmp_path / "train.py").write_text(SETUP + hurry + CUT + UNTIL_TOLD)
    options = ["--processes", "2", "--deep", "40:42", "--save", "trace.json"]
    process, told = start(tmp_path, "check", *options, "train.py", "--lr", "1")
    try:
        # These ranks form no group, so rank 1 may have told before rank 0, which saves, has begun.
        while not (tmp_path / "trace.json").exists() and process.poll() is None:
            time.sleep(0.05)
        flushed = storage.load(tmp_path / "trace.json")
    finally:
        (tmp_path / "enough").touch()
        told += process.stderr.read()
        process.communicate()
    assert process.returncode == 1
    assert told.count("found so far on rank") == 1
    assert told.count("warning[graph-cut]") == 2  # and once in the report
    assert flushed.stopped_early
    assert flushed.command == ("train.py",)
    assert not storage.load(tmp_path / "trace.json").stopped_early
    assert all(gradlab.load(tmp_path / "trace.json").moved(41).values())


@pytest.mark.slow
def test_a_full_disk_warns_once_and_costs_only_the_later_steps(tmp_path):
    fill = """\
import resource
step()
room = os.path.getsize("trace.json")
resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
for _ in range(99):
    step()
"""
    (tmp_path / "train.py").write_text(SETUP + CUT + fill)
    done = run(tmp_path, "check", "--save", "trace.json", "--json", "out.json", "train.py")
    assert done.stderr.count("warning: cannot update") == 1
    assert "error: cannot write to" in done.stderr
    assert done.returncode == 2
    result = json.loads((tmp_path / "out.json").read_text())
    assert (result["steps"], result["findings"][0]["rule"]) == (100, "graph-cut")
    assert gradlab.load(tmp_path / "trace.json").steps == 1
    assert sorted(os.listdir(tmp_path)) == ["out.json", "trace.json", "train.py"]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(live, "time", clock)
    return clock


def test_flushes_keep_to_their_share_of_the_run_and_outlast_failures(tmp_path, clock, monkeypatch):
    flushes, warnings = [], []

    def slow_and_full(record, path):
        clock.now += 1
        flushes.append(clock.now)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(storage, "save", slow_and_full)
    save = live.Autosave(tmp_path / "trace.json", warnings.append)
    for second in range(10_000):
        clock.now += 1
        save(Record(), second % 20 == 19)
    assert 10 < len(flushes) < 0.005 * 10_000
    assert len(warnings) == 1
    assert "No space left" in warnings[0]


def test_a_finding_is_held_back_and_then_told_once(clock):
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with gradlab.watch() as trace:
        weight.sqrt().sum().backward()
        optimizer.step()
    told = []
    request = SimpleNamespace(rules=tuple(RULES), base=Path.cwd())
    checker = live.LiveChecker(request, told.extend, None)
    counts = []
    for wait, settled in [(60, False), (60, True), (1, False), (9, False), (1, True), (9, False)]:
        clock.now += wait
        checker(trace._record, settled)
        counts.append(len(told))
    assert counts == [0, 0, 0, 1, 1, 1]
    assert "non-finite" in told[0].text
