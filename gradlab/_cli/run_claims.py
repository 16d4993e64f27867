"""Runs a case that measures its own claims, and shows them."""

import argparse
import contextlib
import io
from typing import Any

import msgspec

from gradlab._cli import outputs
from gradlab._cli.catalogue import Case
from gradlab._cli.script import failure, run_script
from gradlab._trace.files import strict_json
from gradlab._views.claims import Report, show_report
from gradlab._views.terminal import console


def run_claims(case: Case, args: argparse.Namespace, script_args: list[str]) -> int:
    variables: dict[str, Any] = {}
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # the same report, as plain text
            run_script(case.script, script_args, variables)
    except SystemExit as stop:
        if stop.code not in (None, 0, 1):  # 1 is a failed claim, which the report shows
            raise failure(case.script, stop) from None
    except Exception as error:
        raise failure(case.script, error) from None
    report = msgspec.convert(variables["report"], Report, from_attributes=True)

    if args.json:
        document = {"case": case.name, **msgspec.to_builtins(report)}
        outputs.write({args.json: strict_json(document, indent=2)})
    show_report(console(), f"{case.name}, {case.summary}", report)
    return 0 if all(claim.holds for claim in report.claims) else 1
