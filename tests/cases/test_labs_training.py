"""How `gradlab run` treats a lab; and the ensemble, per-sample and resume labs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from gradlab._cases import requirements
from labs import assert_clean, run_lab

from gradlab._cli.main import main

pytestmark = pytest.mark.slow

PNG = b"\x89PNG"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, fresh_accelerate):
    monkeypatch.chdir(tmp_path)


def test_run_forwards_options_and_writes_json_and_the_figure(capsys):
    args = "--steps 5 ensemble --members=2 --variant correct --out figures --json r.json"
    assert main(["run", *args.split()]) == 0
    out = " ".join(capsys.readouterr().out.split())
    document = json.loads(Path("r.json").read_text())
    assert "after 5 steps" in out
    assert "figure figures/ensemble.png" in out
    assert Path("figures/ensemble.png").read_bytes().startswith(PNG)
    assert document["case"] == "ensemble"
    assert len(document["sections"][0]["rows"]) == 2
    assert [claim["holds"] for claim in document["claims"]] == [True, True]


def test_help_is_the_labs_own(capsys):
    assert main(["run", "resume", "--help"]) == 0
    out = capsys.readouterr().out
    assert "--resume-from PATH|latest" in out
    assert "--backward" not in out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("ensemble --backward sum", "unrecognized arguments: --backward"),
        ("ensemble --members 0", "from 1 up"),
        ("ensemble --processes 2", "ensemble has no --processes"),
        ("per-sample --batch-size 513", "more than the 512 images"),
        ("resume --resume-from latest", "there is no checkpoint"),
        ("resume --resume-from nowhere", "nowhere is not a whole checkpoint"),
        ("resume --kill-at 10", "must be above --save-every"),
        ("fit --data nowhere", "nowhere is not a folder"),
        ("fit --batch-size 353", "at most 352"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(args, message, capsys):
    assert main(["run", *args.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert not [*Path().iterdir()]


def test_a_missing_extra_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setattr(requirements, "find_spec", lambda name: None)
    assert main(["run", "fit"]) == 2
    assert "pip install torchmetrics" in capsys.readouterr().err


def test_ensemble_claims_hold():
    run = run_lab("ensemble")
    assert (run.status, len(run.claims)) == (0, 5), run
    assert run.figures["ensemble.png"].startswith(PNG)
    assert {finding.rule for finding in run.variables["found"]} == {"not-optimized"}
    assert not run.variables["trace"].findings()  # the lab says that the mean draws no warning


def test_ensemble_fails_when_losses_are_averaged():
    edit = ("(stacked).sum().backward()", "(stacked).mean().backward()")
    run = run_lab("ensemble", "--steps", 5, "--variant", "correct", replace=edit)
    assert run.status == 1
    assert "weights equal the twin's (worst gap)" in run.failed


def test_ensemble_does_not_take_another_warning_for_its_mistake():
    mistake = """models.parameters(), lr=RATE)
        for _ in range(5):
            misplaced.zero_grad()"""
    never_cleared = "copies.values(), lr=RATE)\n        for _ in range(5):"
    run = run_lab("ensemble", "--steps", 5, replace=(mistake, never_cleared))
    assert "stale-gradient" in [finding.rule for finding in run.variables["found"]]
    assert run.failed == ["originals optimized: not-optimized findings"]


def test_per_sample_claims_hold():
    run = run_lab("per-sample")
    assert (run.status, len(run.claims)) == (0, 10), run
    assert run.figures["per-sample.png"].startswith(PNG)
    assert float(run.variables["share"].sum()) == pytest.approx(1)


def test_per_sample_fails_when_maml_is_always_first_order():
    run = run_lab("per-sample", "--variant", "correct", replace=("if first_order:", "if True:"))
    assert (run.status, run.failed) == (1, ["batched MAML's gradient equals the loop's"])


@pytest.mark.parametrize("args", ["ensemble --steps 25", "per-sample --batch-size 3"])
def test_function_transforms_are_watched_and_clean(args):
    assert assert_clean(*args.split()).claims


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The default run: two processes die during a save, and are resumed."""
    out = tmp_path_factory.mktemp("resume")
    return run_lab("resume", "--out", out), out


@pytest.fixture
def saved(killed):
    """A copy of the checkpoints that it left, at the default --out."""
    return shutil.copytree(killed[1], Path("gradlab-out")) / "resume"


def test_resume_claims_hold(killed):
    run, out = killed
    assert (run.status, len(run.claims)) == (0, 10), run
    assert (out / "resume.png").read_bytes().startswith(PNG)
    for backend, checkpoint in run.variables["checkpoints"].items():
        assert checkpoint.name == "step-30"  # step 40 was written but never published
        left = sorted(path.name for path in (out / "resume" / backend).iterdir())
        assert left == ["final.pt", "step-40", "step-50"]
    final = torch.load(out / "resume/torch/final.pt", weights_only=True)
    assert [*final] == ["1.weight", "1.bias", "4.weight", "4.bias"]
    _, last_weights = run.variables["unbroken"]["torch"][55]
    assert torch.cat([weight.flatten() for weight in final.values()]).equal(last_weights)
    warned = [piece for piece, (_, findings) in run.variables["mistakes"].items() if findings]
    assert warned == ["optimizer", "scheduler"]


def test_resume_from_latest_is_clean(saved):
    run = assert_clean("resume", "--out", saved.parent, "--resume-from", "latest")
    assert [path.name for path in run.variables["checkpoints"].values()] == ["step-50"] * 2


def test_resume_from_a_path_keeps_the_last_k(saved):
    args = ["--resume-from", saved / "accelerate/step-40", "--save-every", 5, "--keep", 1]
    run = run_lab("resume", "--out", saved.parent, *args)
    assert (run.status, len(run.claims)) == (0, 2), run
    assert [path.name for path in saved.glob("accelerate/step-*")] == ["step-50"]


def test_resume_fails_when_the_rng_is_not_restored(saved):
    edit = ('generator.set_rng_state(state["RNG"])', "pass")
    args = ["--resume-from", saved / "torch/step-40", "--variant", "correct"]
    run = run_lab("resume", *args, replace=edit)
    assert run.status == 1
    assert run.failed[:2] == [
        f"torch: {kind} values that differ" for kind in ("gradient", "weight")
    ]


class NotATensor:
    pass


def test_resume_refuses_another_schedule_and_a_pickle(saved, capsys):
    path = saved / "torch/step-50"
    assert run_lab("resume", "--resume-from", path, "--steps", 60).status == 2
    assert "was saved with --steps 55" in capsys.readouterr().err
    state = torch.load(path / "state.pt", weights_only=True)
    torch.save(state | {"extra": NotATensor()}, path / "state.pt")
    assert run_lab("resume", "--resume-from", path).status == 2
    assert "UnpicklingError" in capsys.readouterr().err
