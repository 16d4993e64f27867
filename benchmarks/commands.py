"""The wall time of short commands: how fast gradlab starts, and what showing a case adds.

Exits 1 if a target is missed.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

from targets import Targets

from gradlab._teaching import catalogue


def median_seconds(commands: dict[str, list[str]], repeats: int) -> dict[str, float]:
    """Run `python` with each list of arguments in turn. An extra first round warms the caches."""
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(repeats + 1):
        for name, arguments in commands.items():
            with tempfile.TemporaryDirectory() as folder:
                command, start = [sys.executable, *arguments], time.perf_counter()
                subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    quick = ["--help", "list", "explain"]
    commands = {name: ["-m", "gradlab", name] for name in quick}
    commands["torch"] = ["-c", "import torch"]
    commands["script"] = [str(catalogue.find("case-c").script)]
    commands["run"] = ["-m", "gradlab", "run", "case-c"]
    seconds, targets = median_seconds(commands, parser.parse_args().repeats), Targets()
    for name in quick:
        ratio = seconds[name] / seconds["torch"]
        targets.show(f"`gradlab {name}`, over importing torch", ratio, 0.25)
    targets.show("`gradlab run case-c`, over its script", seconds["run"] / seconds["script"], 1.5)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
