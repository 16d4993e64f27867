import sys

import pytest
from labs import assert_clean, run_lab

pytestmark = pytest.mark.slow

SMALL_PLAN = ("--model", "tiny-gpt2", "--batch-size", 1, "--seq-len", 8, "--measure")
CORRECT = ("--variant", "correct")
LABS = {
    "accumulation": (),
    "checkpointing": (),
    "mixed-precision": (),
    "adam-8bit": (),
    "memory-plan": SMALL_PLAN,
    "finetune": ("--steps", 2, "--seq-len", 16),
}
BREAKS = [
    ("accumulation", "share = 1 / len(sizes)", "share = 1", "by hand: gap"),
    ("checkpointing", "stride = math.isqrt(len(layers))", "stride = 1", "sqrt: and that power"),
    ("mixed-precision", "init_scale=scale", "init_scale=1", "fp16, scaled: share lost"),
    ("adam-8bit", "Adam8bit(model8", "torch.optim.Adam(model8", "8-bit state"),
    # The planner forgets the optimizer's state, and then every layer after the second.
    ("memory-plan", "max(seen.device) + on_device", "max(seen.device)", "worst error"),
    (
        "memory-plan",
        "_Rehearsal(*map(extend, *shallow))",
        "_Rehearsal(*next(shallow))",
        "worst error",
    ),
    ("finetune", "trainer.refresh()", "pass", "whole recipe: fall of the loss"),
]
FACTORIES = """
from torch import nn

def cnn():
    convs = [m for _ in range(4) for m in (nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU())]
    return nn.Sequential(*convs, nn.Flatten(), nn.Linear(512, 10))
"""


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "planned_nets.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("planned_nets", None)


@pytest.mark.parametrize("name", LABS)
def test_claims_hold_and_a_figure_is_drawn(name):
    run = run_lab(name)
    assert run.status == 0, run
    assert run.figures[f"{name}.png"].startswith(b"\x89PNG")
    assert "The classic mistake" in run.output
    if name == "memory-plan":
        choice = {"micro_batch": 4, "checkpointing": True, "adam_8bit": False, "half": True}
        assert run.report.facts["choice"] == choice
        assert run.report.facts["plans"][0]["parameters"] == 1_557_611_200
        assert "(8.7 GiB)" in run.output
        assert "8.00 GB of moments, so 16.0 GB" in run.output


@pytest.mark.parametrize(("name", "old", "new", "claim"), BREAKS, ids=[row[0] for row in BREAKS])
def test_a_broken_technique_fails_its_claim(name, old, new, claim):
    run = run_lab(name, *CORRECT, *LABS[name], replace=(old, new))
    assert run.status == 1
    assert any(failed.startswith(claim) for failed in run.failed), run


@pytest.mark.parametrize("name", LABS)
def test_the_correct_variant_is_clean(name):
    assert_clean(name, *LABS[name])


def test_a_factory_is_planned_as_measured_and_may_not_fit(factories):
    options = ("--input-shape", "8,16,16", "--batch-size", 8, "--budget", "1KiB", "--measure")
    run = run_lab("memory-plan", *CORRECT, "--model", "planned_nets:cnn", *options)
    assert run.status == 0, run
    assert (run.report.facts["budget"], run.report.facts["choice"]) == (1024, None)
    assert "micro-batches of 1" in run.output


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("memory-plan", "--budget 12", "a size like 12GB"),
        ("memory-plan", "--budget 0GB", "a size like 12GB"),
        ("memory-plan", "--model ./no/such/folder", "not a transformers model"),
        ("memory-plan", "--model planned_nets:absent", "cannot build"),
        ("memory-plan", "--model builtins:dict", "not a torch.nn.Module"),
        ("memory-plan", "--model planned_nets:cnn", "--input-shape"),
        ("memory-plan", "--seq-len 2000", "2 to 1024 tokens"),
        ("finetune", "--micro-batch 8", "less than --batch-size"),
    ],
)
def test_bad_input_is_refused(name, args, message, factories, capsys):
    assert run_lab(name, *args.split()).status == 2
    assert message in capsys.readouterr().err
