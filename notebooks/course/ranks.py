"""Lesson 7's two ranks: reads what they printed, and launches a learner's script for its check.

Run as a script, this file is that launcher. Where it can fork, the ranks share one import of
torch, which takes half the time of `gradlab check --processes 2`.
"""

import json
import os
import re
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

RANKS, PATIENCE_SECONDS = 2, 60


def printed_weights(output: object) -> dict[str, list[float]]:
    """The weights in the output of lesson07_ranks.py, by model and rank."""
    curves: dict[str, list[float]] = {}
    for name, values in re.findall(r"^step \d+ +(\w+) .* weight \[(.*)\]", str(output), re.M):
        for rank, value in enumerate(values.split(",")):
            curves.setdefault(f"{name}, rank {rank}", []).append(float(value))
    if not curves:
        raise ValueError("the launch printed no weights; its output says why")
    return curves


def launch(script: str) -> list[dict[str, Any]]:
    """Each rank's world size, wrapper, step gradients and weights. RuntimeError if one fails."""
    with tempfile.TemporaryDirectory() as folder:
        # -P keeps this folder off sys.path, where its modules could shadow a library's.
        command = [sys.executable, "-P", __file__, script, folder]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        if done.returncode:
            # The first to fail is the cause: the other rank only loses its connection.
            errors = sorted(Path(folder).glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
            said = errors[0].read_text("utf-8") if errors else done.stderr
            raise RuntimeError(said.strip().rpartition("\n")[2] or "a rank was killed")
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(RANKS)]


def _rank(rank: int, script: str, folder: str) -> None:
    import torch.distributed as dist
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    seen: dict[str, Any] = {"grads": []}

    def before_step(optimizer: Any, *_: object) -> None:
        grad = optimizer.param_groups[0]["params"][0].grad
        seen["grads"].append(0.0 if grad is None else grad.sum().item())

    register_optimizer_step_pre_hook(before_step)
    try:
        variables = runpy.run_path(script, run_name="__main__")
        # Accelerate's count, not torch's: without cpu=True it forms a group, and then ignores it.
        model, seen["world_size"] = variables["model"], variables["accelerator"].num_processes
        seen |= {"wrapper": type(model).__name__, "weight": next(model.parameters()).sum().item()}
    except BaseException as error:
        said = traceback.format_exception_only(error)[-1].splitlines()[0]
        Path(folder, f"{rank}.error").write_text(said, "utf-8")
        raise SystemExit(1) from None
    Path(folder, f"{rank}.json").write_text(json.dumps(seen))
    if dist.is_initialized():
        dist.barrier()  # rank 0 holds the store, so it must not leave first


def _main(script: str, folder: str) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        WORLD_SIZE=str(RANKS),
        LOCAL_WORLD_SIZE=str(RANKS),
        OMP_NUM_THREADS="1",
        CUDA_VISIBLE_DEVICES="",  # the exercise is about CPU ranks
    )
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    from torch.multiprocessing import start_processes

    method = "fork" if sys.platform == "linux" else "spawn"
    if method == "fork":
        import_module("accelerate")
        import_module("torch._dynamo")  # which the first optimizer would import on each rank
    ranks = start_processes(_rank, (script, folder), RANKS, join=False, start_method=method)
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        while not ranks.join(timeout=1):
            if time.monotonic() > deadline:
                sys.exit(f"the ranks were still running after {PATIENCE_SECONDS} seconds")
    finally:
        for process in ranks.processes:
            process.kill()


if __name__ == "__main__":
    _main(*sys.argv[1:])
