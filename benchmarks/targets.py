"""Holds figures against their targets, and gives a benchmark its exit code."""

import sys

from turns import Run


class Targets:
    """Remembers whether any figure missed its target, or any run failed."""

    def __init__(self) -> None:
        self.exit_code = 0

    def verdict(self, ratio: float, target: float | None) -> str:
        """Such as ` 1.04x (target 1.02: MISSED)`."""
        if target is None:
            return f"{ratio:5.2f}x"
        if ratio <= target:
            return f"{ratio:5.2f}x (target {target:.3g}: met)"
        self.exit_code = 1
        return f"{ratio:5.2f}x (target {target:.3g}: MISSED)"

    def show(self, label: str, ratio: float, target: float | None = None) -> None:
        print(f"  {label:48}{self.verdict(ratio, target)}", flush=True)

    def all_succeeded(self, runs: dict[str, Run]) -> bool:
        """Print the output of each run that crashed or drew a warning."""
        failed = {name: run.failure for name, run in runs.items() if run.failure}
        for name, failure in failed.items():
            print(f"{name} failed or drew a warning, with {failure}", file=sys.stderr)
            self.exit_code = 1
        return not failed
