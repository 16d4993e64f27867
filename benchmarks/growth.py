"""How the time that `gradlab check --html` adds grows with ten times as many of something.

The first figure is for the loop without its first step. The second adds that step and the report.
Exits 1 if either is above 12.
"""

import argparse
import sys
from typing import NamedTuple

from targets import Targets
from turns import Run, Variant, check, take_turns

FACTOR, TARGET = 10, 12


class Plan(NamedTuple):
    """A workload, the smaller of its two sizes, and how it is checked."""

    workload: str
    size: int
    steps: int
    options: tuple[str, ...] = ()


PLANS = {
    "layers": Plan("lora", 2, 20),
    "parameters": Plan("parameters", 500, 40),
    "optimizers": Plan("optimizers", 50, 20),
    "short-lived-optimizers": Plan("clients", 10, 20),
    "clip-calls": Plan("clip_calls", 100, 20),
    "loss-terms": Plan("tasks", 20, 20),
    "loss-terms-attributed": Plan("tasks", 20, 20, ("--attribute",)),
    "time-steps": Plan("time_steps", 125, 3),
    "time-steps-attributed": Plan("time_steps", 125, 3, ("--attribute",)),
}


def added_seconds(checked: Run, plain: Run) -> tuple[float, float]:
    """To the loop without its first step, and to the whole run with its report."""
    loop = sum(checked.seconds[1:]) - sum(plain.seconds[1:])
    return loop, sum(checked.seconds) + checked.after - sum(plain.seconds) - plain.after


def measure(name: str, plan: Plan, targets: Targets) -> None:
    command = check("--html", "report.html", *plan.options)
    few, many, variants = plan.size, FACTOR * plan.size, {}
    for size in (few, many):
        variants[f"{size} unwatched"] = Variant(plan.workload, (size,))
        variants[f"{size} checked"] = Variant(plan.workload, (size,), command=command)
    runs = take_turns(variants, [1] * plan.steps)
    if not targets.all_succeeded(runs):
        return
    print(f"{name}: {many:,} over {few:,}, for {plan.steps} steps")
    small, large = (
        added_seconds(runs[f"{n} checked"], runs[f"{n} unwatched"]) for n in (few, many)
    )
    for label, less, more in zip(("the loop", "with the report"), small, large, strict=True):
        ratio = more / less if less > 0 else float("inf")
        targets.show(f"{label}: {more:.2f} s added, over {less:.2f} s", ratio, TARGET)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="*", default=[*PLANS], help=f"of {', '.join(PLANS)}")
    parser.add_argument("--size", type=int, help="the smaller size, in place of the usual one")
    args = parser.parse_args()
    for name in args.what:
        if name not in PLANS:
            parser.error(f"cannot grow {name}: choose from {', '.join(PLANS)}")
    targets = Targets()
    for name in args.what:
        measure(name, PLANS[name]._replace(size=args.size or PLANS[name].size), targets)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
