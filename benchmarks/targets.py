"""Holds figures against their targets, and gives a benchmark its exit code."""

import sys

from turns import Run


class Targets:
    """Remembers whether any figure missed its target, or any run failed."""

    def __init__(self) -> None:
        self.exit_code = 0

    def verdict(self, figure: float, target: float | None, unit: str = "x") -> str:
        """Such as ` 1.04x (target 1.02: MISSED)`."""
        if target is None:
            return f"{figure:5.2f}{unit}"
        if figure <= target:
            return f"{figure:5.2f}{unit} (target {target:.3g}: met)"
        self.exit_code = 1
        return f"{figure:5.2f}{unit} (target {target:.3g}: MISSED)"

    def show(self, label: str, figure: float, target: float | None = None, unit: str = "x") -> None:
        print(f"  {label:48}{self.verdict(figure, target, unit)}", flush=True)

    def all_succeeded(self, runs: dict[str, Run]) -> bool:
        """Print the output of each run that crashed or drew a warning."""
        failed = {name: run.failure for name, run in runs.items() if run.failure}
        for name, failure in failed.items():
            print(f"{name} failed or drew a warning, with {failure}", file=sys.stderr)
            self.exit_code = 1
        return not failed
