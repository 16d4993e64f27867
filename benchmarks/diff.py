"""What `gradlab diff` says of distilgpt2, and what it costs beside the two plain runs.

It downloads the model. Exits 1 if a verdict is wrong or a target is missed.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

TRAIN = str(Path(__file__).with_name("diff_train.py"))
PAIRS = {  # B's variant and ranks, and the right verdict
    "accumulation": (1, "rounding"),
    "mean-of-means": (1, "different"),
    "two-ranks": (2, "rounding"),
}
TIME, MEMORY = 1.5, 1.2


class Cost(NamedTuple):
    wall: float
    cpu: float
    peaks: dict[str, int]  # the resident memory of each variant's largest process


def measure(command: list[str], folder: Path) -> Cost:
    """The script logs its own peak memory, which a parent sees only as the highest of all."""
    log = folder / "usage.jsonl"
    log.write_text("")
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "USAGE_LOG": str(log)}
    before, start = os.times(), time.perf_counter()
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    wall, after = time.perf_counter() - start, os.times()
    if done.returncode > 1 or not log.read_text():
        sys.exit(f"{shlex.join(command)} failed:\n{done.stderr}")
    peaks: dict[str, int] = {}
    for variant, peak in map(json.loads, log.read_text().splitlines()):
        peaks[variant] = max(peak, peaks.get(variant, 0))
    return Cost(wall, sum(after[2:4]) - sum(before[2:4]), peaks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", default=[*PAIRS], help=", ".join(PAIRS))
    parser.add_argument("--steps", default="3")
    args = parser.parse_args()
    missed = False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure([sys.executable, TRAIN, "plain", "0"], folder)  # downloads, and warms the caches
        a = measure([sys.executable, TRAIN, "plain", args.steps], folder)
        print(f"A alone: {a.wall:.0f} s, {a.cpu:.0f} s of CPU. Targets: {TIME}x and {MEMORY}x")
        for variant in args.pairs:
            ranks, expected = PAIRS[variant]
            launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2"]
            launcher.append("--master_addr=127.0.0.1")
            words = [TRAIN, variant, args.steps]
            b = measure([sys.executable, *launcher * (ranks > 1), *words], folder)
            runs = [[TRAIN, "plain", args.steps], ["--processes", str(ranks), *words]]
            result = folder / "result.json"
            command = [sys.executable, "-m", "gradlab", "diff", "--json", str(result)]
            both = measure([*command, *map(shlex.join, runs)], folder)
            verdict = json.loads(result.read_text())["verdict"]
            wall, cpu = both.wall / (a.wall + b.wall), both.cpu / (a.cpu + b.cpu)
            memory = [both.peaks[key] / peak for key, peak in (a.peaks | b.peaks).items()]
            holds = verdict == expected and wall <= TIME and max(memory) <= MEMORY
            missed |= not holds
            print(
                f"{variant:14} {verdict:10} wall {wall:.2f}x  CPU {cpu:.2f}x  memory of A"
                f" {memory[0]:.2f}x, of B {memory[1]:.2f}x  {'ok' if holds else 'MISSED'}",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
