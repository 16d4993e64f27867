"""The findings that users hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gradlab._diagnosis.merge import MergedFinding
from gradlab._rules.finding import Severity
from gradlab._views.finding import finding_json
from gradlab._views.summary import Summary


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
