"""The command: saved traces, scripts, ranks and exit codes."""

import json
from pathlib import Path

import pytest
import torch

import gradlab
from gradlab._cli.main import main

SAMPLES = Path(__file__).parents[1] / "samples"
SHARDED = """
import os, sys
import torch
import torch.distributed as dist

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
rank, ranks = int(os.environ.get("RANK", 0)), int(sys.argv[1])
assert ("RANK" in os.environ) == (ranks > 1)
if ranks > 1:
    from torch.distributed.fsdp import FSDPModule, fully_shard

    dist.init_process_group("gloo")
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    assert dist.get_world_size() == 2 and isinstance(model, FSDPModule)
optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
while True:
    optimizer.zero_grad()
    model(torch.randn(8, 4)[rank::ranks]).sub(1).square().mean().backward()
    optimizer.step()
"""
OWN_HEADS = """
import sys, torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
trunk = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
assert dist.get_world_size() == 2 and type(trunk).__name__ == "DistributedDataParallel"
head, sign = torch.nn.Linear(4, 1, bias=False), float(sys.argv[1]) ** dist.get_rank()
optimizer = torch.optim.SGD([*trunk.parameters(), *head.parameters()], lr=0.1)
for x in torch.randn(2, 8, 4) + dist.get_rank():
    optimizer.zero_grad()
    features = trunk(x)
    own = sign * head(features.detach()).square().mean()
    (features.square().mean() + own).backward()
    optimizer.step()
dist.destroy_process_group()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def diff(*words):
    status = main(["diff", "--json", "result.json", *words])
    return status, json.loads(Path("result.json").read_text())


def save(path, steps, odd_step=None, factor=1, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with gradlab.watch(**options) as trace:
        for step in range(steps):
            optimizer.zero_grad()
            x = torch.randn(8, 4)
            x[0] *= 1 - 0.5 * (step == odd_step)
            (factor * (model(x) - x[:, :1].abs()).square().mean()).backward()
            optimizer.step()
    trace.save(path)
    return path


@pytest.mark.parametrize(("steps", "odd_step"), [(200, 157), (600, 401)])
def test_long_traces_show_where_they_part(steps, odd_step, capsys):
    status, result = diff(save("a.json", steps), save("b.json", steps, odd_step))
    assert (status, result["verdict"]) == (1, "different")
    last = result["last_step"] or result["step"]
    assert result["step"] <= odd_step <= last < result["step"] + steps / 128
    assert f"`gradlab diff --steps {last + 1}`" in capsys.readouterr().err
    assert len(json.loads(Path("a.json").read_text())["trace"]["fingerprint"]) <= 256
    status, result = diff("--steps", "100", "a.json", "b.json")
    assert (status, result["verdict"]) == (0, "identical")


def test_the_depth_of_tracing_makes_no_difference():
    status, result = diff(save("a.json", 120), save("b.json", 120, deep=range(40, 50)))
    assert (status, result["verdict"], result["steps"]) == (0, "identical", 120)


def test_traces_show_a_factor():
    status, result = diff(save("a.json", 2), save("b.json", 2, factor=3))
    assert (status, result["verdict"], result["factor"]) == (1, "scaled", pytest.approx(3))


def test_a_trace_of_format_1_says_what_it_lacks():
    status, result = diff(*[str(SAMPLES / "format-1.json")] * 2)
    assert (status, result["verdict"]) == (0, "identical")
    assert any("format 1" in note for note in result["not_checked"])


@pytest.mark.parametrize(
    ("b", "said"),
    [
        ("missing.py", "B: "),
        ("missing.json", "B: cannot read missing.json"),
        ("damaged.json", "damaged"),
        ("'open.py", "No closing quotation"),
        ("--save t.json a.py", "--save is for the report"),
    ],
)
def test_wrong_usage_is_told_before_anything_runs(b, said, capsys):
    Path("a.py").write_text("open('ran', 'w')")
    Path("damaged.json").write_text("{")
    assert main(["diff", "a.py", b]) == 2
    assert said in capsys.readouterr().err and not Path("ran").exists()


@pytest.mark.slow
def test_a_script_that_fails_or_does_not_train(capsys):
    Path("fails.py").write_text("raise KeyError('no data')")
    Path("idle.py").write_text("")
    assert main(["diff", "fails.py", "idle.py"]) == 3
    assert "KeyError: 'no data'" in capsys.readouterr().err
    assert main(["diff", "idle.py", "idle.py"]) == 2
    assert "A made no training step" in capsys.readouterr().err


@pytest.mark.slow
def test_case_c_differs_from_case_b_by_its_detach():
    assert main(["copy", "case-b", "b"]) == main(["copy", "case-c", "c"]) == 0
    status, result = diff("--html", "diff.html", "b/case_b.py", "c/case_c.py")
    assert (status, result["verdict"], result["stage"]) == (1, "different", "backward")
    assert "output.detach()" in Path(result["file"]).read_text().splitlines()[result["line"] - 1]
    assert "only B cuts the graph" in Path("diff.html").read_text("utf-8")


def test_traces_in_half_precision_are_inconclusive(capsys):
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        halved = save("b.json", 2)
    status, result = diff(save("a.json", 2), halved)
    assert (status, result["verdict"]) == (2, "inconclusive")
    assert "float32 would tell, but a saved trace cannot run again" in result["evidence"]
    assert diff(halved, halved)[0] == 0


@pytest.mark.ranks
def test_a_fault_on_the_second_rank_alone():
    Path("train.py").write_text(OWN_HEADS)
    status, result = diff("--processes 2 train.py 1", "--processes 2 train.py -1")
    assert (status, result["verdict"], result["parameters"]) == (1, "different", ["head.weight"])
    assert "on rank 1" in result["message"] and result["line"] == 14


@pytest.mark.ranks
def test_shards_on_two_ranks_match_one_process():
    Path("train.py").write_text(SHARDED)
    status, result = diff("--steps", "203", "train.py 1", "--processes 2 train.py 2")
    assert (status, result["verdict"], result["steps"]) == (0, "rounding", 203)
    assert result["not_checked"] == [
        "from step 200 on, each parameter by itself: only their sums were compared"
    ]
