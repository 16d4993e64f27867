"""The terminal view of a case that measures its own claims."""

from pathlib import Path
from typing import Any

from msgspec import Struct
from rich.console import Console
from rich.text import Text

from gradlab._views import terminal


class Section(Struct):
    """A paragraph of a report, with a quotation or a table below it."""

    title: str
    text: str
    quote: str
    columns: list[str]
    rows: list[list[str]]


class Claim(Struct):
    """One statement of a script, with the measurement that tests it."""

    claim: str
    measured: float
    relation: str  # how `measured` should compare with `expected`
    expected: float
    holds: bool


class Report(Struct):
    """A script's variable `report`, as cases/claims.py builds it."""

    claims: list[Claim]
    sections: list[Section]
    facts: dict[str, Any]
    files: dict[str, str]


def show_report(console: Console, title: str, report: Report) -> None:
    console.print(Text(title, "bold"))
    for section in report.sections:
        terminal.section(console, section.title, section.text)
        if section.quote:
            terminal.quote(console, section.quote)
        if section.columns:
            console.print()
            terminal.table(console, section.columns, section.rows)
    terminal.section(console, "Claims, measured in this run")
    terminal.table(console, ["claim", "measured", "expected", ""], map(_row, report.claims))
    if report.files:
        terminal.show_files(console, {name: [Path(path)] for name, path in report.files.items()})


def _row(claim: Claim) -> list[str | Text]:
    expected = f"{claim.relation} {_number(claim.expected)}".removeprefix("= ")
    verdict = Text("holds", "green") if claim.holds else Text("FAILS", "bold red")
    return [claim.claim, _number(claim.measured), expected, verdict]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value.is_integer() and abs(value) < 1e12 else f"{value:.3g}"
