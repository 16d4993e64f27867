"""`gradlab check`: validates the request, runs the script under watch, and reports."""

import argparse
import os
import sys
from pathlib import Path

from gradlab._cases.options import positive
from gradlab._cli.errors import UsageError


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "check",
        runs_program=True,
        help="run a training script and find its gradient faults",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]",
        description="Run an unmodified training script as `python` would, and name the lines that"
        " harm its gradients. The report goes to stderr. Everything after SCRIPT or MODULE is"
        " passed to the script.",
        epilog="Exit code: 0 no error or warning, 1 findings, 2 wrong usage or input, 3 the script"
        " failed and no rule explains why.",
    )
    add = parser.add_argument
    add("--steps", type=positive, metavar="N", help="stop after N training steps")
    add("--json", type=Path, metavar="FILE", help="also write the findings as JSON")
    add("--save", type=Path, metavar="FILE", help="save the trace, for gradlab.load")
    add("--select", action="append", metavar="RULES", help="report only these, comma-separated")
    add("--ignore", action="append", metavar="RULES", help="do not report these")
    add(
        "--why",
        action="append",
        default=[],
        metavar="NAME",
        help="explain the gradient of a parameter or module, such as model.fc",
    )
    parser.set_defaults(execute=execute)


def execute(args: argparse.Namespace) -> int:
    # All before the script runs: its folder may hold modules named like those that these need.
    if not sys.flags.safe_path:
        sys.path[0] = os.devnull  # `python -m gradlab` put the working folder there
    from gradlab._cli import program as programs
    from gradlab._cli.check_report import Request, report
    from gradlab._cli.supervise import supervised
    from gradlab._rules import selection

    program = programs.find(args.program)
    try:
        rules = selection.choose(program.folder, args.select, args.ignore)
        selection.require_valid_comments(program.file)
    except selection.SelectionError as error:
        raise UsageError(str(error)) from None
    _require_outputs([path for path in (args.json, args.save) if path], program.file)
    # Absolute, because the script may change directory.
    json, save = (path and path.absolute() for path in (args.json, args.save))
    request = Request(rules, Path.cwd(), json, save, tuple(args.why))

    return supervised(program, args.steps, lambda *result: report(request, *result))


def _require_outputs(paths: list[Path], script: Path) -> None:
    from gradlab._cli import outputs

    for path in paths:
        outputs.require_file(path)
        # `--json train.py config.py` is a forgotten file name, not a wish to lose train.py.
        if path.suffix == ".py" or (path.exists() and path.samefile(script)):
            raise UsageError(f"will not write to {path}, a Python script: name a .json file")
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise UsageError(f"--json and --save both name {paths[0]}")
