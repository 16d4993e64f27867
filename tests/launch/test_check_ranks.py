"""`gradlab check` on several ranks: one report, the real error, and no process left behind."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

import gradlab
from gradlab._diagnosis.merge import rank_names
from gradlab._launch.blame import blame
from gradlab._launch.messages import Ending, Outcome

pytestmark = [
    pytest.mark.ranks,
    pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals"),
]

ENV = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
CHECK = ["-m", "gradlab", "check", "--json", "out.json"]
TWO = [*CHECK, "--processes", "2"]

DDP = """\
import torch.distributed as dist
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
"""
ACCELERATE = """\
from accelerate import Accelerator
model, optimizer = Accelerator(cpu=True).prepare(model, optimizer)
"""
TRAIN = """\
import os, signal, sys, time
import torch
from torch import nn
rank = int(os.environ["RANK"])
torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
{setup}
os.write(1, f"{{torch.distributed.get_world_size()}} {{type(model).__name__}}\\n".encode())
open(f"{{os.getpid()}}.pid", "w").close()
for step in range({steps}):
    optimizer.zero_grad()
    output = model(torch.randn(8, 4) + rank)
    fit, size = output.square().mean(), output.abs().mean()
    loss = fit + (size.item() if {cut} else size)
    {event}
    loss.backward()
    optimizer.step()
"""
WRAPPED = "2 DistributedDataParallel\n"

# Needs no torch, so that the many ways for a job to end are cheap to try.
BARE = """\
import ctypes, os, signal, sys, time
rank = int(os.environ["RANK"])
open(f"{os.getpid()}.pid", "w").close()
"""


def write(folder, setup=DDP, steps=3, cut="False", event="pass"):
    folder.mkdir(exist_ok=True)
    source = TRAIN.format(setup=setup, steps=steps, cut=cut, event=event)
    (folder / "train.py").write_text(source)
    return source.splitlines().index("    loss.backward()") + 1


def start(folder, *arguments, **env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen([sys.executable, *arguments], cwd=folder, env=ENV | env, **pipes)


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=120)
    finally:
        process.kill()
    return process.returncode, stdout, stderr


def result(folder):
    return json.loads((folder / "out.json").read_text())


def found(folder):
    return [(f["rule"], f["file"], f["ranks"]) for f in result(folder)["findings"]]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def words(text):
    return " ".join(text.split())


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_all_ended(folder):
    def ended(file):
        try:
            return psutil.Process(int(file.stem)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    files = list(folder.rglob("*.pid"))
    assert len(files) == 2
    wait_until(lambda: all(map(ended, files)))


def by_hand(folder, *arguments):
    """Two ranks as a scheduler starts them: with variables alone, and no torchrun agent."""
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [start(folder, *CHECK, *arguments, RANK=rank, **env) for rank in "01"]


def test_local_ranks_stop_at_the_limit_and_a_fault_of_one_names_it(tmp_path):
    write(tmp_path, steps=10**9, cut="rank == 1")
    options = ["--steps", "3", "--save", "trace.json"]
    status, stdout, stderr = finish(start(tmp_path, *TWO, *options, "train.py"))
    assert (status, stdout) == (1, WRAPPED * 2), stderr
    assert [result(tmp_path)[key] for key in ("steps", "world_size", "ended")] == [3, 2, "limit"]
    assert found(tmp_path) == [("graph-cut", "train.py", [1])]
    assert "on: rank 1" in stderr and "Traceback" not in stderr
    assert [f.rule for f in gradlab.load(tmp_path / "trace.json").findings()] == ["graph-cut"]
    assert_all_ended(tmp_path)


def test_two_torchrun_nodes_with_no_shared_folder_give_one_report(tmp_path):
    folders, port, nodes = [tmp_path / "a", tmp_path / "b"], free_port(), []
    for number, folder in enumerate(folders):
        write(folder, cut="True")
        torchrun = f"torchrun --nnodes 2 --node_rank {number}"
        torchrun += f" --master_addr 127.0.0.1 --master_port {port}"
        nodes.append(start(folder, *CHECK, *torchrun.split(), "train.py", TMPDIR=str(folder)))
    first, second = map(finish, nodes)
    assert first[:2] == second[:2] == (1, WRAPPED), first[2] + second[2]
    assert result(folders[0])["world_size"] == 2
    assert found(folders[0]) == [("graph-cut", "train.py", [0, 1])]
    assert first[2].count("warning[graph-cut]") == 1 and "on: ranks 0, 1" in first[2]
    assert "graph-cut" not in second[2] and not [*folders[1].glob("*.json")]
    assert "ChildFailedError" not in first[2] + second[2]
    assert_all_ended(tmp_path)


def test_accelerate_launch(tmp_path):
    write(tmp_path, setup=ACCELERATE)
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2"
    launch += f" --main_process_ip 127.0.0.1 --main_process_port {free_port()}"
    job = start(tmp_path, *launch.split(), *CHECK, "train.py", ACCELERATE_USE_CPU="1")
    status, stdout, stderr = finish(job)
    assert (status, stdout) == (0, WRAPPED * 2), stderr
    assert (result(tmp_path)["world_size"], found(tmp_path)) == (2, [])
    assert stderr.count("no gradient faults found") == 1


def test_a_rank_killed_in_mid_step_leaves_the_evidence_of_the_other(tmp_path):
    event = "if step == 2 and rank == 0: open('killed', 'w'); os.kill(os.getpid(), signal.SIGKILL)"
    line = write(tmp_path, setup=ACCELERATE, cut="True", event=event)
    status, stdout, stderr = finish(start(tmp_path, *TWO, "--save", "t.json", "train.py"))
    assert time.time() - (tmp_path / "killed").stat().st_mtime < 30
    assert (status, stdout) == (3, WRAPPED * 2), stderr
    assert "on rank 0, the script was killed by SIGKILL" in words(stderr)
    assert (
        "on rank 0, the script was killed by SIGKILL"
        in gradlab.load(tmp_path / "t.json")._repr_html_()
    )
    assert f"rank 1 at train.py:{line}" in stderr and "by peer" not in stderr
    assert found(tmp_path) == [("graph-cut", "train.py", [1])]
    keys = "steps", "world_size", "failed_ranks", "missing_ranks"
    assert [result(tmp_path)[key] for key in keys] == [2, 2, [0], [0]]
    assert_all_ended(tmp_path)


def test_the_error_shown_is_that_of_the_rank_that_raised(tmp_path):
    write(tmp_path, event="if step == 1 and rank == 1: raise ValueError('a bad batch')")
    first, second = map(finish, by_hand(tmp_path, "train.py"))
    assert first[:2] == second[:2] == (3, WRAPPED), first[2] + second[2]
    assert re.search(r"(?s)On rank 1:\nTraceback.*ValueError: a bad batch", first[2])
    assert "by peer" not in first[2] and "Traceback" not in second[2]
    assert (result(tmp_path)["world_size"], result(tmp_path)["failed_ranks"]) == (2, [1])
    assert_all_ended(tmp_path)


def test_a_rank_that_leaves_the_loop_early_is_named(tmp_path):
    line = write(tmp_path, event="if step == 1 and rank == 1: break")
    status, stdout, stderr = finish(start(tmp_path, *TWO, "train.py"))
    assert (status, stdout, result(tmp_path)["world_size"]) == (3, WRAPPED * 2, 2), stderr
    assert "rank 1 left the script while rank 0 still waited" in words(stderr)
    assert f"rank 0 at train.py:{line}" in stderr and "by peer" not in stderr


@pytest.mark.parametrize("seed", ["0", "int(os.environ['RANK'])"])
def test_an_accelerator_that_ignores_the_group_is_named(seed, tmp_path):
    (tmp_path / "train.py").write_text(f"""\
import os, torch
from accelerate import Accelerator
os.environ["CUDA_VISIBLE_DEVICES"] = ""
accelerator = Accelerator()
torch.manual_seed({seed})
model = torch.nn.Linear(2, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
print(torch.distributed.get_world_size(), accelerator.num_processes, type(model).__name__)
for _ in range(4):
    optimizer.zero_grad()
    accelerator.backward(model(torch.randn(2)).square().sum())
    optimizer.step()
""")
    status, stdout, stderr = finish(start(tmp_path, *TWO, "train.py"))
    assert stdout == "2 1 Linear\n" * 2
    assert "Accelerator(cpu=True)" in stderr
    # With one seed the ranks only repeat each other's work, and their gradients are right.
    rules = [finding["rule"] for finding in result(tmp_path)["findings"]]
    assert (status, rules) == ((0, ["duplicate-data"]) if seed == "0" else (1, ["rank-desync"]))


def test_ranks_that_form_no_group_are_told_so(tmp_path):
    source = "import torch\ntorch.nn.Linear(2, 1)(torch.ones(2)).backward()\n"
    (tmp_path / "train.py").write_text(source)
    _, _, stderr = finish(start(tmp_path, *TWO, "train.py"))
    assert "never formed a process group" in words(stderr)
    assert (result(tmp_path)["world_size"], result(tmp_path)["processes"]) == (1, 2)


def test_a_survivor_stuck_in_native_code_hands_in_its_trace_and_is_killed(tmp_path):
    stuck = (
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); ctypes.CDLL(None).sleep(99)"
    )
    (tmp_path / "train.py").write_text(f"{BARE}if rank: 1 / 0\n{stuck}\n")
    status, _, stderr = finish(start(tmp_path, *TWO, "train.py"))
    assert status == 3
    assert "ZeroDivisionError" in stderr and "rank 0 at train.py:5" in stderr
    assert result(tmp_path)["missing_ranks"] == []
    assert_all_ended(tmp_path)


def test_an_abort_on_the_way_out_does_not_hide_the_error(tmp_path):
    source = f"{BARE}import atexit; atexit.register(os.kill, os.getpid(), signal.SIGKILL); 1 / 0\n"
    (tmp_path / "train.py").write_text(source)
    status, _, stderr = finish(start(tmp_path, *TWO, "train.py"))
    assert (status, stderr.count("Traceback")) == (3, 1)
    assert "on ranks 0, 1, the script raised ZeroDivisionError" in words(stderr)
    assert re.findall(r'File ".*?([^/]+)"', stderr) == ["train.py"]  # no frame of gradlab's


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_stderr_is_live_and_stopping_gradlab_stops_the_ranks(tmp_path, name):
    (tmp_path / "train.py").write_text(f"{BARE}os.write(2, b'live\\n'); time.sleep(99)\n")
    job = start(tmp_path, *TWO, "train.py")
    assert [job.stderr.readline(), job.stderr.readline()] == ["live\n"] * 2
    job.send_signal(getattr(signal, name))
    status, _, stderr = finish(job)
    if name == "SIGTERM":
        assert status == 143 and "ranks 0, 1 at train.py:4" in stderr
    assert_all_ended(tmp_path)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_launched_rank_that_vanishes_is_reported_by_the_other(tmp_path, victim):
    (tmp_path / "train.py").write_text(f"{BARE}time.sleep(99)\n")
    ranks = by_hand(tmp_path, "train.py")
    wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
    ranks[victim].kill()
    status, _, stderr = list(map(finish, ranks))[1 - victim]
    assert status == 3
    assert f"on rank {victim}, gradlab's process was killed or cut off" in words(stderr)
    assert_all_ended(tmp_path)


@pytest.mark.parametrize("receiver", [0, 1])
def test_a_signal_to_one_launched_rank_stops_all_with_one_report(tmp_path, receiver):
    (tmp_path / "train.py").write_text(f"{BARE}os.write(1, b'up\\n'); time.sleep(99)\n")
    ranks = by_hand(tmp_path, "train.py")
    assert [rank.stdout.readline() for rank in ranks] == ["up\n"] * 2
    ranks[receiver].terminate()
    first, second = map(finish, ranks)
    assert first[0] == second[0] == 143
    assert "ranks 0, 1 at train.py:4" in first[2] and second[2] == ""
    assert_all_ended(tmp_path)


def test_processes_is_refused_under_a_launcher(tmp_path):
    status, _, stderr = finish(start(tmp_path, *TWO, "train.py", RANK="0", WORLD_SIZE="2"))
    assert status == 2 and "leave out --processes" in stderr


@pytest.mark.parametrize("processes", [1, 2])
def test_accelerates_own_sync_tests_still_pass(tmp_path, processes):
    script = Path(find_spec("accelerate").origin).parent / "test_utils/scripts/test_sync.py"
    # On unseeded data it fails once in a thousand runs by itself, when a gradient nearly cancels.
    seeded = script.read_text().replace("RegressionDataset(", "RegressionDataset(seed=0, ")
    (tmp_path / "sync.py").write_text(seeded)
    options = ["--processes", str(processes), "sync.py"]
    _, stdout, stderr = finish(start(tmp_path, *CHECK, *options, ACCELERATE_USE_CPU="1"))
    assert (result(tmp_path)["ended"], result(tmp_path)["world_size"]) == ("finished", processes)
    assert ("Test Distributed `no_sync`" in stdout) == (processes == 2)
    assert "a fault of its own" not in words(stderr)


def test_a_broken_download_is_not_taken_for_a_lost_peer():
    own = "ConnectionResetError: [Errno 104] Connection reset by peer"
    lost = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
    endings = [Ending("failed", "raised", traceback=text) for text in (lost, own)]
    cause = blame([Outcome(rank, ending) for rank, ending in enumerate(endings)], None)
    assert (cause.culprits, cause.ending.traceback) == ((1,), f"On rank 1:\n{own}")


def test_rank_names():
    assert rank_names([3]) == "rank 3"
    assert rank_names([9, 0, 2, 1, 5, 6]) == "ranks 0-2, 5, 6, 9"
