"""The findings that users hold."""

from dataclasses import dataclass, field
from pathlib import Path

from gradlab._diagnosis.selection import Names, SelectionError, Verdict, choose, judge
from gradlab._files import working_folder
from gradlab._rules.finding import Severity
from gradlab._trace.events import Backward
from gradlab._trace.record import Record
from gradlab._views.finding import finding_json, finding_text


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


def verdict_on(record: Record, select: Names | None, ignore: Names | None) -> Verdict:
    verdict = judge(record, choose(_project_folder(record), select, ignore))
    if verdict.bad_comments:
        raise SelectionError(verdict.bad_comments[0])
    return verdict


def public_findings(record: Record, verdict: Verdict) -> list[Finding]:
    base = working_folder()
    findings = []
    for finding in verdict.findings:
        fields = finding_json(record, finding, base)
        fields["related"] = [Related(**related) for related in fields["related"]]
        fields = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
        findings.append(Finding(**fields, _text=finding_text(record, finding, base).plain))
    return findings


def _project_folder(record: Record) -> Path:
    """Where `gradlab check` would look for settings: beside the script that began the training."""
    for event in record.events:
        if isinstance(event, Backward) and event.site is not None:
            script = Path(record.sites[record.stack(event.site)[-1]].file)
            if script.is_absolute() and script.is_file():
                return script.resolve().parent
            break
    return working_folder()
