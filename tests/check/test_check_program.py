"""`gradlab check` runs a program as `python` does, and refuses bad input first. No torch here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from gradlab._cli.main import main

CHECK = ("-m", "gradlab", "check")
INTROSPECT = """\
# coding: latin-1
import atexit, os, pickle, secrets, sys, threading, time

class Mine:
    pass

def late():
    time.sleep(0.1)
    print("thread")

print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
print(sorted(globals()), sys.stdin.read(), sys.stdout.errors, secrets.KEY, ascii("é"))
print(type(pickle.loads(pickle.dumps(Mine()))) is Mine, "torch" in sys.modules, flush=True)
if hasattr(os, "fork"):
    if not os.fork():
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
atexit.register(print, "atexit")
threading.Thread(target=late).start()
"""


def python(folder: Path, *args: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *args]
    return subprocess.run(
        command, cwd=folder, input="typed", capture_output=True, text=True, timeout=60
    )


@pytest.mark.parametrize("program", [["app/sub/train.py"], ["-m", "app.sub.train"]])
def test_the_program_sees_what_it_would_under_python(tmp_path, program):
    (tmp_path / "app/sub").mkdir(parents=True)
    (tmp_path / "app/sub/train.py").write_text(INTROSPECT, encoding="latin-1")
    (tmp_path / "app/sub/secrets.py").write_text("KEY = 'beside the script'")
    (tmp_path / "secrets.py").write_text("KEY = 'in the working folder'")
    args = [*program, "--steps", "x", "--s", "--", "-m", "--help", "", "--json=a b"]
    plain = python(tmp_path, *args)
    checked = python(tmp_path, *CHECK, "--json", "out.json", *args)
    assert plain.stdout.endswith("thread\natexit\n"), plain.stderr
    assert (checked.returncode, checked.stdout) == (0, plain.stdout)
    assert checked.stderr.count("nothing was checked") == 1


@pytest.mark.parametrize(
    ("source", "status", "says"),
    [
        ("import sys; sys.exit(5)", 3, "exited with status 5"),
        ("import sys; sys.exit('no data')", 3, "exited with status 1"),
        ("import sys; sys.stdout.close()", 0, "nothing was checked"),
        ("def load():\n    return 1 / 0\nload()", 3, "ZeroDivisionError, which no rule explains"),
        ("def broken(:", 3, "raised SyntaxError"),
        ("raise KeyboardInterrupt", 130, "by Ctrl-C"),
    ],
)
def test_every_ending_gives_pythons_message_and_the_json(tmp_path, source, status, says):
    (tmp_path / "train.py").write_text(source)
    done = python(tmp_path, *CHECK, "--json", "new/out.json", "train.py")
    assert done.returncode == status
    assert done.stderr.startswith(python(tmp_path, "train.py").stderr + "\ngradlab: ")
    assert says in done.stderr
    gaps = json.loads((tmp_path / "new/out.json").read_text())["not_checked"]
    assert {gap["reason"] for gap in gaps} == {"no backward pass ran"}


def test_the_debugger_imports_no_teaching_material(tmp_path):
    code = "import sys, gradlab._cli.check, gradlab._check.script; print(*sys.modules)"
    loaded = python(tmp_path, "-c", code).stdout.split()
    assert "gradlab._check.report" in loaded
    assert not {"gradlab._cases", "gradlab._notebooks", "gradlab._teaching"} & {*loaded}


def test_an_unknown_why_name_costs_no_other_result(tmp_path):
    (tmp_path / "train.py").write_text("")
    done = python(tmp_path, *CHECK, "--why", "modle", "--json", "out.json", "train.py")
    assert done.returncode == 2
    assert "--why" in done.stderr
    assert json.loads((tmp_path / "out.json").read_text())["steps"] == 0


@pytest.mark.parametrize(
    ("args", "says"),
    [
        ("", "name a script"),
        ("-m", "name a script"),
        ("missing.py", "cannot read missing.py"),
        ("python train", "leave out `python`"),
        (".", "not a script file"),
        ("lesson.ipynb", "%%gradlab"),
        ("-m no_such_module", "no module 'no_such_module'"),
        ("-m email", "no __main__.py"),
        ("--steps 0 train", "--steps"),
        ("--lr 0.1 train", "options go after its name"),
        ("--select graph-cat train", "Did you mean graph-cut?"),
        ("--select graph-cut --ignore graph-cut train", "no rule on"),
        ("typo.py", "typo.py:2: there is no rule 'stale'. Did you mean stale-gradient?"),
        ("--json train train", "will not write"),
        ("--save typo.py train", "will not write"),
        ("--json a --save ./a train", "both name"),
        ("--json . train", "it is a folder"),
        ("--json train/out.json train", "not a folder"),
    ],
)
def test_bad_input_is_refused_before_the_script_runs(tmp_path, monkeypatch, capsys, args, says):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr("gradlab._check.script.run_to_exit", lambda *_: pytest.fail("it ran"))
    Path("train").write_text("print('ran')")
    Path("typo.py").write_text("'# gradlab: ignore[quoted]'\nx = 1  # gradlab: ignore[stale]")
    assert main(["check", *args.split()]) == 2
    assert says in capsys.readouterr().err
