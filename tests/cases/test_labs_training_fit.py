"""The fit lab and its template: alone, on two ranks, and from notebook_launcher."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from gradlab._cases.labs.fit_loop import Result, Trainer
from labs import assert_clean, edited_copy, run_lab
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gradlab._cli.main import main
from gradlab._launch.job import environments

pytestmark = pytest.mark.slow

SHORT = ("--epochs", "1", "--variant", "correct")
# What a notebook's cell does. Each rank leaves its report in a file.
NOTEBOOK = """
import json, os, pathlib, sys
import fit
from accelerate import notebook_launcher

def train():
    report = fit.main(sys.argv[2:])
    pathlib.Path(os.environ["RANK"]).write_text(json.dumps([report.facts, report.claims]))

notebook_launcher(train, num_processes=2, use_port=sys.argv[1])
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, fresh_accelerate):
    monkeypatch.chdir(tmp_path)


def test_claims_hold():
    run = run_lab("fit")
    assert (run.status, len(run.claims)) == (0, 9), run
    assert run.figures["fit.png"].startswith(b"\x89PNG")
    rates = [logs["lr"] for logs in run.report.facts["history"]]
    assert rates == sorted(set(rates), reverse=True)
    assert len(rates) < 12  # it stopped early


def test_two_losses_and_two_optimizers_are_clean():
    (logs,) = assert_clean("fit", *SHORT, "--losses", 2, "--optimizers", 2).report.facts["history"]
    assert logs["z_loss"] > 0
    assert logs["loss"] == pytest.approx(logs["cross_entropy"] + logs["z_loss"])


def test_a_claim_fails_when_the_template_never_resets_its_metrics():
    run = run_lab("fit", *SHORT, replace=("metric.reset()", "pass"))
    assert (run.status, run.failed) == (1, ["test images right, as in a plain loop"])


def test_the_control_fails_when_the_template_never_clears_its_gradients():
    run = run_lab("fit", "--epochs", 1, replace=("optimizer.zero_grad()", "pass"))
    assert "with zero_grad: gradlab's warnings" in run.failed


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("edits", "setting", "claim"),
    [
        (
            # With no group, both ranks save a checkpoint, so each needs a file of its own.
            [("cpu=on_cpu", "cpu=False"), ('"fit-best.pt"', 'f"{os.getpid()}.pt"')],
            "Net on 1 cpu",
            "ranks that train together",
        ),
        (
            [("self.accelerator.accumulate(self.model)", "self.model.no_sync()")],
            "DistributedDataParallel on 2 cpu",
            "largest weight gap between ranks",
        ),
    ],
    ids=["no group", "no averaging"],
)
def test_a_claim_fails_when_two_ranks_train_apart(edits, setting, claim, tmp_path):
    script = edited_copy("fit", tmp_path, *edits)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run([*torchrun, script, *SHORT], capture_output=True, text=True, timeout=300)
    assert setting in done.stdout, done.stderr
    assert f"FAILS {claim}" in done.stdout


@pytest.mark.ranks
def test_two_processes_stop_early_together():
    assert main(["run", "fit", "--processes", "2", "--patience", "1", "--json", "r.json"]) == 0
    document = json.loads(Path("r.json").read_text())
    facts = document["facts"]
    assert (document["world_size"], facts["ranks"]) == (2, 2)
    assert facts["wrapper"] == "DistributedDataParallel"
    assert (facts["history"][0]["val_samples"], facts["test"]["samples"]) == (79, 81)
    assert len(facts["history"]) < 12


@pytest.mark.ranks
def test_input_that_the_ranks_refuse_is_wrong_usage_and_is_said_once(capfd):
    assert main(["run", "fit", "--processes", "2", "--batch-size", "3"]) == 2
    assert capfd.readouterr().err.count("--batch-size must divide by 2 ranks") == 1


@pytest.mark.ranks
def test_a_copy_runs_from_notebook_launcher():
    assert main(["copy", "fit", "."]) == 0
    port = environments(2)[0]["MASTER_PORT"]
    settings = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", NOTEBOOK, port, *SHORT]
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    (facts, claims), (other_facts, _) = (json.loads(Path(rank).read_text()) for rank in "01")
    assert (facts["ranks"], facts["wrapper"]) == (2, "DistributedDataParallel")
    assert facts == other_facts
    assert Path("gradlab-out/fit.png").is_file()
    assert [claim["holds"] for claim in claims] == [True] * 9


def regression(accelerator, **options):
    """A line, its optimizer, and the dtypes that it computed in."""
    torch.manual_seed(0)
    model, dtypes = nn.Sequential(nn.Linear(1, 1)), set()
    model[0].register_forward_hook(lambda _, inputs, output: dtypes.add(output.dtype))

    def objective(model, batch):
        predictions = model(batch[0])
        return Result({"error": (predictions - batch[1]).square()[:, 0]}, predictions, batch[1])

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return Trainer(accelerator, model, objective, [optimizer], **options), optimizer, dtypes


def line(slope, batch_size=8):
    x = torch.linspace(-1, 1, 8)[:, None]
    return DataLoader(TensorDataset(x, slope * x), batch_size)


@pytest.mark.parametrize(("mode", "best", "epochs"), [("min", 1, 3), ("max", 6, 6)])
def test_early_stopping_when_validation_only_gets_worse(mode, best, epochs):
    trainer, _, _ = regression(Accelerator(cpu=True))
    history = trainer.fit(line(5), line(-5), epochs=6, patience=2, mode=mode)
    assert (trainer.best_epoch, len(history)) == (best, epochs)
    assert trainer.evaluate(line(-5))["loss"] == history[best - 1]["val_loss"]


def test_bf16_and_a_plateau_scheduler():
    trainer, optimizer, dtypes = regression(Accelerator(cpu=True, mixed_precision="bf16"))
    trainer.schedulers = [torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)]
    history = trainer.fit(line(5), line(-5), epochs=3)
    assert dtypes == {torch.bfloat16}
    assert [logs["lr"] for logs in history] == pytest.approx([0.1, 0.1, 0.01])


def test_accumulated_batches_make_one_clipped_step():
    trainer, _, _ = regression(Accelerator(cpu=True, gradient_accumulation_steps=2), max_norm=0.5)
    before = nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    trainer.fit(line(5, batch_size=4), line(5), epochs=1)
    moved = nn.utils.parameters_to_vector(trainer.model.parameters()).detach() - before
    assert float(moved.norm()) == pytest.approx(0.1 * 0.5, rel=1e-4)


def test_a_wrong_monitor_lists_the_right_ones():
    trainer, _, _ = regression(Accelerator(cpu=True))
    with pytest.raises(ValueError, match=r"cannot monitor 'val_acc'.*val_error"):
        trainer.fit(line(1), line(1), epochs=1, monitor="val_acc")
