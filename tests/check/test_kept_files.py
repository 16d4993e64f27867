"""No file is lost to a run that gradlab adds or cuts short."""

import contextlib
import json
import os
import signal
import stat
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from gradlab._launch import writes
from gradlab._launch.backups import Backups, HeldBack
from gradlab._launch.writes import WriteWatcher
from gradlab._support.files import write_atomically

GRADLAB = [sys.executable, "-m", "gradlab"]
HEAD = """\
import atexit, os, pathlib, shutil, sqlite3, subprocess, sys, time
from os import replace
import numpy, torch
from safetensors.torch import save_file

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
done = 0


def train(steps=30, power=2.0, each=lambda: None):
    global done
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.randn(8, 4)) - 1).abs().pow(power).mean().backward()
        optimizer.step()
        done += 1
        each()

"""
# By the file or folder that each one changes.
WAYS = {
    "open.txt": "open('open.txt', 'w').write(str(done))",
    "path.txt": "pathlib.Path('path.txt').write_text(str(done))",
    "edited.txt": "open('edited.txt', 'r+').write(str(done))",
    "torch.pt": "torch.save({'done': done}, 'torch.pt')",
    "script.pt": "torch.jit.save(torch.jit.script(model), 'script.pt')",
    "model.safetensors": "save_file(model.state_dict(), 'model.safetensors')",
    "array.npy": "numpy.save('array.npy', done)",
    "renamed.pt": "torch.save(done, draft := str(os.getpid())); replace(draft, 'renamed.pt')",
    "copied.txt": "shutil.copy(__file__, 'copied.txt')",
    "removed.txt": "pathlib.Path('removed.txt').unlink(missing_ok=True)",
    "tree/inner/old.txt": "shutil.rmtree('tree', ignore_errors=True)",
    "shell.txt": "os.system(f'echo {done} > shell.txt')",
    "gone/old.txt": "subprocess.run(['rm', '-rf', 'gone'])",
}
SAVE = "def save():\n" + "".join(f"    {way}\n" for way in WAYS.values())
SAVE += "    open('new.txt', 'w').write(str(done))\n    open('log.txt', 'a').write('+')\n"
WAYS_OUT = {
    "finally": "try:\n    train()\nfinally:\n    save()\n",
    "except": "try:\n    train()\nexcept:\n    save()\n",
    "atexit": "atexit.register(save)\ntrain()\n",
    "os._exit": "try:\n    train()\nfinally:\n    save()\n    os._exit(0)\n",
}


@pytest.fixture
def project(tmp_path):
    """With the files of a finished run, and a temporary folder of its own beside it."""
    folder = tmp_path / "project"
    for name in (*WAYS, "log.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("finished")
        (folder / name).chmod(0o600)
    (folder / "tree").chmod(0o700)
    (tmp_path / "tmp").mkdir()
    return folder


def state(folder):
    found = {str(path.relative_to(folder)): path for path in folder.rglob("*")}
    return {
        name: (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for name, path in found.items()
        if name != "out.json"
    }


def start(project, source, *words):
    (project / "train.py").write_text(HEAD + source)
    env = os.environ | {"TMPDIR": str(project.with_name("tmp"))}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    before, handler = state(project), signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([*GRADLAB, *words], cwd=project, env=env, text=True, **pipes)
    signal.signal(signal.SIGINT, handler)  # a background job ignores it, and so would its child
    return before, process


def finish(project, process):
    _, stderr = process.communicate(timeout=120)
    assert not [*project.parent.rglob(".gradlab-backups-*")], stderr
    return stderr


@pytest.mark.slow
@pytest.mark.parametrize(("way_out", "ranks"), [*((way, 1) for way in WAYS_OUT), ("finally", 2)])
def test_the_way_out_of_a_stopped_script_replaces_nothing(project, way_out, ranks):
    options = "--steps", "5", "--json", "out.json", "--processes", str(ranks)
    before, process = start(project, SAVE + WAYS_OUT[way_out], "check", *options, "train.py")
    stderr = finish(project, process)
    after, result = state(project), json.loads((project / "out.json").read_text())
    assert (process.returncode, result["ended"], result["processes"]) == (0, "limit", ranks), stderr
    assert after.pop("new.txt")[1] == b"4"
    assert after.pop("log.txt")[1] == before.pop("log.txt")[1] + b"+" * ranks
    assert after == before
    assert result["held_back"] == sorted(WAYS) and "held back" in stderr


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "expected"), [(5, "finished"), (99, "30")])
def test_an_earlier_save_stands_only_if_the_run_is_not_cut_short(project, steps, expected):
    source = (
        f"def save():\n    {WAYS['path.txt']}\n    assert open('path.txt').read() == str(done)\n"
    )
    words = "check", "--steps", str(steps), "--save", "out.json", "train.py"
    (project / "out.json").touch()
    _, process = start(project, source + "train(each=save)", *words)
    stderr = finish(project, process)
    assert (process.returncode, (project / "path.txt").read_text()) == (0, expected), stderr
    assert ("held back" in stderr) == (steps == 5)
    assert json.loads((project / "out.json").read_text())["trace"]["steps"] == min(steps, 30)


@pytest.mark.slow
@pytest.mark.parametrize("then", ["pass", "os.kill(os.getpid(), 9)"])
def test_sigterm_costs_no_file_as_it_costs_none_in_plain_python(project, then):
    source = f"try:\n    train(3)\n    os.kill(os.getpid(), 15)\nfinally:\n    save()\n    {then}\n"
    before, process = start(project, SAVE + source, "check", "train.py")
    finish(project, process)
    assert process.returncode in (143, -9)
    assert {name: state(project)[name] for name in WAYS} == {name: before[name] for name in WAYS}


@pytest.mark.slow
def test_what_a_stopped_script_saves_after_the_report_is_refused(project):
    source = "class Saver:\n    def __del__(self, save=torch.save):\n        save(1, 'torch.pt')\n"
    source += "saver = Saver()\ntrain()\n"
    before, process = start(project, source, "check", "--steps", "2", "train.py")
    finish(project, process)
    assert state(project) == before


DIFFED = (
    SAVE
    + """
stamp = f'run-{time.time_ns()}'
os.mkdir(stamp)
with sqlite3.connect('runs.db') as runs:
    runs.execute('create table if not exists runs (name)')
    runs.execute('insert into runs values (?)', [stamp])
again = len([*pathlib.Path().glob('run-*')]) > 2
try:
    train(power=float(sys.argv[1]))
finally:
    save()
    if not again:
        shutil.copytree('.', f'../after-{sys.argv[1]}')
    elif len(sys.argv) > 2:
        print('again', flush=True)
        time.sleep(60)
"""
)


@pytest.mark.slow
@pytest.mark.parametrize("interrupt", [None, signal.SIGINT, signal.SIGKILL])
def test_after_diff_every_file_is_as_the_two_runs_left_it(project, interrupt):
    waits = " waits" if interrupt else ""
    _, process = start(project, DIFFED, "diff", f"train.py 2{waits}", "train.py 2.01")
    if interrupt:
        assert process.stdout.readline() == "again\n"
        process.send_signal(interrupt)
    assert "running A again" in finish(project, process)
    assert process.returncode == {None: 1, signal.SIGINT: 130, signal.SIGKILL: -9}[interrupt]
    assert state(project) == state(project.with_name("after-2.01"))


@pytest.fixture
def watcher(project, monkeypatch):
    monkeypatch.chdir(project)
    time.sleep(0.02)  # a file's time is coarser than the clock
    watcher = WriteWatcher(Backups.new(), [])
    watcher.script_stopped()
    yield watcher
    watcher.close()


def test_a_rotation_links_and_a_swapped_folder_are_undone(project, watcher):
    watcher.close()
    os.symlink("torch.pt", "latest")
    os.link("path.txt", "twin.txt")
    os.utime("latest", (0, 0), follow_symlinks=False)
    before = state(project)
    watcher.start()
    os.replace("torch.pt", "open.txt")
    Path("open.txt").write_text("through the moved file")
    os.remove("latest")
    os.symlink("open.txt", "latest")
    Path("path.txt").write_text("through one of two names")
    os.rename("tree", "trash")
    os.remove("trash/inner/old.txt")
    os.removedirs("trash/inner")
    Path("tree").write_text("no longer a folder")
    held = ["latest", "open.txt", "path.txt", "torch.pt", "tree/inner/old.txt"]
    assert watcher.settle() == HeldBack([str(project / name) for name in held])
    assert state(project) == before and os.readlink("latest") == "torch.pt"


def test_a_file_that_cannot_be_backed_up_is_not_replaced(project, watcher, monkeypatch):
    def full(*args, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("shutil.copy2", full)
    with pytest.raises(OSError, match=r"cannot back it up.*No space left.*open\.txt"):
        Path("open.txt").write_text("lost")
    assert watcher.settle() == HeldBack([]) and Path("open.txt").read_text() == "finished"


def test_backups_on_another_file_system_are_copies(project, watcher, monkeypatch):
    def elsewhere(source, target, **options):
        if ".gradlab-backups" in f"{source}{target}" and Path(target).is_relative_to(project):
            raise OSError(18, "Invalid cross-device link")
        rename(source, target)

    before, rename = state(project), os.replace
    monkeypatch.setattr(os, "link", lambda source, target: elsewhere(target, source))
    monkeypatch.setattr(os, "replace", elsewhere)
    os.remove("open.txt")
    assert watcher.settle() == HeldBack([str(project / "open.txt")]) and state(project) == before


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o755])
@pytest.mark.parametrize("through_a_link", [False, True])
def test_a_replaced_output_keeps_its_mode(tmp_path, mode, through_a_link):
    (file := tmp_path / "report.html").touch()
    file.chmod(mode)
    (link := tmp_path / "link.html").symlink_to(file)
    write_atomically(link if through_a_link else file, "new")
    assert (stat.S_IMODE(file.stat().st_mode), file.read_text()) == (mode, "new")


@pytest.mark.slow
def test_a_case_does_not_write_over_another_report(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    done = subprocess.run([*GRADLAB, "run", "case-a", "--out", tmp_path], capture_output=True)
    assert (done.returncode, (tmp_path / "report.html").read_text()) == (2, "mine")


@pytest.mark.parametrize(
    ("command", "changed"),
    [
        ("cp old.txt path.txt && cp -r tree copy", ["path.txt"]),
        ("cp old.txt gone; mv -f tree/inner moved", ["gone/old.txt", "tree/inner/old.txt"]),
        ("echo | tee open.txt >> log.txt; rm *.npy", ["array.npy", "open.txt"]),
    ],
)
def test_a_shell_command_has_only_its_targets_backed_up(project, command, changed, monkeypatch):
    monkeypatch.chdir(project)
    Path("old.txt").write_text("other")
    time.sleep(0.02)
    watcher = WriteWatcher(backups := Backups.new(), [])
    with contextlib.closing(watcher):
        watcher.start()
        subprocess.run(["sh", "-c", command], check=True)
        kept = [path.name for path in backups.folder.rglob("*") if path.is_file()]
        watcher.script_stopped()
        assert watcher.settle() == HeldBack([str(project / name) for name in changed])
    assert sorted(kept) == sorted(Path(name).name for name in changed)


def test_another_machines_clock_does_not_make_a_file_the_runs_own(project, watcher, monkeypatch):
    monkeypatch.setattr(writes, "_local_device", lambda: None)
    watcher.close()
    Path("open.txt").write_text("stamped by a server that is ahead")
    watcher.start()
    Path("open.txt").write_text("lost")
    assert watcher.settle() == HeldBack([str(project / "open.txt")])


@pytest.mark.parametrize("first", [0, 1])
def test_ranks_with_backups_of_their_own_end_with_the_original(project, first, monkeypatch):
    monkeypatch.chdir(project)
    file, ranks = project / "open.txt", [Backups.new(), replace(Backups.new(), oldest_wins=True)]
    for rank in (first, 1 - first):
        ranks[rank].keep(file, in_place=True)
        time.sleep(0.02)
        file.write_text(f"by rank {rank}")
    for backups in ranks:
        backups.settle(stopped=True)
    assert file.read_text() == "finished"


def test_putting_a_file_back_spares_another_that_was_linked_in_its_place(project, watcher):
    watcher.close()
    Path("torch.pt").write_text("the best")
    before = state(project)
    watcher.start()
    os.remove("open.txt")
    os.link("torch.pt", "open.txt")
    assert watcher.settle() == HeldBack([str(project / "open.txt")]) and state(project) == before


@pytest.mark.slow
def test_a_file_that_is_named_like_a_ranks_output_is_kept_too(project):
    (project / "out.rank1.json").write_text("finished")
    source = "train(each=lambda: open('out.rank1.json', 'w').write(str(done)))\n"
    _, process = start(project, source, "check", "--steps", "3", "--json", "out.json", "train.py")
    finish(project, process)
    assert (project / "out.rank1.json").read_text() == "finished"
