"""Runs a case that measures its own claims, and shows them. As `-m`, this is one of its ranks."""

import argparse
import contextlib
import io
import sys
from pathlib import Path
from typing import Any

import msgspec

from gradlab._cli import outputs
from gradlab._cli.catalogue import Case
from gradlab._cli.errors import UsageError
from gradlab._cli.launch import RankError
from gradlab._cli.rank_results import be_a_rank, gather
from gradlab._cli.script import failure, run_script
from gradlab._files import strict_json
from gradlab._views.claims import Report, show_report
from gradlab._views.terminal import console


def run_claims(case: Case, args: argparse.Namespace, script_args: list[str]) -> int:
    report: Report | None
    if args.processes > 1:
        report = _measure_on_ranks(case.script, script_args, args.processes)
    else:
        report = _measure(case.script, script_args)
    if report is None:
        return UsageError.exit_code

    if args.json:
        document = {"case": case.name, "world_size": args.processes, **msgspec.to_builtins(report)}
        outputs.write({args.json: strict_json(document, indent=2)})
    show_report(console(), f"{case.name}, {case.summary}", report)
    return 0 if all(claim.holds for claim in report.claims) else 1


def _measure(script: Path, script_args: list[str]) -> Report | None:
    """The script's report, or None if it refused its input and said why on stderr."""
    variables: dict[str, Any] = {}
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # the same report, as plain text
            run_script(script, script_args, variables)
    except SystemExit as stop:
        if stop.code == UsageError.exit_code:
            return None
        if stop.code not in (None, 0, 1):  # 1 is a failed claim, which the report shows
            raise failure(script, stop) from None
    except Exception as error:
        raise failure(script, error) from None
    return msgspec.convert(variables["report"], Report, from_attributes=True)


def _measure_on_ranks(script: Path, script_args: list[str], processes: int) -> Report:
    """Rank 0's report, in which a claim that fails on any rank fails."""
    try:
        reports = gather(__name__, [str(script), *script_args], processes, Report)
    except RankError as error:
        if error.status == UsageError.exit_code:
            raise UsageError(str(error).rpartition("\nerror: ")[2]) from None
        raise
    by_claim = zip(*(report.claims for report in reports), strict=True)
    reports[0].claims = [min(claims, key=lambda claim: claim.holds) for claims in by_claim]
    return reports[0]


def _measure_or_exit(script: str, *script_args: str) -> Report:
    if (report := _measure(Path(script), [*script_args])) is None:
        sys.exit(UsageError.exit_code)
    return report


if __name__ == "__main__":
    be_a_rank(_measure_or_exit)
