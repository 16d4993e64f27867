"""`gradlab check` on scripts that train. Each process imports torch, so each test checks a lot."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import gradlab

pytestmark = pytest.mark.slow

SETUP = """\
import torch
from torch import nn

torch.manual_seed(0)
model, head = nn.Linear(4, 1), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.01)
x = torch.randn(8, 4)


def step(cut):
    optimizer.zero_grad()
    fit, aux = model(x).square().mean(), head(x).square().mean()
    loss = fit + (aux.item() if cut else aux)
    loss.backward()
    optimizer.step()


"""
CUT_LINE = 13
CHECK = [sys.executable, "-m", "gradlab", "check", "--json", "out.json"]


def check(folder: Path, *args: str) -> tuple[subprocess.CompletedProcess[str], dict]:
    env = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    done = subprocess.run(
        [*CHECK, *args], cwd=folder, env=env, capture_output=True, encoding="utf-8", timeout=120
    )
    assert (folder / "out.json").exists(), done.stderr
    return done, json.loads((folder / "out.json").read_text())


def test_a_fault_is_reported_alike_by_the_command_and_the_saved_trace(tmp_path, monkeypatch):
    # As saved on Windows, with an endless loop and a thread that waits for that loop's end.
    source = SETUP.replace("aux", "보조").replace("    ", "\t") + (
        "import os, threading\n"
        "threading.Thread(target=threading.Event().wait).start()\n"
        "log = open('log.txt', 'w')\n"
        "log.write('kept')\n"
        "os.chdir('내 폴더')\n"
        "while True:\n\tstep(cut=True)\n"
    )
    (tmp_path / "내 폴더").mkdir()
    (tmp_path / "내 폴더/학습.py").write_text(source, encoding="utf-8-sig", newline="\r\n")
    options = ["--steps", "3", "--save", "trace.json", "--why", "head"]
    done, result = check(tmp_path, *options, "내 폴더/학습.py")

    assert (done.returncode, done.stdout) == (1, "")
    assert (result["steps"], result["world_size"], result["ended"]) == (3, 1, "limit")
    assert (tmp_path / "log.txt").read_text() == "kept"
    [entry] = result["findings"]
    assert (entry["rule"], entry["line"]) == ("graph-cut", CUT_LINE)
    assert Path(entry["file"]) == Path("내 폴더/학습.py")
    assert entry["parameters"] == ["head.weight", "head.bias"]
    assert f"|{' ' * 19}{'^' * 11}" in done.stderr  # a tab takes 4 cells, and each syllable 2

    monkeypatch.chdir(tmp_path)
    trace = gradlab.load("trace.json")
    [finding] = trace.findings()
    assert str(finding) in done.stderr
    assert trace.why("head") == result["why"]["head"]
    fields = {key: getattr(finding, key) for key in entry}
    assert json.loads(json.dumps(fields, default=vars)) == entry


def test_a_healthy_script_keeps_its_environment_and_workers(tmp_path):
    (tmp_path / "train.py").write_text(
        "import importlib.util, os, sys\n"
        "assert importlib.util.find_spec('torch')\n"
        "assert __name__ != '__main__' or 'torch' not in sys.modules\n"
        "os.environ['OMP_NUM_THREADS'] = '1'\n" + SETUP + "class Items(list):\n"
        "    pass\n"
        "if __name__ == '__main__':\n"
        "    for _ in torch.utils.data.DataLoader(\n"
        "        Items([1, 2]), num_workers=1, multiprocessing_context='spawn'\n"
        "    ):\n"
        "        step(cut=False)\n"
        "    print(torch.get_num_threads())\n"
        "    sys.exit(0)\n"
    )
    done, result = check(tmp_path, "train.py")
    assert (done.returncode, done.stdout) == (0, "1\n")
    assert (result["steps"], result["findings"]) == (2, [])
    assert "no gradient faults found" in done.stderr
    assert "`model` (2 parameters) and `head` (2 parameters)" in done.stderr


def test_an_unexplained_crash_keeps_the_findings_and_the_users_traceback(tmp_path):
    (tmp_path / "train.py").write_text(
        SETUP + "step(cut=True)\nstep(cut=True)\n"
        "try:\n    nn.functional.softmax(x, dim=7)\n"
        "except IndexError as error:\n    raise ValueError('mine') from error\n"
    )
    done, result = check(tmp_path, "train.py")
    assert done.returncode == 3
    assert [finding["rule"] for finding in result["findings"]] == ["graph-cut"]
    frames = [line.rpartition(" in ")[2] for line in done.stderr.splitlines() if 'File "' in line]
    assert frames == ["<module>", "softmax", "<module>"]
    assert "ValueError, which no rule explains" in done.stderr


def test_an_installed_module_is_the_users_code_and_an_error_explains_its_crash(tmp_path):
    package = tmp_path / "site-packages" / "trainer"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("import torch\n")
    (package / "__main__.py").write_text(
        SETUP + "loss = model(x).square().mean()\nloss.backward()\nloss.backward()\n"
    )
    done, result = check(package.parent, "-m", "trainer")
    assert (done.returncode, result["ended"]) == (1, "failed")
    [finding] = result["findings"]
    assert (finding["rule"], Path(finding["file"])) == ("graph-freed", Path("trainer/__main__.py"))
    assert "through the graph a second time" in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM cannot be caught there")
def test_sigterm_gives_the_findings_so_far(tmp_path):
    (tmp_path / "train.py").write_text(
        SETUP + "import os, time\nstep(cut=True)\nstep(cut=True)\n"
        f"os.kill(os.getpid(), {signal.SIGTERM.value})\ntime.sleep(100)\n"
    )
    done, result = check(tmp_path, "--save", "trace.json", "train.py")
    assert done.returncode == 128 + signal.SIGTERM
    assert [finding["line"] for finding in result["findings"]] == [CUT_LINE]
    assert gradlab.load(tmp_path / "trace.json").steps == 2
    assert "Traceback" not in done.stderr


def test_a_thread_that_starts_before_any_torch_call_is_watched(tmp_path):
    body = "".join(f"    {line}\n" for line in SETUP.splitlines()[2:])
    (tmp_path / "train.py").write_text(
        "import threading, torch\nfrom torch import nn\ndef main():\n"
        f"{body}    for _ in range(4):\n        step(cut=True)\n"
        "threading.Thread(target=main).start()\n"
    )
    _, result = check(tmp_path, "train.py")
    assert [(f["rule"], f["line"]) for f in result["findings"]] == [("graph-cut", CUT_LINE + 1)]


@pytest.mark.parametrize(
    "wait",
    [
        "threading.Thread(target=train).start()\nqueue.Queue().get()",
        "multiprocessing.pool.ThreadPool(1).apply(train)",
    ],
)
def test_the_step_limit_ends_a_script_that_waits_for_the_thread_that_trains(tmp_path, wait):
    (tmp_path / "train.py").write_text(
        f"{SETUP}import multiprocessing.pool, queue, threading\n"
        f"def train():\n    while True:\n        step(cut=False)\n{wait}\n"
    )
    done, result = check(tmp_path, "--steps", "3", "train.py")
    assert (done.returncode, result["steps"], result["ended"]) == (0, 3, "limit")
