"""One finding, as terminal text and as JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from rich.text import Text

from gradlab._diagnosis.merge import RANK, rank_names
from gradlab._rules.finding import Finding, Related
from gradlab._support.user_files import as_imported
from gradlab._trace.model import SiteId
from gradlab._trace.record import Record
from gradlab._views.excerpt import Excerpt, Mark, diagnostic_text, excerpts
from gradlab._views.places import short_path, users_call

STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}


def finding_text(
    record: Record, finding: Finding, base: Path, ranks: Sequence[int] = (), noun: str = RANK
) -> Text:
    """Paths are shown relative to `base`. `ranks` are those that have it, in a job of several."""
    files = finding_excerpts(record, finding, base)
    paragraphs = [
        ("on:", rank_names(ranks, noun) if ranks else ""),
        ("seen:", "\n".join(finding.evidence)),
        ("help:", finding.help),
        ("intended?", _how_to_silence(finding.rule, None if finding.site is None else files[0])),
        ("more:", f"gradlab explain {finding.rule}"),
    ]
    kind = f"{finding.severity}[{finding.rule}]"
    return diagnostic_text(kind, STYLES[finding.severity], finding.message, files, paragraphs)


def finding_excerpts(record: Record, finding: Finding, base: Path) -> list[Excerpt]:
    finding = from_the_users_line(record, finding)
    marks = [Mark(record.sites[r.site], r.label, primary=False) for r in finding.related]
    if finding.site is not None:
        marks.insert(0, Mark(record.sites[finding.site], finding.label))
    return excerpts(record, marks, base)


def from_the_users_line(record: Record, finding: Finding) -> Finding:
    """The finding as it is shown: a place in a library comes after the user's call that led there.

    People seldom edit an installed library, and the first place is the one to change or to silence.
    """
    site, label, related = finding.site, finding.label, [*finding.related]
    if site is not None and (call := users_call(record, site)) != site:
        related.insert(0, Related(site, label))
        site, label = call, _call_label(record, site)
    marked = {_line(record, key) for key in (site, *(r.site for r in related)) if key is not None}
    for inner in [other.site for other in related]:
        if _line(record, call := users_call(record, inner)) not in marked:
            marked.add(_line(record, call))
            related.append(Related(call, _call_label(record, inner)))
    return replace(finding, site=site, label=label, related=tuple(related))


def _line(record: Record, site: SiteId) -> tuple[str, int]:
    return record.sites[site].file, record.sites[site].line


def _call_label(record: Record, inner: SiteId) -> str:
    return f"leads to {as_imported(record.sites[inner].file)}:{record.sites[inner].line}"


def finding_json(record: Record, finding: Finding, base: Path) -> dict[str, Any]:
    def place(key: SiteId | None) -> dict[str, Any]:
        if key is None:
            return {"file": None, "line": None}
        return {"file": short_path(record.sites[key].file, base), "line": record.sites[key].line}

    finding = from_the_users_line(record, finding)
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "message": finding.message,
        "help": finding.help,
        **place(finding.site),
        "parameters": [record.params[param].name for param in finding.params],
        "related": [{**place(r.site), "label": r.label} for r in finding.related],
        "evidence": list(finding.evidence),
        "step": finding.step,
    }


def _how_to_silence(rule: str, file: Excerpt | None) -> str:
    if file is None or not file.source.get(line := file.marks[0].site.line):
        return f"pass `--ignore {rule}`"
    # No comment can follow a backslash.
    while file.source[line].endswith("\\") and line + 1 in file.source:
        line += 1
    return f"append `# gradlab: ignore[{rule}]` to line {line}"
