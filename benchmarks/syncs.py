"""The host syncs that watching adds, counted on the tests' stand-in device.

Each count is an average over the steps of a run. Exits 1 if a target is missed.
"""

import argparse
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import torch
from accelerator import SIZES
from targets import Targets
from workloads import WORKLOADS

import gradlab

ARGUMENTS = {"mlp": (), **{name: arguments for name, (_, arguments) in SIZES["tiny"].items()}}
TRACED_STEPS = 10
LONG_RUN_TARGET, TRACED_TARGET = 0.25, 10

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "devices"))
fakegpu = import_module("fakegpu")


def syncs_a_step(name: str, steps: int, watched: bool, deep: bool = False) -> float:
    torch.manual_seed(0)
    with torch.device("fake"):
        work = WORKLOADS[name](*ARGUMENTS[name])
    before = fakegpu.state.syncs
    with gradlab.watch(deep=deep) if watched else nullcontext():
        for _ in range(steps):
            work.step()
    return (fakegpu.state.syncs - before) / steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="of the long run")
    steps, targets = parser.parse_args().steps, Targets()
    for name in ARGUMENTS:
        plain = syncs_a_step(name, TRACED_STEPS, watched=False)
        long_run = syncs_a_step(name, steps, watched=True) - plain
        traced = syncs_a_step(name, TRACED_STEPS, watched=True, deep=True) - plain
        print(f"{name}: syncs added to a step")
        targets.show(f"{steps} steps, traced ones included", long_run, LONG_RUN_TARGET, unit=" ")
        targets.show("traced steps", traced, TRACED_TARGET, unit=" ")
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
