"""Judges a job, whether it has just run or was saved, and gives the findings that users hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gradlab._diagnosis.merge import Judged, MergedFinding, merge
from gradlab._diagnosis.selection import Names, SelectionError, choose, judge
from gradlab._rules.finding import Severity
from gradlab._support.files import working_folder
from gradlab._trace.events import Backward
from gradlab._trace.record import Job, Record
from gradlab._views.finding import finding_json
from gradlab._views.summary import Summary


def summarized(
    job: Job, rules: tuple[str, ...], bases: Mapping[int, Path]
) -> tuple[Summary, list[MergedFinding]]:
    """Each process's paths are shown relative to its folder in `bases`."""
    ranks = [
        Judged(number, record, judge(record, rules), bases[number], job.noun)
        for number, record in sorted(job.records.items())
    ]
    verdict, findings = merge(ranks) if ranks else (judge(Record(), rules), [])
    return Summary(ranks, verdict, job), findings


def judged(
    job: Job, select: Names | None = None, ignore: Names | None = None, base: Path | None = None
) -> tuple[Summary, list[MergedFinding]]:
    """Under the project's settings, for those that hold a trace and not a running job.

    Raises SelectionError for a setting or an ignore comment that cannot be obeyed.
    """
    rules = choose(_project_folder(job.record), select, ignore)
    summary, findings = summarized(job, rules, dict.fromkeys(job.records, base or working_folder()))
    if summary.verdict.bad_comments:
        raise SelectionError(summary.verdict.bad_comments[0])
    return summary, findings


def _project_folder(record: Record) -> Path:
    """Where `gradlab check` would look for settings: beside the script that began the training."""
    for event in record.events:
        if isinstance(event, Backward) and event.site is not None:
            script = Path(record.sites[record.stack(event.site)[-1]].file)
            if script.is_absolute() and script.is_file():
                return script.resolve().parent
            break
    return working_folder()


@dataclass(frozen=True)
class Related:
    """Another line that takes part in a fault."""

    file: str
    line: int
    label: str


@dataclass(frozen=True)
class Finding:
    """One fault. `file` and `line` are the place to change; `str()` gives the whole report."""

    rule: str
    severity: Severity
    message: str
    help: str = field(repr=False)
    file: str | None
    line: int | None
    parameters: tuple[str, ...] = field(repr=False)
    related: tuple[Related, ...] = field(repr=False)
    evidence: tuple[str, ...] = field(repr=False)
    step: int = field(repr=False)
    _text: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._text


def public_findings(summary: Summary, merged: Sequence[MergedFinding]) -> list[Finding]:
    findings = []
    for shared in merged:
        fields = finding_json(shared.source.record, shared.finding, shared.source.base)
        fields["related"] = [Related(**related) for related in fields["related"]]
        fields = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        findings.append(Finding(**fields, _text=summary.text_of(shared).plain))
    return findings
