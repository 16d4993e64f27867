"""Runs every rule on a record, and leaves one finding for each fault."""

from dataclasses import dataclass

from gradlab._rules.catalogue import RULES
from gradlab._rules.run import Run
from gradlab._trace.findings import Finding, NotChecked
from gradlab._trace.record import Record

_ORDER = {"error": 0, "warning": 1, "note": 2}


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]  # errors first, notes last
    not_checked: list[NotChecked]


def diagnose(record: Record) -> Diagnosis:
    run = Run(record)
    if not run.backwards:
        return Diagnosis([], [NotChecked(name, "no backward pass ran") for name in RULES])
    results = [result for rule in RULES.values() for result in rule.check(run)]
    found = [result for result in results if isinstance(result, Finding)]
    gaps = [result for result in results if isinstance(result, NotChecked)]
    if record.failure is not None:
        reason = f"gradlab stopped watching after {record.steps} step(s): {record.failure}"
        gaps += [NotChecked(name, reason) for name in RULES]
    findings = [own for finding in found if (own := _without_consequences(finding, found))]
    return Diagnosis(sorted(findings, key=lambda f: (_ORDER[f.severity], f.step)), gaps)


def _without_consequences(finding: Finding, found: list[Finding]) -> Finding | None:
    causes = RULES[finding.rule].consequence_of
    explained = {
        param
        for cause in found
        if cause.rule in causes and _ORDER[cause.severity] <= max(1, _ORDER[finding.severity])
        for param in cause.params
    }
    if finding.params and explained.issuperset(finding.params):
        return None
    return finding
