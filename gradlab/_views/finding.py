"""One finding, as terminal text and as JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from rich.text import Text

from gradlab._diagnosis.merge import RANK, rank_names
from gradlab._rules.finding import Finding, Related
from gradlab._support.user_files import as_imported
from gradlab._support.wording import printable
from gradlab._trace.model import Site, SiteId
from gradlab._trace.record import Record
from gradlab._views.excerpt import FRAME, Mark, bar, excerpt
from gradlab._views.prose import hanging, short_path, stacked

STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}


def finding_text(
    record: Record, finding: Finding, base: Path, ranks: Sequence[int] = (), noun: str = RANK
) -> Text:
    """Paths are shown relative to `base`. `ranks` are those that have it, in a job of several."""
    style = STYLES[finding.severity]
    finding = from_the_users_line(record, finding)
    site = None if finding.site is None else record.sites[finding.site]
    marks = [Mark(site, finding.label, "^", style)] if site else []
    marks += [Mark(record.sites[r.site], r.label, "-", FRAME) for r in finding.related]
    gutter = len(str(max((max(m.site.line, m.site.lines[1]) for m in marks), default=0)))

    title = Text.assemble((f"{finding.severity}[{finding.rule}]", style), ": ")
    rows = [hanging(title, finding.message, "bold", indent=gutter + 3)]
    for index, file in enumerate(dict.fromkeys(mark.site.file for mark in marks)):
        own = [mark for mark in marks if mark.site.file == file]
        # Never folded, so that terminals and editors can follow it.
        place = f"{short_path(file, base)}:{own[0].site.line}:{own[0].site.column + 1}"
        arrow = f"{'':{gutter}}{':::' if index else '-->'} "
        rows += [Text.assemble((arrow, FRAME), printable(place)), bar(gutter)]
        rows += [*excerpt(record.sources.get(file, {}), own, gutter), bar(gutter)]

    for heading, text in (
        ("on:", rank_names(ranks, noun) if ranks else ""),
        ("seen:", "\n".join(finding.evidence)),
        ("help:", finding.help),
        ("intended?", _how_to_silence(record, finding.rule, site)),
        ("more:", f"gradlab explain {finding.rule}"),
    ):
        if text:
            lead = Text.assemble((f"{'':{gutter}} = ", FRAME), (heading, "bold"), " ")
            rows.append(hanging(lead, text))
    return stacked(rows)


def from_the_users_line(record: Record, finding: Finding) -> Finding:
    """The finding as it is shown: a place in a library comes after the user's call that led there.

    People seldom edit an installed library, and the first place is the one to change or to silence.
    """
    site, label, related = finding.site, finding.label, [*finding.related]
    if site is not None and (call := _users_call(record, site)) != site:
        related.insert(0, Related(site, label))
        site, label = call, _call_label(record, site)
    marked = {_line(record, key) for key in (site, *(r.site for r in related)) if key is not None}
    for inner in [other.site for other in related]:
        if _line(record, call := _users_call(record, inner)) not in marked:
            marked.add(_line(record, call))
            related.append(Related(call, _call_label(record, inner)))
    return replace(finding, site=site, label=label, related=tuple(related))


def _users_call(record: Record, site: SiteId) -> SiteId:
    return next((key for key in record.stack(site) if not record.sites[key].library), site)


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


def _how_to_silence(record: Record, rule: str, site: Site | None) -> str:
    source = record.sources.get(site.file, {}) if site else {}
    if site is None or not source.get(site.line):
        return f"pass `--ignore {rule}`"
    line = site.line
    while source[line].endswith("\\") and line + 1 in source:  # no comment can follow a backslash
        line += 1
    return f"append `# gradlab: ignore[{rule}]` to line {line}"
