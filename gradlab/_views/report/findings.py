"""A finding with its source lines, ready for the template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gradlab._diagnosis.merge import MergedFinding, rank_names
from gradlab._rules.finding import Finding
from gradlab._support.wording import printable
from gradlab._trace.model import Site, SiteId
from gradlab._trace.record import Record
from gradlab._views.finding import from_the_users_line
from gradlab._views.places import full_place
from gradlab._views.prose import short_path

_CONTEXT = 2  # lines on each side of a mark, where the trace has them


@dataclass(frozen=True)
class Line:
    """One line of a source excerpt, split around its marked part."""

    number: int
    before: str
    marked: str = ""
    after: str = ""
    label: str = ""
    primary: bool = False
    after_gap: bool = False


@dataclass(frozen=True)
class Card:
    """A finding with the source lines that it marks."""

    finding: Finding
    ranks: str
    files: dict[str, list[Line]]  # by "path:line"
    params: list[str]


def card(shared: MergedFinding, several_ranks: bool) -> Card:
    record = shared.source.record
    finding = from_the_users_line(record, shared.finding)
    marks = [] if finding.site is None else [(finding.site, finding.label, True)]
    marks += [(related.site, related.label, False) for related in finding.related]
    ranks = rank_names(shared.ranks, shared.source.noun) if several_ranks else ""
    files = excerpts(record, marks, shared.source.base)
    return Card(finding, ranks, files, [*record.by_name(finding.params)])


def excerpts(
    record: Record, marks: Sequence[tuple[SiteId, str, bool]], base: Path
) -> dict[str, list[Line]]:
    """Each mark is a site, its label, and whether it is the main one."""
    files = {}
    for file in dict.fromkeys(record.sites[key].file for key, _, _ in marks):
        sites = [(record.sites[key], label, primary) for key, label, primary in marks]
        own = [mark for mark in sites if mark[0].file == file]
        heading = printable(f"{short_path(file, base)}:{own[0][0].line}")
        files[heading] = _lines(record.sources.get(file, {}), own)
    return files


def place(record: Record, key: SiteId | None, base: Path) -> str:
    return "" if key is None else printable(full_place(record, key, base))


def code_at(record: Record, key: SiteId | None) -> str:
    if key is None:
        return ""
    site = record.sites[key]
    return printable(record.sources.get(site.file, {}).get(site.line, site.code).strip())


def _lines(source: Mapping[int, str], marks: list[tuple[Site, str, bool]]) -> list[Line]:
    marked = {site.line for site, _, _ in marks}
    near = {n for line in marked for n in range(line - _CONTEXT, line + _CONTEXT + 1)}
    lines: list[Line] = []
    for number in sorted(marked | (near & source.keys())):
        text = source.get(number, "(source not available)").rstrip()
        gap = bool(lines) and number > lines[-1].number + 1
        here = [mark for mark in marks if mark[0].line == number]
        if not here:
            lines.append(Line(number, printable(text), after_gap=gap))
        for site, label, primary in here:  # once for each mark, as marks may overlap
            start = max(site.column, len(text) - len(text.lstrip()))
            end = site.end_column if site.end_column > start else len(text)
            before, inside, after = map(printable, (text[:start], text[start:end], text[end:]))
            lines.append(Line(number, before, inside, after, label, primary, gap))
            gap = False
    return lines
