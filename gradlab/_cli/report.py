"""`gradlab report`: judges a saved trace. It runs no script and imports no torch."""

import argparse
from pathlib import Path

from gradlab._command.errors import UsageError


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "report",
        help="show the report of a saved trace",
        description="Print the findings and the summary of a trace that `gradlab check --save` or"
        " `Trace.save` wrote.",
        epilog="Exit code: 0 no error or warning, 1 findings, 2 wrong usage or input.",
    )
    parser.add_argument("trace", type=Path, metavar="TRACE", help="the saved trace")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as HTML")


def execute(args: argparse.Namespace) -> int:
    from gradlab._api.report import judged
    from gradlab._command import file_kinds, outputs
    from gradlab._diagnosis.selection import SelectionError
    from gradlab._trace import storage
    from gradlab._views import terminal
    from gradlab._views.summary import summary_text, traceback_text

    outputs.require_working_folder()
    try:
        summary, findings = judged(storage.load_job(args.trace))
    except OSError as error:
        raise UsageError(f"cannot read {args.trace}: {error.strerror}") from None
    except (storage.TraceError, SelectionError) as error:
        raise UsageError(str(error)) from None
    if args.html:
        from gradlab._views.report.page import report_html

        outputs.require_output(args.html, file_kinds.REPORT, args.trace)
        outputs.write({args.html: report_html(args.trace.name, summary, findings)})

    console = terminal.console()
    for shared in findings:
        console.print(summary.text_of(shared), end="\n\n", soft_wrap=True)
    if summary.job.traceback:
        console.print(traceback_text(summary), end="\n\n", soft_wrap=True)
    console.print(summary_text(summary), soft_wrap=True)
    if args.html:
        terminal.show_files(console, {"report": [args.html]})
    return int(bool(summary.verdict.faults))
