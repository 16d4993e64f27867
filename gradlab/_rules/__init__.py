"""The rules, one module or package each, and the names that they are written with."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradlab._rules.finding import ENOUGH_STEPS, Finding, NotChecked, Severity, related
from gradlab._rules.shared.described_run import DescribedRun

__all__ = ["ENOUGH_STEPS", "DescribedRun", "Finding", "NotChecked", "Rule", "Severity", "related"]


@dataclass(frozen=True)
class Rule:
    """A named check on a run, with the text that `gradlab explain` and docs/rules.md show.

    Its examples are in cases/bugs/.
    """

    name: str
    summary: str
    severity: Severity
    cause: str  # paragraphs, separated by blank lines
    wrong_fixes: tuple[str, ...]
    quiet_on: str  # the healthy look-alikes that it lets pass, and its blind spots
    check: Callable[[DescribedRun], Iterable[Finding | NotChecked]]
    # The kinds of evidence that it reads: any other raises. It does not run on a record that lacks
    # one of its `needs`. Without one that it `partly_needs` it runs, and is not called checked.
    needs: tuple[str, ...]
    partly_needs: tuple[str, ...] = ()
    # A parameter that one of these rules already accounts for is not reported again.
    consequence_of: tuple[str, ...] = ()
