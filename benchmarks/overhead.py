"""The CPU time of a steady and of a traced step over an unwatched one, beside the installed peers.

A ratio is the median over turns. A steady step may add half of what the cheapest peer adds.
Exits 1 if gradlab misses a target.
"""

import argparse
import importlib.util
import statistics
import sys
from typing import NamedTuple

from targets import Targets
from turns import Variant, median_ratio, take_turns
from workloads import WORKLOADS


class Plan(NamedTuple):
    """How a workload is timed, and its targets."""

    steps_a_turn: int = 16
    turns: int = 11
    steady: float | None = None
    traced: float | None = None


PLANS = {
    "cnn": Plan(16, 21, steady=1.02, traced=1.2),
    "small_transformer": Plan(16, 31, steady=1.05, traced=1.5),
    "mlp": Plan(192, 31, steady=1.2),
    "transformer": Plan(1, 31, steady=1.03, traced=1.2),
    "distilgpt2": Plan(1, 15, steady=1.03, traced=1.2),
}
DEFAULT = ["cnn", "small_transformer", "mlp"]
WARM_UP = 24  # steps, which take a watch well past the first ones that it traces
STEADY, TRACED = "gradlab, steady", "gradlab, traced"
WATCHERS = {
    "unwatched": None,
    "unwatched control": None,
    "bare foreach norm": "foreach_norm",
    STEADY: "watch",
    TRACED: "traced",
}
PEERS = {  # the watcher, and the package that it needs
    "anomaly mode": ("anomaly_mode", "torch"),
    "torchlens checks": ("torchlens_checks", "torchlens"),
    "torch-audit": ("torch_audit", "torch_audit"),
    "wandb.watch, offline": ("wandb_watch", "wandb"),
}


def measure(name: str, plan: Plan, peers: dict[str, str], targets: Targets) -> None:
    variants = {label: Variant(name, watcher=how) for label, how in (WATCHERS | peers).items()}
    runs = take_turns(variants, [WARM_UP] + [plan.steps_a_turn] * plan.turns)
    if not targets.all_succeeded({label: runs[label] for label in WATCHERS}):
        return
    plain = runs.pop("unwatched")
    milliseconds = 1000 * statistics.median(plain.seconds[1:]) / plan.steps_a_turn
    print(f"{name}: {milliseconds:.4g} ms a step unwatched")
    limits, ratios = {STEADY: plan.steady, TRACED: plan.traced}, {}
    for label, run in runs.items():
        if run.failure:
            print(f"  {label} does not run: {run.failure.splitlines()[-1]}")
        else:
            ratios[label] = median_ratio(run, plain)
            targets.show(label, ratios[label], limits.get(label))
    best = min(peers.keys() & ratios.keys(), key=ratios.__getitem__, default=None)
    if best:
        half_way = 1 + (ratios[best] - 1) / 2
        targets.show(f"steady, against half of {best}", ratios[STEADY], half_way)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=DEFAULT,
        help=f"of {', '.join(WORKLOADS)} (default: {' '.join(DEFAULT)})",
    )
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--turns", type=int, help="default: 11 to 31, by workload")
    args = parser.parse_args()
    for name in args.workloads:
        if name not in WORKLOADS:
            parser.error(f"no workload is called {name}: choose from {', '.join(WORKLOADS)}")
    peers = {}
    if not args.no_peers:
        for label, (watcher, package) in PEERS.items():
            if importlib.util.find_spec(package):
                peers[label] = watcher
            else:
                print(f"{package} is not installed, so it is left out")
    targets = Targets()
    for name in args.workloads:
        plan = PLANS.get(name, Plan())
        measure(name, plan._replace(turns=args.turns or plan.turns), peers, targets)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
