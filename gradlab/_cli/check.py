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
    add(
        "--deep",
        type=_step_range,
        default=(0, 0),
        metavar="FROM:TO",
        help="also trace steps FROM to TO-1 in full; leave out either end for no limit",
    )
    add("--processes", type=positive, metavar="N", help="run as N local ranks, like torchrun")
    add(
        "--attribute",
        action="store_true",
        help="measure how hard each loss pushes each module; costs extra backward passes",
    )
    add("--html", type=Path, metavar="FILE", help="also write the report as one HTML file")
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
    from gradlab._cli.autosave import Autosave
    from gradlab._cli.check_report import Request, report
    from gradlab._cli.late_watch import LateWatch
    from gradlab._cli.live import Herald, Lookout
    from gradlab._cli.settings import Settings
    from gradlab._cli.supervise import supervised
    from gradlab._rules import selection

    rank, size = _place_in_job()
    if size > 1 and args.processes:
        raise UsageError(f"a launcher has already started {size} ranks: leave out --processes")
    if size > 1 or (args.processes or 1) > 1:
        from gradlab._cli import job
    if args.html:
        import gradlab._views.report.page  # noqa: F401

    program = programs.find(args.program)
    try:
        rules = selection.choose(program.folder, args.select, args.ignore)
        selection.require_valid_comments(program.file)
    except selection.SelectionError as error:
        raise UsageError(str(error)) from None
    files = {"--json": args.json, "--save": args.save, "--html": args.html}
    if rank == 0:  # the only one that writes
        _require_outputs({flag: path for flag, path in files.items() if path}, program.file)
    # Absolute, because the script may change directory.
    json, save, html = (path and path.absolute() for path in files.values())
    request = Request(rules, Path.cwd(), json, save, tuple(args.why), html, program.file.name)
    processes = max(size, args.processes or 1)
    command = [*(("--processes", str(processes)) if processes > 1 else ()), *args.program]
    settings = Settings(
        command, list(rules), args.steps, args.deep, args.attribute, save and str(save)
    )

    if size > 1:
        return job.check_launched(request, args.program, settings, rank, size)
    if processes > 1:
        return job.check_local(request, args.program, settings, processes)
    herald = Herald()
    saving = [Autosave(save, herald.say)] if save else []
    watch = LateWatch(settings, program.roots, [*saving, Lookout(rules, herald.announce)])
    return supervised(program, watch, lambda *result: report(request, *result))


def _step_range(text: str) -> tuple[int, int]:
    first, colon, last = text.partition(":")
    if not colon or not all(end.isdecimal() for end in (first, last) if end):
        raise argparse.ArgumentTypeError(
            f"expected steps as FROM:TO, such as 100:110, 100: or :50, not {text!r}"
        )
    start, stop = int(first or 0), min(int(last or sys.maxsize), sys.maxsize)
    if start >= stop:
        raise argparse.ArgumentTypeError(
            f"{text} holds no step, since TO is left out: step {start} alone is {start}:{start + 1}"
        )
    return start, stop


def _place_in_job() -> tuple[int, int]:
    """This process's rank and the number of ranks, if a launcher started it."""
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not (rank.isdecimal() and size.isdecimal()):
        return 0, 1
    if int(rank) >= int(size):
        raise UsageError(f"RANK is {rank}, but WORLD_SIZE is only {size}")
    return int(rank), int(size)


def _require_outputs(paths: dict[str, Path], script: Path) -> None:
    from gradlab._cli import outputs

    taken: dict[str, str] = {}
    for flag, path in paths.items():
        outputs.require_file(path)
        # `--json train.py config.py` is a forgotten file name, not a wish to lose train.py.
        if path.suffix == ".py" or (path.exists() and path.samefile(script)):
            kind = "an .html" if flag == "--html" else "a .json"
            raise UsageError(f"will not write to {path}, a Python script: name {kind} file")
        if (other := taken.setdefault(os.path.realpath(path), flag)) != flag:
            raise UsageError(f"{other} and {flag} both name {path}")
