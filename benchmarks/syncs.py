"""The host syncs that watching adds to a step, counted on the tests' stand-in device."""

import sys
from importlib import import_module
from pathlib import Path


def main() -> int:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "devices"))
    counting, missed = import_module("sync_counts"), False
    for make in (counting.resnet50, counting.llama7b):
        for scaled in (False, True):
            added, _ = counting.added_syncs(make, scaled)
            missed |= any(added[depth] > limit for depth, limit in counting.LIMITS.items())
            print(f"{make.__name__ + ', with a scaler' * scaled:24}", added, flush=True)
    print(f"{'target':24}", counting.LIMITS)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
