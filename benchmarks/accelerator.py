"""What watching ResNet-50 and GPT-2 costs on this machine's accelerator, as a Markdown table.

The figures are wall time, until the device has finished its work. Each ratio is over the unwatched
run's time for the same steps, and leaves out the very first step. Exits 1 if a run fails.
"""

import argparse
import statistics
import sys

import torch
from targets import Targets
from turns import Variant, median_ratio, take_turns

# For each size and workload: what the table calls it, and the workload's arguments.
SIZES = {
    "full": {
        "resnet50": ("ResNet-50, batch 32", (32,)),
        "gpt2": ("GPT-2, 4 x 256 tokens", (4,)),
    },
    "small": {
        "resnet50": ("ResNet-50, batch 16", (16,)),
        "gpt2": ("GPT-2, 1 x 256 tokens", (1,)),
    },
    "tiny": {
        "resnet50": ("A tiny ResNet", (4, 32, 4, 1)),
        "gpt2": ("A tiny GPT-2", (2, 8, 24, 1, 50)),
    },
}
FULL_SIZE_MEMORY = 20e9  # bytes, for three processes that each train a model
SHORT_CHECK, STEPS_A_TURN = 20, 16


def usual_size() -> str:
    if torch.cuda.is_available():
        memory = torch.cuda.get_device_properties(0).total_memory
        if memory < FULL_SIZE_MEMORY:
            return "small"
    return "full"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--size", choices=SIZES, help="default: full, or small on a GPU under 20 GB"
    )
    size = parser.parse_args().size or usual_size()
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        parser.error("torch finds no accelerator")
    turns = [1, SHORT_CHECK] + [STEPS_A_TURN] * (1 if size == "tiny" else 5)
    watchers, targets = {"unwatched": None, "watched": "watch", "traced": "traced"}, Targets()
    print(f"| Model | Unwatched step | The first {SHORT_CHECK} steps | Steady | Traced |")
    print("|---|---|---|---|---|")
    for name, (label, arguments) in SIZES[size].items():
        variants = {
            key: Variant(name, arguments, watcher, device=device.type)
            for key, watcher in watchers.items()
        }
        runs = take_turns(variants, turns)
        if not targets.all_succeeded(runs):
            print(f"| {label} | failed | | | |", flush=True)
            continue
        plain, watched, traced = runs.values()
        milliseconds = 1000 * statistics.median(plain.seconds[2:]) / STEPS_A_TURN
        short = watched.seconds[1] / plain.seconds[1]
        ratios = short, median_ratio(watched, plain, skip=2), median_ratio(traced, plain, skip=2)
        cells = " | ".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"| {label} | {milliseconds:.0f} ms | {cells} |", flush=True)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
