"""Runs a case that measures its own claims, and shows them."""

import argparse
import contextlib
import io
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from rich.console import Console
from rich.text import Text

from gradlab._support import outputs
from gradlab._teaching.catalogue import Case
from gradlab._teaching.experiment import Plan
from gradlab._teaching.script import measure, run_script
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


class CaseReport(Struct):
    """A script's variable `report`, as cases/claims.py builds it."""

    claims: list[Claim]
    sections: list[Section]
    facts: dict[str, Any]
    files: dict[str, str]


def run_claims(case: Case, args: argparse.Namespace, script_args: list[str]) -> int:
    plan = Plan(case.script, script_args)
    reports = measure(f"{__name__}:script_report", plan, args.processes, CaseReport)
    report = reports[0]
    by_claim = zip(*(each.claims for each in reports), strict=True)
    # A claim that fails on any rank fails.
    report.claims = [min(claims, key=lambda claim: claim.holds) for claims in by_claim]

    if args.json:
        document = {"case": case.name, "world_size": args.processes, **msgspec.to_builtins(report)}
        outputs.write({args.json: outputs.results_json(document)})
    _show(terminal.console(), f"{case.name}, {case.summary}", report)
    return 0 if all(claim.holds for claim in report.claims) else 1


def script_report(plan: Plan) -> CaseReport:
    """Run the script, and take its variable `report`."""
    variables: dict[str, Any] = {}
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # the same report, as plain text
            run_script(plan.script, plan.args, variables)
    except SystemExit as stop:
        if stop.code not in (None, 0, 1):  # 1 is a failed claim, which the report shows
            raise
    return msgspec.convert(variables["report"], CaseReport, from_attributes=True)


def _show(console: Console, title: str, report: CaseReport) -> None:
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
