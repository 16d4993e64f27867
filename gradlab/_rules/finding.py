"""What a rule concludes. Plain data, so that a long run can keep it after dropping the events."""

from typing import Literal

from gradlab._trace.model import Data, ParamId, SiteId

Severity = Literal["error", "warning", "note"]


class Related(Data):
    site: SiteId
    label: str


class Finding(Data, kw_only=True):
    """Text marks the user's names and code with `backticks`, and is otherwise plain."""

    rule: str
    severity: Severity = "warning"
    message: str
    help: str
    site: SiteId | None  # the line to change
    label: str = ""  # printed under it
    related: tuple[Related, ...] = ()
    params: tuple[ParamId, ...] = ()
    evidence: tuple[str, ...] = ()
    step: int = 0  # where it first showed


class NotChecked(Data):
    rule: str
    reason: str
