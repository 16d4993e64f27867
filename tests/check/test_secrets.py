"""No argument and no credential gets into a file that people share, or into an annotation."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gradlab
from gradlab._launch.job import environments
from gradlab._support.secrets import masked

MARKER = "s3cretMARKER"
TOKEN, PASSWORD, QUERY = (f"{kind}_{MARKER}" for kind in ("hf", "pw", "sig"))
SAMPLES = Path(__file__).parents[1] / "samples"
# A late fault gives the `--deep` advice. The errors quote an argument, and a URL's credentials.
SCRIPT = """\
import os, sys, torch

def train(token, fails=True, factor=1.0):
    torch.manual_seed(0)
    model = net = torch.nn.Linear(4, 1)
    if "WORLD_SIZE" in os.environ:
        torch.distributed.init_process_group("gloo")
        net = torch.nn.parallel.DistributedDataParallel(model)
        print(f"{type(net).__name__} {torch.distributed.get_world_size()}")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(45):
        optimizer.zero_grad()
        loss = factor * net(torch.randn(8, 4)).square().mean()
        (loss * float("nan") if step == 40 and fails else loss).backward()
        optimizer.step()

    def upload(grad):
        secret = "_s3cret" + "MARKER"
        url = f"https://me:pw{secret}@example.invalid/run?sig=sig{secret}"
        raise ConnectionError(f"{url} refused {token!r}")

    if fails:
        (loss := net(torch.ones(4)).sum()).register_hook(upload)
        loss.backward()

if __name__ == "__main__":
    train(sys.argv[1].partition("=")[2], *map(float, sys.argv[2:]))
"""


def run(folder, *words):
    (folder / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=180)


def assert_clean(folder, *names):
    for name in names:
        assert MARKER not in (folder / name).read_text(), name


on_one_rank_and_two = pytest.mark.parametrize(
    "ranks", [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.ranks)]
)


def run_on(ranks, root, files, *words):
    """Each rank in a folder of its own. Gives those, each with what it printed."""
    started = []
    for rank, env in enumerate(environments(2) if ranks == 2 else [os.environ]):
        (folder := root / f"rank{rank}").mkdir()
        for name, text in {"train.py": SCRIPT, **files}.items():
            (folder / name).write_text(text)
        env = {**env, "IPYTHONDIR": str(folder / "ipython")}
        command = [sys.executable, "-m", *words]
        options = {"cwd": folder, "env": env, "stdout": subprocess.PIPE, "text": True}
        started.append((folder, subprocess.Popen(command, **options)))
    printed = [(folder, process.communicate(timeout=180)[0]) for folder, process in started]
    assert all(("DistributedDataParallel 2" in text) == (ranks == 2) for _, text in printed)
    return printed


@on_one_rank_and_two
def test_check_report_and_diff(tmp_path, ranks):
    files = {"--html": "a.html", "--json": "a.json", "--sarif": "a.sarif", "--save": "trace.json"}
    program = ["--processes", str(ranks), "train.py", f"--hf-token={TOKEN}"]
    options = [word for pair in files.items() for word in pair]
    done = run(tmp_path, "gradlab", "check", "--format", "github", *options, *program)
    assert done.stdout.count("DistributedDataParallel 2") == (2 if ranks == 2 else 0)
    annotations = [line for line in done.stderr.splitlines() if line.startswith("::")]
    assert "--deep 39:42" in annotations[0] and MARKER not in "".join(annotations)
    assert MARKER in done.stderr  # the script's own traceback
    assert "https://***@example.invalid/run?sig=***" in (tmp_path / "a.html").read_text()
    assert json.loads((tmp_path / "a.json").read_text())["world_size"] == ranks

    again = run(tmp_path, "gradlab", "report", "trace.json", "--html", "again.html")
    assert "ConnectionError" in again.stdout and MARKER not in again.stdout

    a, b = (" ".join([*program, "0", factor]) for factor in ("1", "3"))
    outputs = "--json", "diff.json", "--html", "diff.html"
    assert run(tmp_path, "gradlab", "diff", "--steps", "2", *outputs, a, b).returncode == 1
    assert_clean(tmp_path, *files.values(), "again.html", "diff.json", "diff.html")


TESTS = {
    "conftest.py": "def pytest_addoption(parser): parser.addoption('--key')",
    "test_it.py": """
import contextlib, train

def test_trains(request, gradlab_trace):
    with contextlib.suppress(ConnectionError):
        train.train(request.config.getoption("key"))
    gradlab_trace.save("trace.json")
""",
}


@on_one_rank_and_two
def test_pytest(tmp_path, ranks):
    words = "--gradlab", f"--key={TOKEN}", "--junitxml=junit.xml", "-n", str(2 - ranks)
    for folder, printed in run_on(ranks, tmp_path, TESTS, "pytest", *words):
        assert "non-finite" in (folder / "junit.xml").read_text() and MARKER not in printed
        assert "refused" in (folder / "trace.json").read_text()
        assert_clean(folder, "junit.xml", "trace.json")


@on_one_rank_and_two
def test_a_cell(tmp_path, ranks):
    line, cell = "--html a.html --json a.json --save trace.json", "train.train(sys.argv[1])"
    source = "%load_ext gradlab\nimport sys, train\n"
    source += f"get_ipython().run_cell_magic('gradlab', {line!r}, {cell!r})"
    for folder, _ in run_on(ranks, tmp_path, {"cell.ipy": source}, "IPython", "cell.ipy", TOKEN):
        own = ".rank1" if folder.name == "rank1" else ""
        assert "https://***@example.invalid/run?sig=***" in (folder / f"a{own}.html").read_text()
        assert_clean(folder, f"a{own}.html", f"a{own}.json", f"trace{own}.json")


@pytest.mark.parametrize("sample", ["format-1-check.json", "format-2.json"])
@pytest.mark.parametrize("program", [["train.py"], ["--processes", "2", "-m", "pkg.train"]])
def test_an_old_trace_leaks_nothing(sample, program, tmp_path):
    content = json.loads((SAMPLES / sample).read_text())
    error = f"OSError: bad {TOKEN} at ftp://me:{PASSWORD}@host "
    cut = f"https://me:{PASSWORD}"
    error += "x" * (199 - len(error) - len(cut)) + f" {cut}"
    content["trace"] |= {"command": [*program, "--token", TOKEN], "stopped_early": True}
    content["trace"]["error"] = error
    if content["version"] == 2:
        content["job"] = {"ended": "failed", "detail": "it raised", "traceback": error + "@host"}
    (tmp_path / "old.json").write_text(json.dumps(content))
    trace = gradlab.load(tmp_path / "old.json")
    trace.save(tmp_path / "new.json")
    saved = (tmp_path / "new.json").read_text()
    assert trace.findings() and MARKER not in saved + trace._repr_html_()
    assert "ftp://***@host" in saved and program[-1] in saved


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (f"postgresql://me:p@ss/{PASSWORD}@db:5432/x", []),
        (f"Max retries exceeded with url: /api?user=me&key={QUERY} (Caused by", []),
        (f"headers: {{'Authorization': 'Bearer {TOKEN}'}}", []),
        (f"Command '['login', '{TOKEN}']' failed", ["--token", TOKEN]),
        (f"no key {TOKEN}", [f"wandb.key={TOKEN}"]),
        (f"no key x{TOKEN}x", [f"-t{TOKEN}"]),
        (f"no key {TOKEN}", ["--config", json.dumps({"key": TOKEN})]),
        (f"GET /a%20{MARKER}", [f"a {MARKER}"]),
        (f"from the environment: env{MARKER}", []),
    ],
)
def test_each_form_is_masked(text, arguments, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"env{MARKER}")
    assert MARKER not in masked(text, arguments) and masked(text, arguments)[:4] == text[:4]


def test_frames_and_short_values_stay_readable():
    frame = '  File "/home/train/train.py", line 3, in train\n    train(3)\n'
    text = masked(f"{frame}ValueError: train has 3 rows, retrain", ["--mode", "train", "-n", "3"])
    assert text == f"{frame}ValueError: *** has 3 rows, retrain"


def test_a_url_in_a_quoted_line_is_masked(tmp_path):
    weight = torch.ones(1, requires_grad=True)
    with gradlab.watch() as trace:
        (weight * len("https://me:in-the-source@host")).sum().backward()
    trace.save(tmp_path / "trace.json")
    assert "https://****" in (text := (tmp_path / "trace.json").read_text())
    assert "in-the-source" not in text
