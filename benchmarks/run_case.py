"""Wall time of `gradlab run case-c` over that of its script run once, unwatched.

Exits 1 if the ratio of the medians is above the target.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

from gradlab._teaching import catalogue

TARGET = 1.5


def seconds(command: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    repeats = parser.parse_args().repeats
    commands = {
        "python case_c.py": [sys.executable, str(catalogue.find("case-c").script)],
        "gradlab run case-c": [sys.executable, "-m", "gradlab", "run", "case-c"],
    }
    # Interleaved, so that drift hits both alike. The first round only warms the caches.
    rounds = [[seconds(command) for command in commands.values()] for _ in range(repeats + 1)][1:]
    medians = []
    for label, times in zip(commands, zip(*rounds, strict=True), strict=True):
        medians.append(statistics.median(times))
        print(f"{label:20} median {medians[-1]:.2f} s, range {min(times):.2f}-{max(times):.2f} s")
    ratio = medians[1] / medians[0]
    print(f"ratio {ratio:.2f} (target: at most {TARGET})")
    return int(ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
