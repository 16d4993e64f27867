"""Files that a release left with its users: saved traces, and copied labs."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradlab

HERE = Path(__file__).parent
FINDINGS = {
    "format-1.json": [("graph-cut", "warning", 7, [])],
    "format-1-check.json": [("graph-cut", "warning", 11, ["probe.weight"])],
}


@pytest.mark.parametrize("name", FINDINGS)
def test_a_saved_trace_gives_the_same_findings(name):
    findings = gradlab.load(HERE.parent / "samples" / name).findings()
    assert [(f.rule, f.severity, f.line, [*f.parameters]) for f in findings] == FINDINGS[name]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runner", "args", "claims"),
    [([], [], 10), (["-m", "gradlab", "check"], ["--variant", "correct"], 9)],
    ids=["python", "check"],
)
def test_a_copied_lab_runs_and_its_claims_hold(runner, args, claims, tmp_path):
    command = [sys.executable, *runner, HERE / "copied_lab/checkpointing.py", *args]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sum(line.startswith("holds ") for line in done.stdout.splitlines()) == claims


def test_the_meter_that_copied_labs_import():
    from gradlab._measure.memory import Meter, tensor_bytes

    held, later = torch.zeros(10), torch.zeros(1)
    with Meter(held) as meter:
        meter.hold(later)
        kept = torch.zeros(100)
        moment = meter.now
        with meter.host():
            torch.zeros(1000)
    assert meter.live == meter.peak == meter.timeline()[moment] == 444
    assert (meter.host_peak, max(meter.timeline(without=kept))) == (4000, 44)
    assert tensor_bytes(held, [kept, kept[:1]]) == 440


def test_the_count_of_saved_tensors_that_a_copied_case_imports():
    from gradlab._measure.saved import label, saved_bytes

    model = torch.nn.Linear(4, 1)
    output = model(torch.ones(3, 4))
    assert saved_bytes([output], model.parameters()) == {output.grad_fn: 3 * 4 * 4}
    assert label(output.grad_fn, model=model) == "AddmmBackward0 (model)"
