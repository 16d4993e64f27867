"""What `gradlab run` asks of a case, and what a wiring case measured. Both travel as data."""

from pathlib import Path

from gradlab._analysis.replay import grads_at, updates_in
from gradlab._trace.model import Data, Stats
from gradlab._trace.record import Record


class Plan(Data):
    """How to run a case's script. The fields after `args` are for the wiring cases."""

    script: Path
    args: list[str]
    options: list[str] = []  # the backward options to run
    steps: int = 1
    torchviz: str | None = None  # the option whose graph torchviz should draw


class OptionResult(Data):
    """What one backward option did."""

    record: Record  # of the first step
    error: str | None = None
    losses: list[float] = []  # of every step, if there were several

    def grads(self, check: int) -> dict[str, Stats | None]:
        """Gradients by parameter name; empty for a check that the step never reached."""
        try:
            grads = grads_at(self.record, check, 0)
        except LookupError:
            return {}
        return {self.record.params[p].name: grads[p] for p in sorted(grads)}

    def moved(self) -> list[str]:
        moved = {p for update in updates_in(self.record, 0) for p in update.moved}
        return [self.record.params[p].name for p in sorted(moved)]


class Additivity(Data):
    """How far grad(sum) is from grad(loss1) + grad(loss2)."""

    gap: float  # the worst difference, over its parameter's largest |grad(loss1)| + |grad(loss2)|
    tolerance: float
    values: int

    @property
    def holds(self) -> bool:
        return self.gap <= self.tolerance


class Experiment(Data):
    """All that was measured of one wiring case, over its backward options."""

    runs: dict[str, OptionResult] = {}
    additivity: Additivity | None = None
    device: str = "cpu"
    world_size: int = 1
    ranks_agree: bool = True  # every rank held the same gradients at Check3
    wrappers: dict[str, str] = {}  # variable -> class, of each model and optimizer as it ran
    torchviz: str | None = None  # DOT source
