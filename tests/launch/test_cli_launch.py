"""The launcher as `gradlab run --processes` uses it, on small scripts that need no torch."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from gradlab._launch.job import RankError, results
from gradlab._launch.program import find
from gradlab._launch.task import Task

pytestmark = [
    pytest.mark.ranks,
    pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals"),
]

# Rank 0 starts a worker, writes both process ids to a file and hangs. Rank 1 waits for that file.
HANG = """
import os, pathlib, subprocess, sys, time
ids = pathlib.Path(sys.argv[1])
if os.environ["RANK"] == "0":
    worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    ids.with_suffix(".new").write_text(f"{os.getpid()} {worker.pid}")
    ids.with_suffix(".new").rename(ids)
    time.sleep(60)
while not ids.exists():
    time.sleep(0.01)
"""


def launch(folder, source, *arguments, processes=2):
    (folder / "script.py").write_text(source)
    return results(Task(find([str(folder / "script.py"), *map(str, arguments)])), processes)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def all_ended(ids):
    def ended(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(ended, ids.read_text().split())))


def test_ranks_get_their_numbers_and_one_loopback_port(tmp_path, capfd):
    script = """
import json, os, pathlib, sys
keys = "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
pathlib.Path(sys.argv[1], os.environ["RANK"]).write_text(json.dumps([os.environ[k] for k in keys]))
print("warning from", os.environ["RANK"], file=sys.stderr)
"""
    launch(tmp_path, script, tmp_path, processes=3)
    seen = [json.loads((tmp_path / rank).read_text()) for rank in "012"]
    assert seen == [[rank, rank, "3", "127.0.0.1", seen[0][4]] for rank in "012"]
    assert capfd.readouterr().err == "warning from 0\n"


def test_a_failure_stops_the_other_ranks_and_their_workers(tmp_path):
    script = HANG + "raise ValueError('the real cause')"
    with pytest.raises(RankError, match=r"(?s)on rank 1, .*ValueError: the real cause"):
        launch(tmp_path, script, tmp_path / "ids")
    assert all_ended(tmp_path / "ids")


def test_a_bystander_that_exits_first_is_not_blamed(tmp_path):
    script = """
import os, sys, time
if os.environ["RANK"] == "0":
    raise RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")
time.sleep(0.5)
sys.exit("the real cause")
"""
    with pytest.raises(RankError, match="the real cause") as raised:
        launch(tmp_path, script)
    assert raised.value.cause.culprits == (1,)
    assert "by peer" not in str(raised.value)


def test_arguments_that_are_not_utf_8_reach_the_ranks(tmp_path, capfd):
    launch(tmp_path, "import os, sys; os.write(1, ascii(sys.argv[1:]).encode())", "caf\udce9", "")
    assert capfd.readouterr().out == ascii(["caf\udce9", ""]) * 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_stopping_the_launcher_stops_the_ranks(tmp_path, number):
    ids = tmp_path / "ids"
    (tmp_path / "script.py").write_text(HANG)
    script = """
import signal, sys
from gradlab._launch import job, program, task
signal.signal(signal.SIGINT, signal.default_int_handler)
job.results(task.Task(program.find(sys.argv[1:])), 2)
"""
    command = [sys.executable, "-c", script, str(tmp_path / "script.py"), str(ids)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as launcher:
        started = eventually(ids.exists)
        os.kill(launcher.pid, number)
    assert started
    assert launcher.returncode == (143 if number == signal.SIGTERM else -signal.SIGINT)
    assert all_ended(ids)
