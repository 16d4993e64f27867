"""The local-rank launcher, on small scripts that need no torch."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from gradlab._cli.launch import RankError, launch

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
    launch([sys.executable, "-c", script, str(tmp_path)], 3)
    seen = [json.loads((tmp_path / rank).read_text()) for rank in "012"]
    assert seen == [[rank, rank, "3", "127.0.0.1", seen[0][4]] for rank in "012"]
    assert capfd.readouterr().err == "warning from 0\n"


def test_a_failure_stops_the_other_ranks_and_their_workers(tmp_path):
    script = HANG + "raise ValueError('the real cause')"
    with pytest.raises(RankError, match=r"(?s)rank 1 exited.*ValueError: the real cause"):
        launch([sys.executable, "-c", script, str(tmp_path / "ids")], 2)
    assert all_ended(tmp_path / "ids")


def test_a_bystander_that_exits_first_is_not_blamed():
    script = """
import os, sys, time
if os.environ["RANK"] == "0":
    sys.exit("RuntimeError: Connection closed by peer")
time.sleep(0.5)
sys.exit("the real cause")
"""
    with pytest.raises(RankError, match="the real cause") as raised:
        launch([sys.executable, "-c", script], 2)
    assert raised.value.rank == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_stopping_the_launcher_stops_the_ranks(tmp_path, number):
    ids = tmp_path / "ids"
    script = (
        "import signal, sys; from gradlab._cli.launch import launch;"
        " signal.signal(signal.SIGINT, signal.default_int_handler); launch(sys.argv[1:], 2)"
    )
    command = [sys.executable, "-c", script, sys.executable, "-c", HANG, str(ids)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as launcher:
        started = eventually(ids.exists)
        os.kill(launcher.pid, number)
    assert started
    assert all_ended(ids)
