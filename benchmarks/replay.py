"""What the replay adds to a watch: its time in plain steps, and its peak memory on distilgpt2.

The time is that of a fresh watch's first steps, less the same with `replay=False`. So it includes
recording the calls. A 20-step check is timed as in whole_runs.py, which leaves out the first step,
and the replay's time is added to that. Exits 1 if a target is missed.
"""

import argparse
import gc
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

DEFAULT = "lora bert vit cell pinn gan t5 checkpointed_gpt2 residual_cnn cnn small_transformer"
TURNS = [1, 5, 5, 5, 5]
STEPS = 5  # the recording has ended by then


def timed(step: Callable[[], None], context: AbstractContextManager[Any]) -> tuple[float, Any]:
    gc.collect()  # or this watch would pay for freeing the last one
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
    cost = statistics.median(ratios[1:])
    print(name, *{f"(not replayed, as {r.problem})" for r in replays if r.problem})
    targets.show("the replay, for each kind of pass", cost / kinds, 10, " steps")
    ratio = statistics.median(short_check(name, targets) for _ in range(5))
    targets.show("a 20-step check, with the replay", ratio + cost / 20, 2.5)


def short_check(name: str, targets: Targets) -> float:
    runs = take_turns({"plain": Variant(name), "check": Variant(name, command=check())}, TURNS)
    targets.all_succeeded(runs)
    return sum(runs["check"].seconds[1:]) / sum(runs["plain"].seconds[1:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT.split())
    parser.add_argument("--repeats", type=int, default=15)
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
