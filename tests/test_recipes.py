"""The recipes of docs/recipes.md run, and show what the page says."""

import json
import re

import pytest
import torch
from test_docs import OWN_FILES, REPO, code_blocks, shell

pytestmark = pytest.mark.slow
PAGE = REPO / "docs/recipes.md"


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Runs the example that holds a word. In this process, as its library takes long to import."""

    def run(word):
        [code] = [code for code in code_blocks(PAGE, "python") if word in code]
        (file := tmp_path / "recipe.py").write_text(code)
        variables = {"__name__": "recipe", "__file__": str(file)}
        exec(compile(code, file, "exec"), variables)
        return variables

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return run


def test_trainer(recipe, fresh_accelerate):
    assert recipe("TrainingArguments")["trace"].steps == 6


def test_lightning(recipe, capsys):
    recipe("LightningModule")
    printed = capsys.readouterr().out
    assert "`recon` reaches it" in printed
    assert re.search(r"`probe` is cut off at recipe.py:\d+ `code.detach\(\)`", printed)


def test_tensorboard(recipe):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    grads = torch.cat([p.grad.flatten() for p in recipe("SummaryWriter")["model"].parameters()])
    logged = EventAccumulator("runs/health").Reload()
    assert [point.step for point in logged.Scalars("grad/norm")] == list(range(30))
    assert logged.Scalars("grad/norm")[-1].value == pytest.approx(grads.norm().item(), rel=1e-5)
    assert all(
        logged.Scalars(f"grad/{key}")[-1].value == 0 for key in ("none", "zero", "non_finite")
    )


def test_the_github_job_fails_on_a_fault(tmp_path, monkeypatch):
    [job] = code_blocks(PAGE, "yaml")
    _, tests, check = re.findall(r"- run: (.*)", job)
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    (tmp_path / "train.py").write_text(OWN_FILES["train.py"].replace("optimizer.zero_grad()", ""))
    (tmp_path / "test_nothing.py").write_text("def test_nothing():\n    pass\n")
    assert "gradlab: nothing was checked" in shell(tests, tmp_path).stdout
    done = shell(check, tmp_path)
    assert done.returncode == 1
    assert "\n::warning title=gradlab (stale-gradient),file=train.py,line=" in done.stderr
    results = json.loads((tmp_path / "gradlab.sarif").read_text())["runs"][0]["results"]
    assert results[0]["ruleId"] == "stale-gradient"
