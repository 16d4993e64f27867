"""What the replay adds to a watch: its time in plain steps, and its peak memory on distilgpt2.

The time is that of a fresh watch's first steps, less the same with `replay=False`. So it includes
recording the calls. Exits 1 if a target is missed.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from targets import Targets
from turns import Variant, check, take_turns
from workloads import WORKLOADS

import gradlab

DEFAULT = "lora bert vit cell pinn gan t5 checkpointed_gpt2 residual_cnn cnn small_transformer mlp"
STEPS = 5  # the recording has ended by then


def timed(step: Callable[[], None], context: AbstractContextManager[Any]) -> tuple[float, Any]:
    with context as trace:
        start = time.process_time()
        for _ in range(STEPS):
            step()
        return time.process_time() - start, trace


def measure(name: str, repeats: int, targets: Targets) -> None:
    torch.manual_seed(0)
    step, ratios = WORKLOADS[name]().step, []
    for _ in range(repeats + 1):  # the first round warms up
        plain, _ = timed(step, nullcontext())
        without, _ = timed(step, gradlab.watch(replay=False))
        watched, trace = timed(step, gradlab.watch())
        ratios.append((watched - without) / (plain / STEPS))
    replays = trace._record.replays
    kinds = len({replay.site for replay in replays})
    label = f"{name}, for each of {kinds} kinds" if kinds > 1 else name
    targets.show(label, statistics.median(ratios[1:]) / kinds, 10, " steps")
    for problem in {replay.problem for replay in replays if replay.problem}:
        print(f"    not replayed, as {problem}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT.split())
    parser.add_argument("--repeats", type=int, default=7)
    args, targets = parser.parse_args(), Targets()
    torch.set_num_threads(1)
    for name in args.workloads:
        measure(name, args.repeats, targets)
    commands = {"on": check(), "off": check("--no-replay")}
    runs = take_turns({key: Variant("distilgpt2", command=c) for key, c in commands.items()}, [4])
    if targets.all_succeeded(runs):
        ratio = runs["on"].peak_memory / runs["off"].peak_memory
        targets.show("peak memory on distilgpt2, over --no-replay", ratio, 1.1)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
