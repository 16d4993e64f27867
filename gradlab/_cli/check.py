"""`gradlab check`: validates the request, runs the script under watch, and reports."""

import argparse
import os
import sys
from dataclasses import replace

from gradlab import __version__
from gradlab._check.request import Request, add_options, require_outputs
from gradlab._support.commands import UsageError, file_path, positive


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
        " failed and no rule explains why, 4 with --strict, the check was incomplete.",
    )
    add_options(parser)
    parser.add_argument(
        "--processes", type=positive, metavar="N", help="run as N local ranks, like torchrun"
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="exit with 4 instead of 0 if nothing was checked, watching stopped early, or a"
        " process that trained was not watched",
    )
    parser.add_argument(
        "--pdb",
        action="store_true",
        help="stop in the debugger at the first error or warning, and after a crash",
    )
    parser.add_argument(
        "--format",
        choices=("full", "concise", "github"),
        default="full",
        help="concise gives file:line:col for editors, and github annotations for GitHub Actions",
    )
    parser.add_argument(
        "--sarif", type=file_path, metavar="FILE", help="also write the findings as SARIF 2.1.0"
    )
    parser.set_defaults(execute=execute)


def execute(args: argparse.Namespace) -> int:
    # All before the script runs: its folder may hold modules named like those that these need.
    if not sys.flags.safe_path:
        sys.path[0] = os.devnull  # `python -m gradlab` put the working folder there
    from gradlab._check import script
    from gradlab._diagnosis import selection
    from gradlab._launch.backups import Backups
    from gradlab._launch.program import find
    from gradlab._support.outputs import require_working_folder

    require_working_folder()
    rank, size = _place_in_job()
    if size > 1 and args.processes:
        raise UsageError(f"a launcher has already started {size} ranks: leave out --processes")
    if args.pdb and max(size, args.processes or 1) > 1:
        raise UsageError("--pdb needs the terminal to itself: run one process")
    if args.html:
        import gradlab._views.report.page  # noqa: F401

    program = find(args.program)
    try:
        rules = selection.choose(program.folder, args.select, args.ignore)
        selection.require_valid_comments(program.source(), str(program.file))
    except selection.SelectionError as error:
        raise UsageError(str(error)) from None
    if rank == 0:  # the only one that writes
        require_outputs(args, program.file)
    processes = max(size, args.processes or 1)
    request = replace(
        Request.of(args, rules, program.file.name, *program.name),
        arguments=program.argv[1:],
        script=program.file.absolute(),
        version=__version__,
    )
    task = script.CheckedScript(program, request, Backups.new())
    if processes == 1:
        return script.check_here(task)
    return script.check_ranks(task, processes, rank if size > 1 else None)


def _place_in_job() -> tuple[int, int]:
    """This process's rank and the number of ranks, if a launcher started it."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not (rank.isdecimal() and size.isdecimal()):
        return 0, 1
    if int(rank) >= int(size):
        raise UsageError(f"RANK is {rank}, but WORLD_SIZE is only {size}")
    return int(rank), int(size)
