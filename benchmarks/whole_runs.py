"""The CPU time of a whole training loop, traced steps included, over the unwatched loop's.

Each variant runs once, for the longest length. A shorter length is the start of that run, which
goes the same way however long the run will be. The ratios leave out the very first step, which
loads much of torch: what watching adds to it, and the report after the run, are given in seconds.
Exits 1 if a target is missed. `diff` has no targets here: see diff.py.
"""

import argparse
import itertools
import sys

from targets import Targets
from turns import DIFF, PYTEST, Run, Variant, check, take_turns
from workloads import WORKLOADS

DEFAULT = ["lora", "bert", "vit", "cell", "pinn", "gan", "experts", "rollouts"]
# The lengths to run, each with its target.
USUAL_TARGETS = {20: 2, 500: 1.1}
OWN_TARGETS = {
    "pinn": {20: 2, 500: 1.2},
    "experts": {200: 1.5},
    "rollouts": {3: 3},
    "small_transformer": {20: 2, 600: 1.05},
    "cnn": {20: 2, 1000: 1.1},
}
INTERFACES = {
    "control": {},  # a second unwatched run, which shows the noise
    "check": {"command": check()},
    "watch": {"watcher": "watch"},
    "pytest": {"command": PYTEST},
    "diff": {"command": DIFF},
}
HELD_TO_TARGETS = ("check", "watch", "pytest")
STEPS_A_TURN = 5


def ends_of_turns(lengths: list[int]) -> list[int]:
    """The timed steps after which a turn ends. Even a very short run gets several turns."""
    longest = max(lengths)
    stride = STEPS_A_TURN if longest >= 2 * STEPS_A_TURN else 1
    return sorted({*range(0, longest, stride), *lengths})


def measure(name: str, interfaces: list[str], lengths: list[int] | None, targets: Targets) -> None:
    limits = OWN_TARGETS.get(name, USUAL_TARGETS)
    lengths = sorted(lengths or limits)
    ends = ends_of_turns(lengths)
    turns = [1, *(end - start for start, end in itertools.pairwise(ends))]
    variants = {label: Variant(name, **INTERFACES[label]) for label in interfaces}
    runs = take_turns({"unwatched": Variant(name), **variants}, turns)
    targets.all_succeeded(runs)
    plain = runs.pop("unwatched")
    if plain.failure:
        return

    def seconds(run: Run, length: int) -> float:
        return sum(run.seconds[1 : ends.index(length) + 1])

    print(f"{name}: {1000 * seconds(plain, lengths[-1]) / lengths[-1]:.3g} ms a step unwatched")
    for label, run in runs.items():
        if len(run.seconds) < len(turns):
            continue
        cells = [f"  {label:8}"]
        for length in lengths:
            target = limits.get(length) if label in HELD_TO_TARGETS else None
            verdict = targets.verdict(seconds(run, length) / seconds(plain, length), target)
            cells.append(f"{length} steps {verdict:29}")
        cells.append(f"first step {run.seconds[0] - plain.seconds[0]:+.2f} s,")
        cells.append(f"report {run.after - plain.after:+.2f} s")
        print(*cells, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=DEFAULT,
        help=f"of {', '.join(WORKLOADS)} (default: {' '.join(DEFAULT)})",
    )
    parser.add_argument(
        "--through",
        nargs="+",
        choices=INTERFACES,
        default=["control", "check"],
        help="default: control check",
    )
    parser.add_argument("--steps", nargs="+", type=int, help="default: 20 500, for most workloads")
    args = parser.parse_args()
    for name in args.workloads:
        if name not in WORKLOADS:
            parser.error(f"no workload is called {name}: choose from {', '.join(WORKLOADS)}")
    if args.steps and min(args.steps) < 1:
        parser.error("--steps must be at least 1")
    targets = Targets()
    for name in args.workloads:
        measure(name, args.through, args.steps, targets)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
