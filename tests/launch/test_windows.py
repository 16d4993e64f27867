"""What gradlab does differently on Windows, imitated."""

import subprocess
import sys
import time

import psutil
import pytest

from gradlab._support.wording import command_line

# A rank's script shares its process with gradlab's code, and takes away what Windows lacks.
AS_ON_WINDOWS = """\
import os, subprocess, sys, time
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
os.getppid = lambda first=os.getppid(): first
vars(os).pop("killpg", None)
sys.platform = "win32"
os.write(1, f"{os.getpid()} {worker.pid}\\n".encode())
time.sleep(120)
"""


@pytest.mark.parametrize(
    ("word", "typed"),
    [
        (r"C:\runs\train.py", r"C:\runs\train.py"),
        ("--lr=3e-4", "--lr=3e-4"),
        ("my script.py", '"my script.py"'),
        ("it's", '"it\'s"'),
        ("a&b", '"a&b"'),
        ("", '""'),
        ('{"a": 1}', '"{""a"": 1}"'),
        ("my runs\\", '"my runs\\\\"'),
    ],
)
def test_printed_commands_are_quoted_for_cmd(monkeypatch, word, typed):
    monkeypatch.setattr(sys, "platform", "win32")
    assert command_line(["gradlab", word]) == f"gradlab {typed}"


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.ranks
def test_ranks_and_their_workers_end_when_gradlab_is_killed(tmp_path):
    (tmp_path / "train.py").write_text(AS_ON_WINDOWS)
    command = [sys.executable, "-m", "gradlab", "check", "--processes", "2", "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as job:
        pids = [int(pid) for _ in range(2) for pid in job.stdout.readline().split()]
        processes = [psutil.Process(pid) for pid in pids]
        job.kill()
    deadline = time.monotonic() + 30
    while (left := [*filter(is_running, processes)]) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in left:
        process.kill()
    assert (len(processes), left) == (4, [])
