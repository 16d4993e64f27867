"""`gradlab check`: validates the request, runs the script under watch, and reports."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gradlab import __version__
from gradlab._check.request import Request, add_options, require_outputs
from gradlab._support.commands import UsageError, file_path, positive


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "check",
        runs_program=True,
        help="run a training script and find its gradient faults",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]\n"
        "       %(prog)s [OPTIONS] (torchrun | accelerate launch | deepspeed) ...",
        description="Run an unmodified training script as `python` would, and name the lines that"
        " harm its gradients. The report goes to stderr. Everything after SCRIPT or MODULE is"
        " passed to the script. Under a launcher, all ranks share one report.",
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
    # Not for users: the folder of the `gradlab check` that started this rank's launcher.
    parser.add_argument("--front", type=Path, help=argparse.SUPPRESS)
    parser.set_defaults(execute=execute)


def execute(args: argparse.Namespace, for_script: Sequence[str] = ()) -> int:
    """`for_script` is what a launcher has put ahead of the script's own arguments."""
    # All before the script runs: its folder may hold modules named like those that these need.
    from gradlab._check import script
    from gradlab._diagnosis import selection
    from gradlab._launch.backups import Backups
    from gradlab._launch.command_line import launcher_command
    from gradlab._launch.front import Front, outlet
    from gradlab._launch.place import rank_and_size
    from gradlab._launch.program import find
    from gradlab._launch.task import Task
    from gradlab._support.outputs import require_working_folder

    require_working_folder()
    launcher = launcher_command(args.program)
    if launcher and args.processes:
        raise UsageError(f"{launcher.name} starts the ranks: leave out --processes")
    rank, size = rank_and_size()
    if size > 1 and args.processes:
        raise UsageError(f"a launcher has already started {size} ranks: leave out --processes")
    if args.pdb and (launcher or max(size, args.processes or 1) > 1):
        raise UsageError("--pdb needs the terminal to itself: run one process")
    if args.html:
        import gradlab._views.report.page  # noqa: F401

    if launcher:
        program = find(launcher.target) if launcher.target else launcher.as_program()
    else:
        program = find(args.program)
        program = replace(program, argv=(program.argv[0], *for_script, *program.argv[1:]))
    try:
        rules = selection.choose(program.folder, args.select, args.ignore)
        selection.require_valid_comments(program.source(), str(program.file))
    except selection.SelectionError as error:
        raise UsageError(str(error)) from None
    if rank == 0:  # the only one that writes
        require_outputs(args, program.file)
    if launcher and launcher.target:
        return Front(Task(program)).run(
            launcher.name,
            lambda folder: launcher.with_gradlab(["check", f"--front={folder}", *args.own_words]),
        )
    processes = max(size, args.processes or 1)
    request = replace(
        Request.of(args, rules, program.file.name, *program.name),
        arguments=program.argv[1:],
        script=program.file.absolute(),
        version=__version__,
    )
    task = script.CheckedScript(program, request, Backups.new())
    out = outlet(args.front, rank)
    if processes == 1:
        return script.check_here(task, out)
    return script.check_ranks(task, processes, rank if size > 1 else None, out)
