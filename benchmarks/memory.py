"""The peak resident memory of watched runs, their reports included. Exits 1 if one is too high."""

import sys

from targets import Targets
from turns import Variant, check, take_turns


def main() -> int:
    targets = Targets()

    def peak(variant: Variant, steps: int) -> int:
        runs = take_turns({variant.workload: variant}, [steps])
        targets.all_succeeded(runs)
        return runs[variant.workload].peak_memory

    def over_unwatched(watched: Variant, steps: int) -> float:
        return peak(watched, steps) / peak(Variant(watched.workload), steps)

    mlp = Variant("mlp", watcher="watch")
    targets.show("20,000 steps, over 2,000", peak(mlp, 20_000) / peak(mlp, 2_000), 1.05)
    ratio = over_unwatched(Variant("bf16_embedding", watcher="watch"), 3)
    targets.show("a bf16 gradient of 200 MB, over unwatched", ratio, 1.1)
    ratio = over_unwatched(Variant("clients", command=check("--html", "report.html")), 200)
    targets.show("2,000 short-lived optimizers, over unwatched", ratio, 1.3)
    ratio = over_unwatched(Variant("distilgpt2", watcher="watch"), 23)
    targets.show("distilgpt2, over unwatched", ratio, 1.05)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
