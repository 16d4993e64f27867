"""The released commands: flags, exit codes, JSON keys, and the names of rules and cases."""

import json
import re
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import gradlab

RULES = """
    graph-freed inplace-modified graph-cut no-gradient not-optimized double-optimized stale-gradient
    gradient-discarded non-finite loss-broadcast zero-gradient clip-ineffective graph-retained
    rank-desync ddp-unused-parameter accumulation-scale scaler-misuse update-underflow
    resume-state-lost vanishing-gradient exploding-gradient symmetric-init loss-conflict
    loss-dominated"""
CASES = """
    case-a case-b case-c case-d retain-graph latent-diffusion zero-multi-model accumulation
    checkpointing mixed-precision adam-8bit memory-plan finetune ensemble per-sample resume fit"""
# The words that each command's `--help` must have: its flags, and the values that they take.
OPTIONS = {
    "": "--version check copy explain lessons list report run",
    "check": """
        --steps --deep --processes --why --select --ignore --attribute --html --json --save -m""",
    "report": "--html",
    "explain": "--markdown",
    "lessons": "--no-open",
    "run": """
        --backward loss1 loss2 sum twice retain --backend torch accelerate --processes --batch-size
        --steps --init constant xavier --dtype float32 float64 bfloat16 float16 --data --out --json
        --graph gradlab torchviz --latents attached detached --optimizers --snr-gamma --accumulate
        --mixed-precision no bf16 --stop-after --resume latest
        --setup two-prepares wrapper two-accelerators""",
}
LAB_OPTIONS = {
    "accumulation": "",
    "checkpointing": "",
    "mixed-precision": "",
    "adam-8bit": "",
    "memory-plan": "--model --batch-size --budget --micro-batch --seq-len --input-shape --measure",
    "finetune": "--model --steps --batch-size --micro-batch --seq-len --lr",
    "ensemble": "--members --steps",
    "per-sample": "--batch-size --tasks",
    "resume": "--backend --steps --save-every --keep --kill-at --resume-from",
    "fit": "--data --epochs --patience --batch-size --losses --optimizers --mixed-precision",
}
SCRIPT = """\
import sys
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(30):
    optimizer.zero_grad()
    output = model(torch.randn(8, 4))
    fit, size = (output - 1).square().mean(), output.abs().mean()
    penalty = output.square().mean().item()
    loss = fit + 0.5 * size + penalty
    loss.backward()
    optimizer.step()
sys.exit(int(sys.argv[1]))
"""


@pytest.fixture
def command(tmp_path):
    """Runs `gradlab ARGS` in a folder that holds `train.py`, and checks its exit code."""
    (tmp_path / "train.py").write_text(SCRIPT)

    def run(args, exit_code=0):
        argv = [sys.executable, "-m", "gradlab", *args.split()]
        done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == exit_code, done.stdout + done.stderr
        return done

    return run


def words(text):
    return set(re.findall(r"[\w-]+", text))


def has_keys(record, keys):
    return record.keys() >= words(keys)


@pytest.fixture
def help_of(monkeypatch, capsys):
    """The words of `gradlab COMMAND --help`, run in this process since each lab imports torch."""

    def run(command):
        monkeypatch.setattr(sys, "argv", ["gradlab", *command.split(), "--help"])
        with pytest.raises(SystemExit, match="0"):
            sys.exit(entry_points(group="console_scripts")["gradlab"].load()())
        return words(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("name", OPTIONS)
def test_a_command_keeps_its_options(name, help_of):
    assert words(OPTIONS[name]) <= help_of(name)


@pytest.mark.parametrize("name", LAB_OPTIONS)
def test_a_lab_keeps_its_options(name, help_of):
    assert words(f"--variant correct --out {LAB_OPTIONS[name]}") <= help_of(f"run {name}")


def test_rules_and_cases_keep_their_names(command):
    assert words(RULES) <= words(command("explain").stdout)
    assert words(CASES) <= words(command("list").stdout)


def test_check_exits_1_on_a_warning_and_report_reads_what_it_saved(command, tmp_path):
    options = (
        "--steps 5 --deep 1:3 --why model --attribute --html a.html --json b.json --save c.json"
    )
    assert "warning[graph-cut]" in command(f"check {options} train.py 0", 1).stderr
    result = json.loads((tmp_path / "b.json").read_text())
    expected = {"steps": 5, "world_size": 1, "processes": 1, "ended": "limit", "silenced": 0}
    expected |= {key: [] for key in ("failed_ranks", "missing_ranks", "not_seen", "route_caveats")}
    assert {key: result[key] for key in expected} == expected
    assert has_keys(result, "not_checked") and has_keys(result["why"], "model")

    finding = result["findings"][0]
    expected = {
        "rule": "graph-cut",
        "severity": "warning",
        "file": "train.py",
        "line": 10,
        "step": 0,
    }
    assert {key: finding[key] for key in expected} == expected
    assert has_keys(finding, "message help parameters evidence")
    assert has_keys(finding["related"][0], "file line label")
    assert has_keys(result["routes"][0], "loss weight module status frozen file line")
    assert has_keys(result["attribution"], "step rank declined")
    assert has_keys(result["attribution"]["norms"][0], "loss module norm share")
    assert has_keys(result["attribution"]["cosines"][0], "losses module cosine")

    assert gradlab.load(tmp_path / "c.json").steps == 5
    assert "warning[graph-cut]" in command("report c.json --html d.html", 1).stdout
    assert all("<html" in (tmp_path / name).read_text() for name in ("a.html", "d.html"))


@pytest.mark.slow
def test_check_exits_0_once_a_comment_silences_the_finding(command, tmp_path):
    silenced = SCRIPT.replace(".item()", ".item()  # gradlab: ignore[graph-cut]")
    (tmp_path / "train.py").write_text(silenced)
    command(f"check --select {','.join(RULES.split())} --json b.json -m train 0")
    result = json.loads((tmp_path / "b.json").read_text())
    assert (result["ended"], result["findings"], result["silenced"]) == ("finished", [], 1)
    assert has_keys(result["not_checked"][0], "rule reason")


@pytest.mark.slow
def test_check_exits_3_on_a_failure_that_no_rule_explains(command, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.gradlab]\nignore = ["graph-cut"]')
    command("check --ignore symmetric-init --json b.json train.py 7", 3)
    result = json.loads((tmp_path / "b.json").read_text())
    assert (result["ended"], result["findings"]) == ("failed", [])


@pytest.mark.ranks
def test_check_names_the_ranks_of_a_finding(command, tmp_path):
    wrap = """\
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
print(type(model).__name__)
optimizer ="""
    (tmp_path / "train.py").write_text(SCRIPT.replace("optimizer =", wrap))
    done = command("check --processes 2 --json b.json train.py 0", 1)
    result = json.loads((tmp_path / "b.json").read_text())
    assert (result["world_size"], done.stdout.count("DistributedDataParallel")) == (2, 2)
    assert [(f["rule"], f["ranks"]) for f in result["findings"]] == [("graph-cut", [0, 1])]


@pytest.mark.parametrize(
    "args",
    ["check absent.py", "check --select no-such-rule train.py", "report train.py", "run case-e"],
)
def test_wrong_input_exits_2(args, command):
    assert "error" in command(args, 2).stderr


def test_a_wiring_case_keeps_its_json_and_its_files(command, tmp_path):
    command("run case-c --steps 2 --json b.json")
    result = json.loads((tmp_path / "b.json").read_text())
    assert has_keys(result, "case backend world_size device batch_size steps init dtype")
    assert has_keys(result, "wrappers ranks_agree")
    assert has_keys(result["additivity"], "gap tolerance values holds")
    assert has_keys(result["runs"], "loss1 loss2 sum twice retain")
    run = result["runs"]["loss1"]
    assert has_keys(run, "error moved losses") and has_keys(run["checks"], "1 2 3 4")
    assert has_keys(run["checks"]["3"]["model.fc1.weight"], "sum norm absmax zero finite head")
    assert run["checks"]["3"]["model2.fc.weight"] is None
    written = {path.suffix for path in Path(tmp_path, "gradlab-out").rglob("*")}
    assert written >= {".html", ".svg", ".png", ".dot"}


@pytest.mark.slow
def test_a_case_with_claims_keeps_its_json(command, tmp_path):
    command("run retain-graph --json b.json")
    result = json.loads((tmp_path / "b.json").read_text())
    assert has_keys(result, "case world_size sections files facts")
    assert has_keys(result["claims"][0], "claim measured relation expected holds")


def test_copy_and_lessons_use_their_default_folders(command, tmp_path):
    command("copy resume")
    command("copy resume", 2)
    command("lessons --no-open")
    assert (tmp_path / "resume/resume.py").is_file()
    assert (tmp_path / "gradlab-lessons/04-detach.ipynb").is_file()
