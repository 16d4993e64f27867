"""`gradlab check` in front of a launcher, and as the tasks of a scheduler."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import gradlab
from gradlab._check.live import Autosave
from gradlab._check.report import report, report_ranks
from gradlab._check.request import Request
from gradlab._cli.main import main
from gradlab._launch import place
from gradlab._launch.command_line import launcher_command
from gradlab._launch.job import environments
from gradlab._launch.messages import Ending, Outcome
from gradlab._launch.supervisor import find_process, is_running
from gradlab._trace import storage

posix = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")

# Like torch.distributed.launch, without the seconds that torch takes to import. It hides its
# ranks' stderr, as `--redirects` does.
LAUNCHER = """\
import os, subprocess, sys
from gradlab._launch.job import environments
_, flag, restarts, module, *words = sys.argv
assert flag == "--module"
restarts = restarts.removeprefix("--max-restarts=")
for attempt in range(int(restarts) + 1):
    state = {"TORCHELASTIC_RESTART_COUNT": str(attempt), "TORCHELASTIC_MAX_RESTARTS": restarts}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", module, f"--local-rank={rank}", *words],
            env=env | state,
            stderr=subprocess.DEVNULL,
        )
        for rank, env in enumerate(environments(2))
    ]
    if not any([rank.wait() for rank in ranks]):
        sys.exit(0)
sys.exit("a rank failed")
"""
SAYS_PID = "import os, sys, time\nos.write(1, b'%d\\n' % os.getpid())\n"


@pytest.fixture
def environment(monkeypatch):
    """Sets variables, in an environment that no launcher or scheduler has touched."""
    for name in [*os.environ]:
        if name.startswith(("SLURM_", "MASTER_", "OMP", "PMI_", "RANK", "WORLD_", "ENVIRONMENT")):
            monkeypatch.delenv(name)
    return lambda text: [monkeypatch.setenv(*pair.split("=")) for pair in text.split()]


def check(folder, *words, **env):
    command = [sys.executable, "-m", "gradlab", "check", "--json", "out.json", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    env = os.environ | {"TMPDIR": str(folder)} | env
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, cwd=folder, env=env, **pipes)
    signal.signal(signal.SIGINT, handler)  # a background job ignores it, and so would its child
    return process


def launch(folder, source, *arguments, restarts=0):
    (folder / "train.py").write_text(source)
    (folder / "torchrun").write_text(f"#!{sys.executable}\n{LAUNCHER}")
    (folder / "torchrun").chmod(0o755)
    return check(folder, "./torchrun", f"--max-restarts={restarts}", "train.py", *arguments)


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=120)
    finally:
        process.kill()
    return process.returncode, stdout, " ".join(stderr.split())


def result(folder, name="out.json"):
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize(
    ("line", "options", "target"),
    [
        ("torchrun --standalone train.py --lr 3 b.py", "--standalone", "train.py --lr 3 b.py"),
        ("torchrun --nnodes 1 train -m big", "--nnodes 1", "train -m big"),
        ("torchrun --nnodes=1 train", "--nnodes=1", "train"),
        ("torchrun --nnodes 1 -m pkg.train a.py", "--nnodes 1", "-m pkg.train a.py"),
        ("torchrun -m --nnodes 1 --standalone timeit", "--nnodes 1 --standalone", "-m timeit"),
        ("accelerate launch --config_file a.yaml train.py", "--config_file a.yaml", "train.py"),
        ("python3 -u -m torch.distributed.launch train.py", "", "train.py"),
        ("-m torch.distributed.run train.py --no-python", "", "train.py --no-python"),
        ("/env/bin/deepspeed --num_gpus 2 --module train", "--num_gpus 2", "-m train"),
        ("torchrun --no-python bash run.sh", "--no-python bash run.sh", ""),
    ],
)
def test_the_script_is_found_among_a_launchers_arguments(line, options, target, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    command = launcher_command(line.split())
    assert (" ".join(command.options), " ".join(command.target)) == (options, target)


@pytest.mark.parametrize("line", ["train.py torchrun", "-m torchrun", "accelerate", "python a.py"])
def test_other_programs_are_no_launchers(line):
    assert launcher_command(line.split()) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "module", "parse"),
    [
        ("torchrun", "torch.distributed.run", lambda it, words: it.parse_args(words)),
        (
            "accelerate launch",
            "accelerate.commands.launch",
            lambda it, words: it.launch_command_parser().parse_args(words),
        ),
    ],
)
def test_a_launchers_own_parser_leaves_gradlabs_options_alone(name, module, parse, capsys):
    with pytest.raises(SystemExit):
        main(["check", "--help"])
    options = sorted({w for w in capsys.readouterr().out.split() if w.startswith("--")})
    command = launcher_command([*name.split(), "train.py"])
    words = command.with_gradlab(["check", *options])[len(command.start) :]
    args = parse(pytest.importorskip(module), words)
    assert "--steps" in options
    assert (args.module, args.training_script) == (True, "gradlab")
    assert args.training_script_args == ["check", *options, "train.py"]


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("torchrun --nnodes 1", "name a script for torchrun"),
        ("torchrun missing.py", "cannot read missing.py"),
        ("--processes 2 torchrun train.py", "leave out --processes"),
        ("--pdb accelerate launch train.py", "--pdb needs the terminal"),
        ("--json train.py torchrun train.py", "will not write over train.py"),
        ("./torchrun train.py", "cannot run ./torchrun"),
        ("srun python train.py", "srun -n 2 gradlab check"),
    ],
)
def test_wrong_usage_is_told_before_any_rank_starts(line, says, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    assert main(["check", *line.split()]) == 2
    assert says in capsys.readouterr().err


def test_diff_takes_no_launcher(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert main(["diff", "torchrun a.py", "b.py"]) == 2
    assert "use --processes, and no launcher" in capsys.readouterr().err


@posix
@pytest.mark.ranks
def test_the_report_and_its_exit_code_come_out_past_the_launcher(tmp_path):
    source = "import sys\nprint(*sys.argv[1:])\nassert sys.argv[1] == '--local-rank=0'\n"
    status, stdout, stderr = finish(launch(tmp_path, source, "--steps"))
    assert (status, result(tmp_path)["failed_ranks"]) == (3, [1]), stderr
    assert sorted(stdout.splitlines()) == ["--local-rank=0 --steps", "--local-rank=1 --steps"]
    assert stderr.count("Traceback") == 1 and "a rank failed" not in stderr
    assert not [*tmp_path.glob("gradlab-*")]


@posix
@pytest.mark.ranks
def test_a_launcher_still_restarts_a_script_that_failed(tmp_path):
    source = "import os\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'\n"
    status, _, stderr = finish(launch(tmp_path, source, restarts=1))
    assert (status, result(tmp_path)["ended"]) == (0, "finished"), stderr


@posix
@pytest.mark.ranks
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_stopping_gradlab_stops_the_launcher_and_its_ranks(tmp_path, name):
    job = launch(tmp_path, f"{SAYS_PID}time.sleep(99)\n")
    ranks = {find_process(int(job.stdout.readline())) for _ in range(2)}
    everyone = psutil.Process(job.pid).children(recursive=True)
    assert ranks < {*everyone}
    job.send_signal(getattr(signal, name))
    status, _, stderr = finish(job)
    if name == "SIGINT":
        assert status == 130 and "ranks 0, 1 at train.py:3" in stderr
    deadline = time.monotonic() + 20
    while any(map(is_running, everyone)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert result(tmp_path)["ended"] == "signal"
    assert not [*tmp_path.glob("gradlab-*")]


@pytest.mark.ranks
def test_slurms_tasks_give_one_report_and_keep_their_variables(tmp_path, environment):
    source = "import os\nprint('RANK' in os.environ)\nassert os.environ['SLURM_PROCID'] == '0'\n"
    (tmp_path / "train.py").write_text(source)
    environment(f"SLURM_NTASKS=2 SLURM_JOB_ID={os.getpid()} SLURM_STEP_ID=0 ENVIRONMENT=BATCH")
    first, second = map(finish, [check(tmp_path, "train.py", SLURM_PROCID=n) for n in "01"])
    assert (first[:2], second) == ((3, "False\n"), (3, "False\n", "")), first[2]
    assert (result(tmp_path)["processes"], result(tmp_path)["failed_ranks"]) == (2, [1])


@pytest.mark.ranks
def test_a_task_of_slurms_that_fails_in_no_group_lets_the_others_finish(tmp_path, environment):
    source = "import os, time\nassert os.environ['SLURM_PROCID'] == '0'\ntime.sleep(5)\nprint(1)\n"
    (tmp_path / "train.py").write_text(source)
    environment(f"SLURM_NTASKS=2 SLURM_JOB_ID={os.getpid()} SLURM_STEP_ID=1")
    first, _ = map(finish, [check(tmp_path, "train.py", SLURM_PROCID=n) for n in "01"])
    assert first[:2] == (3, "1\n"), first[2]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_PROCID=1 SLURM_NTASKS=4", (1, 4)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 ENVIRONMENT=BATCH", (0, 1)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=1", (0, 1)),
        ("SLURM_NTASKS=4", (0, 1)),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 RANK=5 WORLD_SIZE=8", (5, 8)),
        ("SLURM_PROCID=0 SLURM_NTASKS=2 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4", (3, 4)),
    ],
)
def test_the_innermost_launcher_says_which_rank_this_is(variables, expected, environment):
    environment(variables)
    assert place.rank_and_size() == expected


def test_an_interactive_shell_of_slurms_is_no_task(environment, monkeypatch):
    environment("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_PTY_PORT=4000")
    terminals = {os.getppid(): "/dev/pts/0"}
    monkeypatch.setattr(psutil.Process, "terminal", lambda process: terminals.get(process.pid))
    for task, size in ((os.getppid(), 1), (os.getpid(), 4)):  # a task inherits the other variables
        monkeypatch.setenv("SLURM_TASK_PID", str(task))
        assert place.rank_and_size() == (0, size)


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("gpu[03-05,09],big", "gpu03"), ("a,b[1-2]", "a"), ("r[1-2]n[7,9]", "r1n7"), ("a", None)],
)
def test_slurms_tasks_meet_on_the_first_node(nodes, host, environment):
    environment(f"SLURM_PROCID=1 SLURM_STEP_NODELIST={nodes} SLURM_JOB_NODELIST=x,y")
    assert place.meeting_address()[0] == (host or "127.0.0.1")


def test_local_ranks_look_like_torchruns_to_libraries(environment, monkeypatch):
    environment("SLURM_PROCID=0 SLURM_NTASKS=1")
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    env = environments(2)[1]
    assert [env[name] for name in ("OMP_NUM_THREADS", "GROUP_RANK", "LOCAL_RANK")] == [*"101"]
    monkeypatch.setattr(os, "environ", env)
    assert torch.distributed.is_torchelastic_launched()


@pytest.mark.parametrize("way", ["alone", "child", "cut off"])
def test_a_rank_that_reports_without_rank_0_writes_files_of_its_own(way, tmp_path, capsys):
    with gradlab.watch() as trace:
        torch.nn.Linear(2, 1)(torch.ones(2)).backward()
    record = trace._data
    record.rank, record.world_size = 1, 2
    request = Request((), "", (), tmp_path, json=tmp_path / "a.json", save=tmp_path / "t.json")
    own = Outcome(1, Ending(), result=storage.dumps(record).encode())
    if way == "alone":
        Autosave(request.save, print)(record, True)
        report(request, record, Ending())
    elif way == "child":
        with gradlab.watch() as idle:
            pass
        parent = Outcome(0, Ending(), result=storage.dumps(idle._data).encode(), children=(own,))
        report_ranks(request, [parent], 1, None)
    else:
        report_ranks(request, [Outcome(0, Ending("failed")), own], 2, None, rank=1)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.rank1.json", "t.rank1.json"]
    assert result(tmp_path, "a.rank1.json")["world_size"] == 2
    assert "a.rank1.json and t.rank1.json" in " ".join(capsys.readouterr().err.split())
