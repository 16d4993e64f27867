"""The CPU time of a step whose two losses are attributed, over a plain step's.

Exits 1 if gradlab misses a target.
"""

import importlib.util
import sys

from targets import Targets
from turns import Variant, median_ratio, take_turns

WATCHED = "watch(attribute=True)"
WIRINGS = {"shared trunk": (True, 1.8), "nothing shared": (False, 1.3)}  # with their targets
TURNS = {"cnn": [3] + [4] * 21, "transformer": [3] + [1] * 15}


def main() -> int:
    methods = ["gradlab.attribute", "autograd.grad loop"]
    if importlib.util.find_spec("torchjd"):
        methods.append("torchjd")
    targets = Targets()
    for problem, turns in TURNS.items():
        for wiring, (shared, target) in WIRINGS.items():
            variants = {
                "plain": Variant("two_losses", (problem, shared)),
                WATCHED: Variant("two_losses", (problem, shared), watcher="attributed"),
                **{method: Variant("two_losses", (problem, shared, method)) for method in methods},
            }
            runs = take_turns(variants, turns)
            if targets.all_succeeded(runs):
                print(f"{problem}, {wiring}")
                targets.show(WATCHED, median_ratio(runs[WATCHED], runs["plain"]), target)
                for method in methods:
                    targets.show(method, median_ratio(runs[method], runs["plain"]))
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
