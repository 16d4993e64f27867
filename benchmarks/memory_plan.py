"""How far the memory planner's peaks are from real training, by its meter and by the allocator.

Prints the table in docs/memory-labs.md, and exits 1 if an error is above the lab's limit.
"""

import argparse
import itertools
import os
import sys
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the allocator that is read is the CPU's
CASES = Path(__file__).resolve().parent.parent / "cases"
sys.path[:0] = [str(CASES / "labs"), str(CASES)]  # before this folder's own `workloads`

import torch  # noqa: E402
from networks import Net  # noqa: E402
from planner import Planner, measured_peak, recipes  # noqa: E402
from recipe import Recipe  # noqa: E402
from workloads import Workload, language_model  # noqa: E402

LIMIT = 0.1


def allocator_peak(workload: Workload, batch_size: int) -> int:
    """The most bytes that torch had allocated at once, over two steps of plain Adam."""
    with torch.profiler.profile(profile_memory=True) as profile:
        measured_peak(workload, Recipe(), batch_size)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def percent(error: float) -> str:
    return "under 0.01%" if abs(error) < 1e-4 else f"{error:.2%}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--download", action="store_true", help="add distilgpt2, whose config is on the Hub"
    )
    args = parser.parse_args()
    rows = [
        (Workload("The fixture's CNN", Net, (1, 28, 28)), 16, recipes(4)),
        (language_model("tiny-gpt2", 32), 8, recipes(2)),
    ]
    if args.download:
        two = [Recipe(), Recipe(1, checkpointing=True)]
        rows.append((language_model("distilbert/distilgpt2", 16), 4, two))

    print("| Model, batch | Combinations | Worst error against the meter |", end=" ")
    print("Plain Adam against the CPU allocator |\n|---|---|---|---|")
    errors = []
    for workload, batch_size, tried in rows:
        plan = Planner(workload, batch_size).plan
        metered = [plan(r).peak / measured_peak(workload, r, batch_size) - 1 for r in tried]
        worst = max(metered, key=abs)
        allocated = plan(Recipe()).peak / allocator_peak(workload, batch_size) - 1
        errors += [worst, allocated]
        tokens = f" x {workload.shape[0]} tokens" if workload.vocabulary else ""
        label = f"{workload.name}, {batch_size}{tokens}"
        print(f"| {label} | {len(tried)} | {percent(worst)} | {percent(allocated)} |", flush=True)
    return int(max(map(abs, errors)) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
