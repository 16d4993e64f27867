"""`gradlab diff`: runs or loads A and B, compares them, and reports."""

import argparse
import sys
from functools import partial
from pathlib import Path

from gradlab._check.request import require_outputs
from gradlab._support.commands import UsageError, positive
from gradlab._support.stderr import conclude


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "diff",
        help="find whether two runs have the same gradients, and where they first part",
        description="Compare two runs, step by step. Each is a saved trace, or the words that"
        ' would follow `gradlab check`, in quotes: gradlab diff "train.py" "--processes 2'
        ' train.py". Both may be run again, with dropout off or in a finer precision.'
        " The report goes to stderr.",
        epilog="Exit code: 0 identical or rounding, 1 scaled or different, 2 inconclusive, wrong"
        " usage or runs that cannot be compared, 3 a script failed.",
    )
    add = parser.add_argument
    add("a", metavar="A", help="the run that you trust")
    add("b", metavar="B", help="the run that should match it")
    add("--steps", type=positive, metavar="N", help="compare only the first N training steps")
    add("--json", type=Path, metavar="FILE", help="also write the verdict as JSON")
    add("--html", type=Path, metavar="FILE", help="also write a page, by layer and step")
    parser.set_defaults(execute=execute)


def execute(args: argparse.Namespace) -> int:
    from gradlab._check.rerun import SketchedScript, find_run, records_of, rerun
    from gradlab._comparison.investigate import investigate
    from gradlab._comparison.result import Incomparable
    from gradlab._comparison.runs import Run
    from gradlab._support import outputs
    from gradlab._trace.sketches import Variant
    from gradlab._views.diff import Diff, diff_json, diff_text
    from gradlab._views.terminal import rendered, takes_colour

    outputs.require_working_folder()
    require_outputs(args)
    # Both are found before either runs, so that a slip in B costs no run of A.
    first, second = find_run("A", args.a, args.steps), find_run("B", args.b, args.steps)
    a, b = Run(records_of(first, "A")), Run(records_of(second, "B"))

    def run_again(run: SketchedScript, label: str, variant: Variant) -> Run:
        return Run(rerun(run, label, variant))

    again_a, again_b = (
        partial(run_again, run, label) if isinstance(run, SketchedScript) else None
        for run, label in ((first, "A"), (second, "B"))
    )
    try:
        result = investigate(a, b, again_a, again_b, always_repeat=args.a == args.b)
    except Incomparable as reason:
        raise UsageError(f"cannot compare the runs: {reason}") from None
    diff = Diff(result, Path.cwd())
    text = rendered(diff_text(diff), takes_colour(sys.stderr))
    conclude(f"\n{text}\n", result.verdict)
    if args.json:
        outputs.write_output(args.json, outputs.RESULTS, outputs.results_json(diff_json(diff)))
    if args.html:
        from gradlab._views.report.diff_page import diff_html

        names = [  # without a script's arguments, which may be secrets
            " ".join(run.program.name) if isinstance(run, SketchedScript) else given
            for run, given in ((first, args.a), (second, args.b))
        ]
        outputs.write_output(args.html, outputs.REPORT, diff_html(diff, *names))
    return 2 if result.verdict == "inconclusive" else int(result.parting is not None)
