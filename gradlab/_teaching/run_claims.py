"""Runs a case that measures its own claims, and shows them."""

import argparse
import contextlib
import io
from typing import Any

import msgspec

from gradlab._support import outputs
from gradlab._support.files import strict_json
from gradlab._teaching.catalogue import Case
from gradlab._teaching.claims_view import Report, show_report
from gradlab._teaching.experiment import Plan
from gradlab._teaching.measure import measure
from gradlab._teaching.script import run_script
from gradlab._views.terminal import console


def run_claims(case: Case, args: argparse.Namespace, script_args: list[str]) -> int:
    plan = Plan(case.script, script_args)
    reports = measure(f"{__name__}:script_report", plan, args.processes, Report)
    report = reports[0]
    by_claim = zip(*(each.claims for each in reports), strict=True)
    # A claim that fails on any rank fails.
    report.claims = [min(claims, key=lambda claim: claim.holds) for claims in by_claim]

    if args.json:
        document = {"case": case.name, "world_size": args.processes, **msgspec.to_builtins(report)}
        outputs.write({args.json: strict_json(document, indent=2)})
    show_report(console(), f"{case.name}, {case.summary}", report)
    return 0 if all(claim.holds for claim in report.claims) else 1


def script_report(plan: Plan) -> Report:
    """Run the script, and take its variable `report`."""
    variables: dict[str, Any] = {}
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # the same report, as plain text
            run_script(plan.script, plan.args, variables)
    except SystemExit as stop:
        if stop.code not in (None, 0, 1):  # 1 is a failed claim, which the report shows
            raise
    return msgspec.convert(variables["report"], Report, from_attributes=True)
