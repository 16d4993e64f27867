"""What `gradlab diff` says of real configurations, and what it costs beside the two plain runs.

It downloads distilgpt2. Exits 1 if a verdict is wrong, or if a diff that needs no further run
misses a target.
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

TIME, MEMORY = 1.3, 1.2


class Pair(NamedTuple):
    script: str
    b: str  # the variant
    expected: str  # the verdict, and then words of its first line
    steps: int = 3
    ranks: int = 1
    a: str = "plain"


PAIRS = {
    "full/accumulation": Pair("diff_train.py", "accumulation", "rounding"),
    "full/mean-of-means": Pair("diff_train.py", "mean-of-means", "different: another divisor"),
    "full/two-ranks": Pair("diff_train.py", "two-ranks", "rounding", ranks=2),
    "narrow/same": Pair("diff_narrow.py", "same", "identical"),
    "narrow/accumulation": Pair("diff_narrow.py", "accumulation", "rounding"),
    "narrow/same-long": Pair("diff_narrow.py", "same", "identical", 500),
    "narrow/accumulation-long": Pair("diff_narrow.py", "accumulation", "rounding", 500),
    "trainer/accumulation": Pair("diff_trainer.py", "accumulation", "rounding: dropout off"),
    "trainer/checkpointing": Pair("diff_trainer.py", "checkpointing", "identical"),
    "trainer/bf16": Pair("diff_trainer.py", "bf16", "rounding: bfloat16"),
    "trainer/two-ranks": Pair("diff_trainer.py", "two-ranks", "rounding", ranks=2),
    "trainer/resume": Pair("diff_trainer.py", "resume", "identical: resume", a="saving"),
    "trainer/wrong-divisor": Pair("diff_trainer.py", "wrong-divisor", "different: another divisor"),
    "trainer/wrong-backward": Pair("diff_trainer.py", "wrong-backward", "different: h.3.mlp.act"),
}


class Cost(NamedTuple):
    wall: float
    cpu: float
    peaks: dict[str, int]  # the resident memory of each variant's largest process
    reruns: int


def measure(command: list[str], folder: Path) -> Cost:
    log = folder / "usage.jsonl"
    log.write_text("")
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "USAGE_LOG": str(log)}
    before, start = os.times(), time.perf_counter()
    done = subprocess.run(
        command, env=os.environ | variables, cwd=folder, capture_output=True, text=True
    )
    wall, after = time.perf_counter() - start, os.times()
    if done.returncode > 2 or not log.read_text():
        sys.exit(f"{shlex.join(command)} failed:\n{done.stderr}")
    peaks: dict[str, int] = {}
    for variant, peak in map(json.loads, log.read_text().splitlines()):
        peaks[variant] = max(peak, peaks.get(variant, 0))
    return Cost(wall, sum(after[2:4]) - sum(before[2:4]), peaks, done.stderr.count(" again, "))


def holds(name: str, pair: Pair, folder: Path) -> bool:
    script, result = str(Path(__file__).with_name(pair.script)), folder / "result.json"
    first, second = ([script, variant, str(pair.steps)] for variant in (pair.a, pair.b))
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    a = measure([sys.executable, *first], folder)
    b = measure([sys.executable, *launcher * (pair.ranks > 1), *second], folder)
    runs = map(shlex.join, (first, ["--processes", str(pair.ranks), *second]))
    both = measure([sys.executable, "-m", "gradlab", "diff", "--json", str(result), *runs], folder)
    found, (verdict, _, words) = json.loads(result.read_text()), pair.expected.partition(": ")
    wall, cpu = both.wall / (a.wall + b.wall), both.cpu / (a.cpu + b.cpu)
    memory = max(both.peaks[key] / peak for key, peak in (a.peaks | b.peaks).items())
    is_right = found["verdict"] == verdict and words in found["message"]
    is_cheap = both.reruns > 0 or (wall <= TIME and memory <= MEMORY)
    outcome = f"WRONG: {found['message']}" if not is_right else "ok" if is_cheap else "MISSED"
    print(
        f"{name:25} {found['verdict']:10} {both.reruns} further runs"
        f"  plain {a.wall + b.wall:3.0f} s"
        f"  wall {wall:.2f}x  CPU {cpu:.2f}x  memory {memory:.2f}x  {outcome}",
        flush=True,
    )
    return is_right and is_cheap


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", default=[""], help=f"starts of: {', '.join(PAIRS)}")
    chosen = tuple(parser.parse_args().pairs)
    if not (pairs := {name: pair for name, pair in PAIRS.items() if name.startswith(chosen)}):
        parser.error(f"no pair begins with {' or '.join(chosen)}")
    print(f"Targets without further runs: {TIME}x the time, and {MEMORY}x the memory")
    with tempfile.TemporaryDirectory() as name:
        for script in {pair.script for pair in pairs.values()}:  # downloads, and warms the caches
            measure(
                [sys.executable, str(Path(__file__).with_name(script)), "plain", "0"], Path(name)
            )
        results = [holds(label, pair, Path(name)) for label, pair in pairs.items()]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
