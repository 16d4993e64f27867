"""The rules, one module or package each, and the names that they are written with."""

from gradlab._rules.finding import ENOUGH_STEPS, Finding, NotChecked, Severity, related
from gradlab._rules.rule import Rule
from gradlab._rules.shared.described_run import DescribedRun

__all__ = ["ENOUGH_STEPS", "DescribedRun", "Finding", "NotChecked", "Rule", "Severity", "related"]
