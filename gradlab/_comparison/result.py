"""What a comparison concludes."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from gradlab._trace.model import SiteId
from gradlab._trace.record import Record
from gradlab._trace.sketches import Precision

Stage = Literal["weights", "data", "forward", "backward", "update", "state"]
Verdict = Literal["identical", "rounding", "scaled", "different", "inconclusive"]


class Incomparable(Exception):
    """The runs cannot be compared. The text says why."""


class Difference(NamedTuple):
    """How far apart the runs are in one thing, and how far rounding could take them, as shares."""

    seen: float
    allowed: float

    @property
    def differs(self) -> bool:
        return not self.seen <= self.allowed


class Row(NamedTuple):
    """A tensor that both runs have. A replica has a row of its own if it is unlike the first."""

    name: str  # B's
    in_a: str
    kind: Literal["param", "buffer", "copies", "trained", "state"]  # the last three are sums
    rank: int = 0


@dataclass(frozen=True)
class Gaps:
    """A `Difference` for each row. One that was not compared has no allowance, but NaN."""

    rows: list[Row]
    seen: np.ndarray
    allowed: np.ndarray

    @property
    def beyond(self) -> np.ndarray:
        return self.seen > self.allowed

    def only(self, rows: np.ndarray) -> "Gaps":
        return Gaps(self.rows, self.seen, np.where(rows, self.allowed, math.nan))

    def compared(self) -> dict[Row, Difference]:
        gaps = zip(self.rows, self.seen.tolist(), self.allowed.tolist(), strict=True)
        return {row: Difference(seen, limit) for row, seen, limit in gaps if not math.isnan(limit)}

    def furthest_first(self) -> list[Row]:
        """Those whose difference is beyond its allowance."""
        return [self.rows[i] for i in np.argsort(-self.seen, kind="stable") if self.beyond[i]]


@dataclass
class Parting:
    """Where the runs first part. Its text is plain, with the user's names in `backticks`."""

    step: int  # by A's count
    stage: Stage | None  # None where the traces cannot tell
    message: str = ""
    last_step: int | None = None  # if only a range is known, of which `step` is the first
    factor: float | None = None
    parameters: list[str] = field(default_factory=list)  # by B's names, the furthest apart first
    rank: int | None = None  # if the first rank agrees
    module: str | None = None
    site: SiteId | None = None  # in B's record
    label: str = ""
    site_in_a: SiteId | None = None  # a cut that only A makes
    seen: list[str] = field(default_factory=list)
    agrees: list[str] = field(default_factory=list)
    help: str = ""
    cause: bool = False  # the message names one
    first_gap: float = math.inf  # at the first tensor of the forward pass that differs, if known
    beyond_doubt: bool = False  # no rounding could explain it, however sensitive the model is
    undecided: bool = False  # rounding may explain it, and that could not be settled
    wants_a_look: bool = False  # a run that looks at this step closely would tell more


@dataclass
class DiffResult:
    """The verdict on two runs, with the gradients' gaps by step."""

    a: Record  # those that the parting's sites are in
    b: Record
    steps: int = 0  # that were compared
    first_step: int = 0  # of those, by A's count. B resumes there
    precision: Precision = "float32"  # the coarsest of the user's own runs
    exact: bool = True  # no difference was seen at all
    parting: Parting | None = None
    gaps: dict[int, Gaps] = field(default_factory=dict)
    overall: dict[int, Difference] = field(default_factory=dict)  # of the whole gradient
    by_norms: bool = False
    dropout_off: bool = False  # in the runs that the gaps are from
    settled_in: Precision | None = None  # the finer precision of those runs
    seen: list[str] = field(default_factory=list)  # what the further runs showed
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was not checked
    # The last step in which the runs began to differ, if only slightly, in a way that no other
    # split of the batch accounts for.
    unexplained: int | None = None

    @property
    def verdict(self) -> Verdict:
        if self.parting is None:
            return "identical" if self.exact else "rounding"
        if self.parting.undecided:
            return "inconclusive"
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
