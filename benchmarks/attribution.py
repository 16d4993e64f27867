"""The cost of a step whose two losses are attributed, over a plain step.

Exits 1 if gradlab misses a target.
"""

import importlib.util
import sys
from contextlib import ExitStack
from functools import partial

import torch
import workloads
from workloads import Step, compare

import gradlab

WATCHED = "watch(attribute=True)"
TARGETS = {"shared trunk": 1.8, "nothing shared": 1.3}
PLANS = {"cnn": (4, 21), "transformer": (1, 15)}


def setup(workload: str, wiring: str, method: str, stack: ExitStack) -> Step:
    works = [getattr(workloads, workload)() for _ in range(1 + (wiring == "nothing shared"))]
    models = torch.nn.ModuleList(work.model for work in works)
    params = list(models.parameters())
    optimizer = torch.optim.Adam(params, lr=1e-6)
    if method == WATCHED:
        stack.enter_context(gradlab.watch(attribute=True, deep=True))

    def step() -> None:
        optimizer.zero_grad()
        outputs = [work.forward() for work in works]
        task, size = works[0].loss(outputs[0]), 0.1 * outputs[-1].abs().mean()
        if method == "gradlab.attribute":
            gradlab.attribute({"task": task, "size": size}, models)
        elif method == "autograd.grad loop":
            for loss in (task, size):
                grads = torch.autograd.grad(loss, params, retain_graph=True, allow_unused=True)
                torch._foreach_norm([grad for grad in grads if grad is not None])
        elif method == "torchjd":
            from torchjd.autojac import jac

            jac([task, size], params, retain_graph=True, parallel_chunk_size=1)
        (task + size).backward()
        optimizer.step()

    return step


def main() -> int:
    methods = ["plain", WATCHED, "gradlab.attribute", "autograd.grad loop"]
    methods += ["torchjd"] * bool(importlib.util.find_spec("torchjd"))
    missed = False
    for workload, (steps, rounds) in PLANS.items():
        for wiring, target in TARGETS.items():
            variants = {method: (partial(setup, workload, wiring, method), 3) for method in methods}
            results = compare(variants, rounds, steps)
            print(f"{workload}, {wiring} (target for {WATCHED}: {target}x)")
            for method in methods[1:]:
                print(f"  {method:22} {results[method].ratio:5.2f}x", flush=True)
            missed |= results[WATCHED].ratio > target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
