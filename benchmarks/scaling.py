"""How gradlab's cost grows with the run and the model, and how fast its commands start.

Exits 1 if a target is missed.
"""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial

import torch
import workloads
from workloads import Step, Workload, compare

import gradlab


def mlp(stack: ExitStack) -> Step:
    stack.enter_context(gradlab.watch())
    return workloads.mlp().step


def distilgpt2(watched: bool, stack: ExitStack) -> Step:
    if watched:
        stack.enter_context(gradlab.watch())
    return workloads.distilgpt2().step


def many_tensors(count: int, watched: bool, stack: ExitStack) -> Step:
    model = torch.nn.ParameterList(torch.randn(8) for _ in range(count))
    if watched:
        stack.enter_context(gradlab.watch())
    return Workload(model, lambda: torch.cat([*model]), lambda x: x.square().sum()).step


def added_time(count: int) -> float:
    variants = {str(w): (partial(many_tensors, count, w), 30) for w in (False, True)}
    plain, watched = compare(variants, rounds=20_000 // count + 41, steps=3).values()
    return plain.seconds * (watched.ratio - 1)


def start_up() -> dict[str, float]:
    commands = {name: ["-m", "gradlab", name] for name in ("--help", "list", "explain")}
    times: dict[str, list[float]] = {}
    for _ in range(7):
        for name, command in {**commands, "torch": ["-c", "import torch"]}.items():
            start = time.perf_counter()
            subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)
            times.setdefault(name, []).append(time.perf_counter() - start)
    medians = {name: statistics.median(values) for name, values in times.items()}
    return {name: medians[name] / medians["torch"] for name in commands}


def main() -> int:
    short, long = compare({str(n): (mlp, n) for n in (2_000, 20_000)}, rounds=1, steps=1).values()
    variants = {str(w): (partial(distilgpt2, w), 22) for w in (False, True)}
    plain, watched = compare(variants, rounds=1, steps=1).values()
    rows = [
        ("peak memory, distilgpt2 over unwatched", watched.peak_memory / plain.peak_memory, 1.05),
        ("peak memory, 20,000 steps over 2,000", long.peak_memory / short.peak_memory, 1.05),
        ("added time, 5,000 tensors over 500", added_time(5000) / added_time(500), 12),
        *((f"`gradlab {name}` over importing torch", r, 0.25) for name, r in start_up().items()),
    ]
    for label, ratio, target in rows:
        print(
            f"{label:42} {ratio:6.3f}x  target {target}: {'met' if ratio <= target else 'MISSED'}"
        )
    return int(any(ratio > target for _, ratio, target in rows))


if __name__ == "__main__":
    sys.exit(main())
