"""What a rule is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradlab._rules.finding import Finding, NotChecked, Severity
from gradlab._rules.shared.described_run import DescribedRun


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
    needs: tuple[str, ...]  # the kinds of evidence that it reads, from `_capture/evidence`
    # A parameter that one of these rules already accounts for is not reported again.
    consequence_of: tuple[str, ...] = ()
