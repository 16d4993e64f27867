"""Runs every rule on a record, and leaves one finding for each fault."""

from dataclasses import dataclass
from typing import get_args

from msgspec.structs import replace

from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, Severity, no_gradient
from gradlab._rules.catalogue import RULES
from gradlab._trace.record import Record

RULE_FAULT = "the rule itself failed"


@dataclass(frozen=True)
class Diagnosis:
    """What all the rules say about one record."""

    findings: list[Finding]  # errors first, notes last
    not_checked: list[NotChecked]


def diagnose(record: Record) -> Diagnosis:
    run = DescribedRun(record)
    if not run.backwards:
        not_checked = [NotChecked(name, "no backward pass ran") for name in RULES]
        return Diagnosis(list(no_gradient.without_backward(run)), not_checked)
    results = [replace(r, rule=rule.name) for rule in RULES.values() for r in _apply(rule, run)]
    found = [result for result in results if isinstance(result, Finding)]
    not_checked = [result for result in results if isinstance(result, NotChecked)]
    if record.failure is not None:
        reason = f"gradlab stopped watching after {record.steps} step(s): {record.failure}"
        not_checked += [NotChecked(name, reason) for name in RULES]
    findings = [finding for finding in found if not _is_consequence(run, finding, found)]
    return Diagnosis(sorted(findings, key=urgency), not_checked)


def urgency(finding: Finding) -> tuple[int, int]:
    """The key that findings are sorted by."""
    return get_args(Severity).index(finding.severity), finding.step


def _apply(rule: Rule, run: DescribedRun) -> list[Finding | NotChecked]:
    try:
        results = list(rule.check(run))
    except Exception as error:  # one rule's bug must not cost the others' findings
        return [NotChecked(rule.name, f"{RULE_FAULT}: {type(error).__name__}: {error}")]
    if rule.needs_calls and run.record.unseen:
        results.append(NotChecked(rule.name, f"not inside {', '.join(run.record.unseen)}"))
    return results


def _is_consequence(run: DescribedRun, finding: Finding, found: list[Finding]) -> bool:
    causes = [cause for cause in found if cause.rule in RULES[finding.rule].consequence_of]
    if not finding.params:
        return any(run.line(cause.site) == run.line(finding.site) for cause in causes)
    return {param for cause in causes for param in cause.params}.issuperset(finding.params)
