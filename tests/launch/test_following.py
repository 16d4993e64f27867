"""Every way for a script's children to start and to end, on a stand-in for torch."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from gradlab._launch.supervisor import is_running

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forks")]

STAND_IN = Path(__file__).with_name("stand_in")
SCRIPT = """\
import concurrent.futures, multiprocessing, os, subprocess, sys, time

def train(steps=4, then="pass"):
    import torch
    open(f"{{os.getpid()}}.pid", "w").close()
    for _ in range(steps):
        torch.step()
        time.sleep(0.001)
    exec(then)
    return steps

def child(method, *args):
    process = multiprocessing.get_context(method).Process(target=train, args=args)
    process.start()
    return process

def python(*args):
    return [sys.executable, "-c", f"import script; script.train(*{{args}})"]

if __name__ == "__main__":
    N = {steps}
    {main}
    print("end")
"""
STARTS = {
    "fork": "child('fork', N).join()",
    "spawn": "child('spawn', N).join()",
    "forkserver": "child('forkserver', N).join()",
    "os.fork": "os.wait() if os.fork() else (train(N), os._exit(0))",
    "pool": "with multiprocessing.Pool(1) as pool: assert pool.map(train, [N]) == [N]",
    "executor": "with concurrent.futures.ProcessPoolExecutor(1) as p: p.submit(train, N).result()",
    "subprocess": "subprocess.run(python(N), check=True)",
    "open files": "subprocess.run(python(N), check=True, close_fds=False)",
    "posix_spawn": "os.waitpid(os.posix_spawn(sys.executable, python(N), os.environ), 0)",
    "spawnve": "os.spawnve(os.P_WAIT, sys.executable, python(N), os.environ)",
    "shell": "import shlex; os.system(shlex.join(python(N)))",
    "grandchild": "child('fork', 0, f'child(\"spawn\", {N}).join()').join()",
}


def check(folder, main, *options, steps=4, path=()):
    (folder / "script.py").write_text(SCRIPT.format(main=main, steps=steps))
    paths = os.pathsep.join(map(str, (STAND_IN, *path)))
    command = [sys.executable, STAND_IN / "torch.py", "--json", "out.json", *options, "script.py"]
    with tempfile.TemporaryDirectory() as temporary:  # `folder` is too long for a socket's path
        env = os.environ | {"PYTHONPATH": paths, "TMPDIR": temporary}
        done = subprocess.run(
            command, cwd=folder, env=env, capture_output=True, text=True, timeout=120
        )
        assert not [*Path(temporary).glob("gradlab-*")]
    pids = filter(psutil.pid_exists, (int(file.stem) for file in folder.glob("*.pid")))
    assert not any(is_running(psutil.Process(pid)) for pid in pids)
    assert "gradlab/_" not in done.stderr  # a traceback through gradlab
    done.stderr = " ".join(done.stderr.split())
    return done, json.loads((folder / "out.json").read_text())


@pytest.mark.parametrize("start", STARTS)
def test_a_child_is_followed_to_its_end(tmp_path, start):
    done, result = check(tmp_path, STARTS[start])
    assert (done.returncode, done.stdout) == (0, "end\n"), done.stderr
    assert (result["steps"], result["processes"], result["ended"]) == (4, 1, "finished")
    assert "followed the script into 1 process" in done.stderr


@pytest.mark.parametrize("start", ["forkserver", "pool", "executor", "shell", "grandchild"])
def test_steps_stops_the_script_and_its_children_quietly(tmp_path, start):
    done, result = check(tmp_path, STARTS[start], "--steps", "3", steps=10**9)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert (result["steps"], result["ended"]) == (3, "limit")
    assert done.stderr.startswith("gradlab: ")


def test_steps_stops_a_child_that_the_script_only_joins_as_it_exits(tmp_path):
    done, result = check(tmp_path, "child('fork', N)", "--steps", "300", steps=10**9)
    assert (done.returncode, result["steps"], result["ended"]) == (0, 300, "limit")
    assert done.stderr.startswith("gradlab: ")


@pytest.mark.parametrize(
    ("start", "then", "says"),
    [
        ("child('fork', N, {!r}).join()", "1 / 0", "raised ZeroDivisionError"),
        ("child('fork', N, {!r}).join()", "os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
        ("subprocess.run(python(N, {!r}))", "1 / 0", "raised ZeroDivisionError"),
        ("subprocess.run(python(N, {!r}))", "sys.exit(5)", "exited with status 5"),
    ],
)
def test_a_childs_failure_is_told_although_the_script_goes_on(tmp_path, start, then, says):
    done, result = check(tmp_path, "child('fork', N).join(); " + start.format(then))
    assert (done.returncode, done.stdout, result["failed_ranks"]) == (0, "end\n", [1])
    assert result["stopped"].endswith("its parent went on")
    assert f"on process 1, the script {says}" in done.stderr
    assert result["missing_ranks"] == [1] * ("kill" in then)


def test_a_launcher_that_kills_the_script_after_a_failure_still_gets_a_report(tmp_path):
    main = (
        "import threading; subprocess.run(python(N, '1 / 0'));"
        " threading.Thread(target=os.kill, args=(os.getpid(), 9), daemon=True).start();"
        " time.sleep(100)"
    )
    done, result = check(tmp_path, main)
    assert (done.returncode, result["ended"]) == (3, "failed")
    assert "raised ZeroDivisionError" in done.stderr


def test_the_children_of_ranks_join_the_one_report(tmp_path):
    main = "child('fork', N + int(os.environ['RANK'])).join()"
    done, result = check(tmp_path, main, "--processes", "2")
    assert (done.returncode, result["processes"]) == (0, 2)
    assert "process 0 made 4 steps process 1 made 5 steps" in done.stderr


def test_a_child_that_cannot_load_gradlab_is_said_to_have_trained(tmp_path):
    code = "import sys; sys.modules['gradlab'] = None; import torch; torch.autograd.backward()"
    main = f"child('fork', N).join(); subprocess.run([sys.executable, '-c', {code!r}], check=True)"
    done, result = check(tmp_path, main, "--strict")
    assert done.returncode == 4
    assert sys.executable in result["not_seen"][0]


def test_a_child_keeps_its_variables_and_the_users_sitecustomize(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("MINE = True")
    code = (
        "import os, sys, sitecustomize; print(sitecustomize.MINE, os.environ['PYTHONPATH'],"
        " [name for name in (*os.environ, *sys.path) if 'GRADLAB' in name or 'startup' in name],"
        " 'gradlab' in sys.modules)"
    )
    main = f"subprocess.run([sys.executable, '-c', {code!r}])"
    done, _ = check(tmp_path, main, path=[tmp_path / "own"])
    assert done.stdout == f"True {STAND_IN}{os.pathsep}{tmp_path / 'own'} [] False\nend\n"
    assert "nothing was checked" in done.stderr
