"""`--save`, `--json` and `--html` replace only files of their own kind, whatever their names."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gradlab._cli.main import main
from gradlab._support.outputs import REPORT, RESULTS, SARIF, TRACE

SAMPLES = Path(__file__).parent.parent / "samples"
KINDS = {"--save": TRACE, "--json": RESULTS, "--html": REPORT, "--sarif": SARIF}
USERS = {
    "model.pt": b"PK\x03\x04\x00\x00\x08\x08\xff\xfe",
    "config.json": b'{"steps": 100, "world_size": 2, "log": {"format": "gradlab-trace"}}',
    "metrics.json": b'{"steps": 1, "world_size": 1, "findings": [], "not_checked": []}',
    "other.sarif": b'{"$schema": "sarif", "runs": [{"tool": {"driver": {"name": "ruff"}}}]}',
    "utf-16.json": '{"lr": 0.1}'.encode("utf-16"),
    "rows.json": b'{"a": 1}\n{"a": 2}\n',
    "index.html": b"<!doctype html><title>Notes on gradlab</title>",
    "padded": b" " * 100_000 + b"x",
}


def check(folder, *args):
    command = [sys.executable, "-m", "gradlab", "check", *args, "train.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("name", USERS)
@pytest.mark.parametrize(
    "command",
    [
        *(f"check {flag} FILE train.py" for flag in KINDS),
        "report trace.json --html FILE",
        "run case-c --json FILE",
    ],
)
def test_a_users_file_is_refused_before_anything_runs(tmp_path, monkeypatch, capsys, command, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr("gradlab._check.script.run_to_exit", lambda *_: pytest.fail("it ran"))
    Path("train.py").touch()
    Path("trace.json").write_bytes((SAMPLES / "format-2.json").read_bytes())
    Path(name).write_bytes(USERS[name])
    assert main(command.replace("FILE", name).split()) == 2
    assert f"will not write over {name}, which is not" in capsys.readouterr().err
    assert Path(name).read_bytes() == USERS[name]
    assert not Path("gradlab-out").exists()


def test_its_own_output_is_replaced_only_by_the_same_option(tmp_path):
    (tmp_path / "train.py").touch()
    args = [word for flag in KINDS for word in (flag, flag[2:])]
    for flag in KINDS:
        (tmp_path / flag[2:]).touch()
    assert [check(tmp_path, *args).returncode for _ in range(2)] == [0, 0]
    for flag, kind in KINDS.items():
        path = tmp_path / flag[2:]
        text = path.read_text("utf-8")
        tidied = text if kind is REPORT else json.dumps(json.loads(text), indent=4)
        for encoding in ("utf-8", "utf-8-sig"):
            path.write_text(tidied, encoding, newline="\r\n")
            assert [other for other in KINDS.values() if other.may_replace(path)] == [kind]
        path.write_text(f'{{"my copy": {tidied}}}', "utf-8")
        assert not any(other.may_replace(path) for other in KINDS.values())


def test_a_released_trace_and_a_device_may_be_replaced():
    assert all(map(TRACE.may_replace, SAMPLES.glob("format-*.json")))
    assert all(kind.may_replace(Path(os.devnull)) for kind in KINDS.values())


def test_a_file_that_the_script_itself_writes_is_kept(tmp_path):
    (tmp_path / "train.py").write_text("open('model.pt', 'w').write('weights')")
    done = check(tmp_path, "--save", "model.pt")
    assert done.returncode == 2
    assert "will not write over" in done.stderr
    assert (tmp_path / "model.pt").read_text() == "weights"
