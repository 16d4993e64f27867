"""`gradlab report`: judges a saved trace. It runs no script and imports no torch."""

import argparse
from pathlib import Path

from gradlab._support.commands import UsageError
from gradlab._support.progress import EXIT_CODE, interrupted, stage, working
from gradlab._support.stderr import say
from gradlab._support.wording import printable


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
    parser.set_defaults(execute=execute)


def execute(args: argparse.Namespace) -> int:
    from gradlab._analysis.memo import reading

    with working(), reading():
        status = _report(args)
        return EXIT_CODE if interrupted() else status


def _report(args: argparse.Namespace) -> int:
    from gradlab._api.report import judged
    from gradlab._diagnosis.selection import SelectionError
    from gradlab._support import outputs
    from gradlab._trace import storage
    from gradlab._views import terminal
    from gradlab._views.summary import summary_text, traceback_text

    outputs.require_working_folder()
    try:
        if (job := stage("reading the trace", lambda: storage.load_job(args.trace))) is None:
            raise KeyboardInterrupt
        summary, findings = judged(job)
    except OSError as error:
        raise UsageError(f"cannot read {args.trace}: {error.strerror}") from None
    except (storage.TraceError, SelectionError) as error:
        raise UsageError(str(error)) from None
    page = None
    if args.html:
        from gradlab._views.report.page import report_html

        outputs.require_output(args.html, outputs.REPORT, args.trace)
        page = stage("drawing the report", lambda: report_html(args.trace.name, summary, findings))
        if page is None:
            say(f"gradlab: {printable(str(args.html))} was not written, as gradlab was interrupted")
        else:
            outputs.write({args.html: page})

    console = terminal.console()
    for shared in findings:
        console.print(summary.text_of(shared), end="\n\n", soft_wrap=True)
    if summary.job.traceback:
        console.print(traceback_text(summary), end="\n\n", soft_wrap=True)
    console.print(summary_text(summary), soft_wrap=True)
    if page is not None:
        terminal.show_files(console, {"report": [args.html]})
    return int(bool(summary.verdict.faults))
