"""On torch_xla's CPU device. Its import changes torch for good, so each test has a process."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

import gradlab

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("torch_xla"), reason="needs torch_xla: `.ci/matrix xla`"),
]

TRAIN = """\
import inspect
import json
import pickle

import torch
import torch_xla
from torch import nn
from torch.nn.utils import clip_grad_norm_

torch.manual_seed(0)
model, x = nn.Linear(4, 1).to("xla"), torch.randn(8, 4).to("xla")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
norms = []
for _ in range(24):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    norms.append(clip_grad_norm_(model.parameters(), 0.1, 2.0).item())
    optimizer.step()
    torch_xla.sync()

assert clip_grad_norm_.__module__.startswith("torch_xla")
assert pickle.loads(pickle.dumps(clip_grad_norm_)) is clip_grad_norm_
signature = str(inspect.signature(clip_grad_norm_))
with open("result.json", "w") as file:
    json.dump({"norms": norms, "weight": model.weight.tolist(), "signature": signature}, file)
"""


def python(folder, command):
    return subprocess.run(
        [sys.executable, *command.split()],
        cwd=folder,
        env=os.environ | {"PJRT_DEVICE": "CPU"},
        capture_output=True,
        text=True,
    )


def test_check_sees_each_clip_and_changes_nothing(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    results = []
    for command in ("train.py", "-m gradlab check --save trace.json train.py"):
        done = python(tmp_path, command)
        assert done.returncode == 0, done.stdout + done.stderr
        results.append(json.loads((tmp_path / "result.json").read_text()))
    plain, watched = results
    assert watched == plain

    trace = gradlab.load(tmp_path / "trace.json")
    assert not trace.findings()
    assert {row["event"] for row in trace.timeline()} == {"zero_grad", "backward", "clip", "step"}
    clips = [event for event in trace._record.events if type(event).__name__ == "Clip"]
    assert [clip.measured for clip in clips] == pytest.approx(plain["norms"])
    for clip in clips:
        assert sum(grad.norm**2 for grad in clip.grads.values()) == pytest.approx(0.1**2, rel=1e-3)


def test_a_clip_before_backward_is_found_at_its_line(tmp_path):
    lines = TRAIN.splitlines()
    backward = lines.index("    model(x).square().mean().backward()")
    lines.insert(backward, lines.pop(backward + 1))
    (tmp_path / "train.py").write_text("\n".join(lines))
    done = python(tmp_path, "-m gradlab check --steps 6 --save trace.json train.py")
    assert done.returncode in (0, 1), done.stdout + done.stderr
    (finding,) = gradlab.load(tmp_path / "trace.json").findings()
    assert (finding.rule, finding.line) == ("clip-ineffective", backward + 1)


def test_the_fit_lab_holds(tmp_path):
    done = python(tmp_path, "-m gradlab run fit --epochs 2 --variant correct")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "on 1 xla process" in done.stdout
