"""What a comparison concludes."""

import math
from dataclasses import dataclass, field
from typing import Literal

from gradlab._trace.model import SiteId
from gradlab._trace.sketches import Precision

Stage = Literal["weights", "data", "forward", "backward", "update"]


class Incomparable(Exception):
    """The runs cannot be compared. The text says why."""


@dataclass(frozen=True)
class Difference:
    """How far apart the runs are in one thing, and how far rounding could take them, as shares."""

    seen: float
    allowed: float

    @property
    def differs(self) -> bool:
        return not self.seen <= self.allowed


@dataclass
class Parting:
    """Where the runs first part. Its text is plain, with the user's names in `backticks`."""

    step: int
    stage: Stage | None  # None where the traces cannot tell
    message: str = ""
    last_step: int | None = None  # if only a range is known, of which `step` is the first
    factor: float | None = None
    parameters: list[str] = field(default_factory=list)  # by B's names, the furthest apart first
    module: str | None = None
    site: SiteId | None = None  # in B's record
    label: str = ""
    site_in_a: SiteId | None = None  # a cut that only A makes
    seen: list[str] = field(default_factory=list)
    agrees: list[str] = field(default_factory=list)
    help: str = ""
    beyond_doubt: bool = False  # no sensitivity of the model could explain it


@dataclass
class DiffResult:
    """The verdict on two runs, with the gradients' gaps by step and by B's parameter names."""

    steps: int = 0  # that were compared
    precision: Precision = "float32"
    exact: bool = True  # no difference was seen at all
    parting: Parting | None = None
    gaps: dict[int, dict[str, Difference]] = field(default_factory=dict)
    overall: dict[int, Difference] = field(default_factory=dict)  # of the whole gradient
    drift: float = 0.0  # of the weights, on entering the last step that was compared
    probed: bool = False  # the model's sensitivity was measured
    by_norms: bool = False
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was not checked

    @property
    def verdict(self) -> Literal["identical", "rounding", "scaled", "different"]:
        if self.parting is None:
            return "identical" if self.exact else "rounding"
        return "different" if self.parting.factor is None else "scaled"


def share(value: float) -> str:
    """A relative difference, in words that suit its size."""
    if value == math.inf:
        return "any amount"
    if value >= 100:
        return f"{value:.2g} times"
    if value >= 0.001:
        return f"{value:.0%}" if value >= 0.1 else f"{100 * value:.2g}%"
    return f"{value:.0e}".replace("e-0", "e-") if value else "0"
