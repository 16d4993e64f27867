"""`gradlab diff`: runs or loads A and B, compares them, and reports."""

import argparse
import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gradlab._check import options
from gradlab._support.errors import UsageError
from gradlab._support.parser import Parser, positive

if TYPE_CHECKING:
    from gradlab._check.sketched import SketchedScript
    from gradlab._comparison.runs import Run
    from gradlab._trace.record import Record

_REPORT_OPTIONS = ("attribute", "dump", "html", "json", "save", "select", "ignore", "why", "strict")


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "diff",
        help="find whether two runs have the same gradients, and where they first part",
        description="Compare two runs, step by step. Each is a saved trace, or the words that"
        ' would follow `gradlab check`, in quotes: gradlab diff "train.py" "--processes 2'
        ' train.py". A may be run again, to see whether it repeats itself and how sensitive it is.'
        " The report goes to stderr.",
        epilog="Exit code: 0 identical or rounding, 1 scaled or different, 2 wrong usage or runs"
        " that cannot be compared, 3 a script failed.",
    )
    add = parser.add_argument
    add("a", metavar="A", help="the run that you trust")
    add("b", metavar="B", help="the run that should match it")
    add("--steps", type=positive, metavar="N", help="compare only the first N training steps")
    add("--json", type=Path, metavar="FILE", help="also write the verdict as JSON")
    add("--html", type=Path, metavar="FILE", help="also write a page, by layer and step")
    parser.set_defaults(save=None, dump=None)


def execute(args: argparse.Namespace) -> int:
    from gradlab._comparison.compare import investigate
    from gradlab._comparison.result import Incomparable
    from gradlab._launch.backups import Backups
    from gradlab._support import file_kinds, outputs
    from gradlab._support.files import strict_json
    from gradlab._support.stderr import conclude
    from gradlab._views.diff import Diff, diff_json, diff_text
    from gradlab._views.terminal import rendered, takes_colour

    outputs.require_working_folder()
    options.require_outputs(args)
    first, second = _source("A", args.a, args.steps), _source("B", args.b, args.steps)
    a, b = _run("A", first), _run("B", second)

    def rerun(step: int, perturbation: float) -> "Run":
        assert not isinstance(first, list)
        request = replace(first.request, steps=step + 1, deep=(step, step + 1))
        probe = (step, perturbation) if perturbation else None
        why = "to measure its sensitivity" if probe else "to see whether it repeats itself"
        again = replace(first, request=request, probe=probe, backups=Backups.new(unasked=True))
        return _run("A", again, f" again, {why}")

    try:
        result = investigate(a, b, None if isinstance(first, list) else rerun, args.a == args.b)
    except Incomparable as reason:
        raise UsageError(f"cannot compare the runs: {reason}") from None
    diff = Diff(result, a.record, b.record, Path.cwd())
    text = rendered(diff_text(diff), takes_colour(sys.stderr))
    conclude(f"\n{text}\n", result.verdict)
    if args.json:
        outputs.require_kind(args.json, file_kinds.RESULTS)
        outputs.write({args.json: strict_json(diff_json(diff), indent=2)})
    if args.html:
        from gradlab._views.report.diff_page import diff_html

        outputs.require_kind(args.html, file_kinds.REPORT)
        outputs.write({args.html: diff_html(diff, _name(args.a, first), _name(args.b, second))})
    return int(result.parting is not None)


def _run(label: str, source: "SketchedScript | list[Record]", why: str = "") -> "Run":
    from gradlab._check.sketched import records_of
    from gradlab._comparison.runs import Run
    from gradlab._support.stderr import say
    from gradlab._support.wording import command_line, printable

    if isinstance(source, list):
        return Run(source)
    ranks = f" on {source.processes} ranks" if source.processes > 1 else ""
    words = command_line([*source.program.name, *source.program.argv[1:]])
    say(f"gradlab: running {label}{ranks}{why}: {printable(words)}")
    return Run(records_of(source, label))


def _name(text: str, source: "SketchedScript | list[Record]") -> str:
    return text if isinstance(source, list) else " ".join(source.program.name)


def _source(label: str, text: str, steps: int | None) -> "SketchedScript | list[Record]":
    """Both are found before either runs, so that a slip in B costs no run of A."""
    from gradlab._support.file_kinds import TRACE

    try:
        is_file = os.path.isfile(text)
        holds_trace = is_file and os.path.getsize(text) and TRACE.may_replace(Path(text))
        if holds_trace or (text.endswith(".json") and (is_file or " " not in text)):
            return [_loaded(text, steps)]
        # Windows' backslashes are no escapes.
        words = [text] if is_file else shlex.split(text.replace(os.sep, "/"))
        return _script(words, steps)
    except OSError as error:
        raise UsageError(f"{label}: cannot read {text}: {error.strerror}") from None
    except (ValueError, UsageError) as error:
        raise UsageError(f"{label}: {error}") from None


def _loaded(path: str, steps: int | None) -> "Record":
    from gradlab._trace import storage

    record = storage.load(path)
    record.sketches = {}  # no saved trace has any that gradlab wrote
    if steps is not None:
        record.steps = min(record.steps, steps)
        record.events = [event for event in record.events if event.step < steps]
        record.fingerprint = [mark for mark in record.fingerprint if mark.steps <= steps]
    return record


def _script(words: list[str], steps: int | None) -> "SketchedScript":
    from gradlab._check.request import Request
    from gradlab._check.sketched import SketchedScript
    from gradlab._launch.backups import Backups
    from gradlab._launch.program import find

    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError("`gradlab diff` starts its own ranks: use --processes, and no launcher")
    parser = Parser(prog="gradlab check", runs_program=True, add_help=False)
    options.add_options(parser)
    parser.add_argument("--processes", type=positive, default=1)
    parser.add_argument("--strict", action="store_true")
    args = parser.parse_args(words)
    for name in (name for name in _REPORT_OPTIONS if getattr(args, name)):
        raise UsageError(f"--{name} is for the report of `gradlab check`: leave it out")
    program = find(args.program)
    args.steps = min(filter(None, (steps, args.steps)), default=None)
    if args.steps and args.deep == (0, 0):  # so that a late difference can be given a module
        args.deep = args.steps - 1, args.steps
    request = Request.of(args, (), "", *program.name)
    return SketchedScript(program, request, Backups.new(), args.processes)
