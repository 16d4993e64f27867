"""What a rule is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradlab._rules.finding import Finding, NotChecked, Severity
from gradlab._rules.run import Run


@dataclass(frozen=True)
class Rule:
    """`gradlab explain` and docs/rules.md show this text; the examples are in cases/bugs/."""

    name: str
    summary: str
    severity: Severity
    cause: str  # paragraphs, separated by blank lines
    wrong_fixes: tuple[str, ...]
    quiet_on: str  # the healthy look-alikes that it lets pass, and its blind spots
    check: Callable[[Run], Iterable[Finding | NotChecked]]
    needs_calls: bool = False  # it relies on the forward pass's calls having been traced
    # A parameter that one of these rules already accounts for is not reported again.
    consequence_of: tuple[str, ...] = ()
