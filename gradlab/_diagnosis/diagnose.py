"""Runs every rule on a record, and leaves one finding for each fault."""

import functools
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import get_args

from msgspec.structs import replace

from gradlab._analysis.coverage import backward_count, missed_evidence
from gradlab._analysis.evidence import declared, guarded
from gradlab._analysis.memo import reading
from gradlab._analysis.replay import by_loop
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, Severity, no_gradient
from gradlab._rules.catalogue import RULES
from gradlab._support.progress import stage
from gradlab._trace.record import Record
from gradlab._trace.replays import REPLAY_EVIDENCE

RULE_FAULT = "the rule itself failed"
INTERRUPTED = "judging was interrupted"
_ABSENT = {REPLAY_EVIDENCE: "no pass was replayed"}


@dataclass(frozen=True)
class Diagnosis:
    """What all the rules say about one record."""

    findings: list[Finding]  # errors first, notes last
    not_checked: list[NotChecked]


@reading()
@guarded()
def diagnose(record: Record) -> Diagnosis:
    """Each training loop is judged alone. A fault that several have on one line is told once."""
    loops = [loop for loop in by_loop(record) if backward_count(loop)]
    if len(loops) < 2:
        return _diagnose_loop(loops[0] if loops else record)
    findings: dict[object, Finding] = {}
    reasons: Counter[tuple[str, str]] = Counter()
    for diagnosis in map(_diagnose_loop, loops):
        reasons.update([*dict.fromkeys((item.rule, item.reason) for item in diagnosis.not_checked)])
        for finding in diagnosis.findings:
            site = None if finding.site is None else record.sites[finding.site]
            key = finding.rule, finding.severity, site and (site.file, site.line)
            first = findings.setdefault(key, finding)
            first.params = tuple(dict.fromkeys((*first.params, *finding.params)))
    not_checked = []
    for (rule, reason), count in reasons.items():
        where = f" (in {count} of {len(loops)} loops)" if count < len(loops) else ""
        not_checked.append(NotChecked(rule, reason + where))
    return Diagnosis(sorted(findings.values(), key=urgency), not_checked)


def _diagnose_loop(record: Record) -> Diagnosis:
    run = DescribedRun(record)
    stopped = record.stop_cause and (
        f"gradlab stopped watching in step {record.steps}, after {record.stop_cause}"
    )
    if not run.backwards:
        not_checked = [NotChecked(name, stopped or "no backward pass ran") for name in RULES]
        return Diagnosis(list(no_gradient.without_backward(run)), not_checked)
    missed = missed_evidence(record)
    results: list[Finding | NotChecked] = []
    for number, rule in enumerate(RULES.values(), 1):
        label = f"checking {rule.name}, rule {number} of {len(RULES)}"
        own = stage(label, functools.partial(_apply, rule, run, missed))
        results += [NotChecked(rule.name, INTERRUPTED)] if own is None else own
    found = [result for result in results if isinstance(result, Finding)]
    not_checked = [result for result in results if isinstance(result, NotChecked)]
    if stopped:
        not_checked += [NotChecked(name, stopped) for name in RULES]
    findings = _without_consequences(run, found)
    return Diagnosis(sorted(findings, key=urgency), not_checked)


def urgency(finding: Finding) -> tuple[int, int]:
    """The key that findings are sorted by."""
    return get_args(Severity).index(finding.severity), finding.step


def _apply(rule: Rule, run: DescribedRun, missed: dict[str, str]) -> list[Finding | NotChecked]:
    """The rule's results, and what its evidence leaves unchecked. Without any, it does not run."""
    kinds = (*rule.needs, *rule.partly_needs)
    absent = [kind for kind in kinds if kind not in run.record.evidence]
    reasons = [missed[kind] for kind in kinds if kind in missed]
    if absent and not reasons:
        reasons = [_ABSENT.get(absent[0], f"the trace has no evidence of the kind `{absent[0]}`")]
    results: list[Finding | NotChecked] = []
    if set(absent).isdisjoint(rule.needs):
        try:
            with declared(kinds):
                results += rule.check(run)
        except Exception as error:  # one rule's bug must not cost the others' findings
            return [NotChecked(rule.name, f"{RULE_FAULT}: {type(error).__name__}: {error}")]
    results += [NotChecked(rule.name, reason) for reason in dict.fromkeys(reasons)]
    return [replace(result, rule=rule.name) for result in results]


def _without_consequences(run: DescribedRun, found: list[Finding]) -> list[Finding]:
    """Drop each finding that one of a rule in its `consequence_of` explains."""
    kept = []
    for rule, own in itertools.groupby(found, lambda finding: finding.rule):
        causes = [cause for cause in found if cause.rule in RULES[rule].consequence_of]
        lines = {run.line(cause.site) for cause in causes}
        explained = {param for cause in causes for param in cause.params}
        is_general = any(not cause.params for cause in causes)  # such as one in the data
        faulty = {param for cause in causes if cause.severity != "note" for param in cause.params}
        for finding in own:
            follows = run.line(finding.site) in lines
            if finding.params:
                # A note on other parameters does not do away with a warning.
                known = explained if finding.severity == "note" else faulty
                hinges = not known.isdisjoint(finding.hinges_on)
                hinges |= bool(finding.hinges_on) and is_general
                follows = hinges or explained.issuperset(finding.params)
            if not follows:
                kept.append(finding)
    return kept
