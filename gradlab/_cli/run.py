"""`gradlab run`: reads and validates the request, then hands it to the runner for that case."""

import argparse
import atexit
import contextlib
import gc
from pathlib import Path
from typing import Any

import gradlab._cases.fashion_mnist as fashion_mnist
import gradlab._cases.options as options
import gradlab._cases.requirements as requirements
from gradlab._support.commands import Parser, UsageError
from gradlab._teaching import catalogue

_FLAGS = options.EVERY | {
    "--processes": {
        "type": options.positive,
        "default": 1,
        "metavar": "N",
        "help": "run as N local DDP ranks",
    },
    "--graph": {
        "choices": ("gradlab", "torchviz"),
        "default": "gradlab",
        "help": "draw the graph coloured by loss (the default), or as torchviz does",
    },
}
_COUNTS = ("--processes", "--steps", "--batch-size")
_USAGE = "%(prog)s NAME [options]"
_DESCRIPTION = (
    "Run a case or a lab and show its gradients. Without --backward, case-a to case-d compare all"
    " five ways to call backward. A lab has options of its own: see `gradlab run NAME --help`."
)


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "run",
        help="run a case or a lab and show its gradients",
        usage=_USAGE,
        description=_DESCRIPTION,
    )
    parser.add_argument(
        "name",
        nargs=argparse.PARSER,
        action=_ReadRest,
        metavar="NAME",
        help="a case or a lab from `gradlab list`, such as case-c",
    )
    _add_options(parser)
    parser.set_defaults(execute=execute)


class _ReadRest(argparse.Action):
    """NAME decides who reads the options after it: a lab's --steps or --help is its own."""

    def __call__(self, parser: Any, args: Any, values: Any, option: str | None = None) -> None:
        args.name, *rest = values
        if isinstance(catalogue.find(args.name), catalogue.Lab):
            reader = Parser(prog=parser.prog, add_help=False)
            reader.allow_abbrev = False
            reader.add_argument("--processes", type=options.positive)
            reader.add_argument("--out", type=Path)
            reader.add_argument("--json", type=Path)
            _, args.lab_args = reader.parse_known_args(rest, args)
        else:
            reader = Parser(prog=parser.prog, usage=_USAGE, description=_DESCRIPTION)
            _add_options(reader)
            reader.parse_args(rest, args)


def _add_options(parser: argparse.ArgumentParser) -> None:
    groups: dict[str, argparse._ActionsContainer] = {}
    for name, flags in (
        ("latent-diffusion", options.DIFFUSION),
        ("zero-multi-model", options.ZERO),
    ):
        groups |= dict.fromkeys(flags, parser.add_argument_group(f"options of {name}"))
    for flag, spec in _FLAGS.items():
        # A default of None shows that the user did not give the option.
        groups.get(flag, parser).add_argument(flag, **spec | {"default": None})
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")


def execute(args: argparse.Namespace) -> int:
    from gradlab._support import outputs

    outputs.require_working_folder()
    case = catalogue.find(args.name)
    is_lab = isinstance(case, catalogue.Lab)
    script_args = _lab_options(case, args) if is_lab else _settle_options(case, args)
    if problem := requirements.missing(*case.needs):
        raise UsageError(problem)
    if not is_lab:
        _require_data(args)
    elif {"-h", "--help"} & {*script_args}:
        return _show_help(case)
    outputs.require_folder(args.out)
    if args.json:
        outputs.require_output(args.json, outputs.RESULTS)
        if args.out.resolve().is_relative_to(args.json.resolve()):
            raise UsageError(f"cannot write to {args.json}: --out needs it as a folder")

    atexit.register(gc.freeze)  # spares the exit a slow, pointless collection of torch's objects
    if isinstance(case, catalogue.WiringCase):
        from gradlab._teaching.run_wiring import run_wiring

        return run_wiring(case, args, script_args)
    from gradlab._teaching.run_claims import run_claims

    return run_claims(case, args, script_args)


def _require_data(args: argparse.Namespace) -> None:
    try:
        _, labels = fashion_mnist.read(args.data or fashion_mnist.BUNDLED)
    except fashion_mnist.DataError as error:
        raise UsageError(str(error)) from None
    if problem := options.batch_problem(args.batch_size, args.processes, len(labels)):
        raise UsageError(problem)


def _show_help(lab: catalogue.Case) -> int:
    from gradlab._teaching.script import run_script

    with contextlib.suppress(SystemExit):
        run_script(lab.script, ["--help"], {})
    ranks = " and --processes N" if "--processes" in lab.flags else ""
    print(f"\n`gradlab run {lab.name}` takes these, and also --json FILE{ranks}.")
    return 0


def _lab_options(lab: catalogue.Case, args: argparse.Namespace) -> list[str]:
    """Everything but --json and --processes, for the lab itself to accept or refuse."""
    args.processes = args.processes or lab.ranks
    args.out = args.out or _FLAGS["--out"]["default"]
    if args.processes != lab.ranks and "--processes" not in lab.flags:
        raise UsageError(f"{lab.name} has no --processes; see `gradlab run {lab.name} --help`")
    given = {flag: getattr(args, options.destination(flag)) for flag in _FLAGS}
    del given["--processes"]
    return [f"{flag}={value}" for flag, value in given.items() if value is not None] + args.lab_args


def _settle_options(case: catalogue.Case, args: argparse.Namespace) -> list[str]:
    """Fill in the defaults, refuse what the case would ignore, and return the script's share."""
    script_args = []
    for flag, spec in _FLAGS.items():
        name = options.destination(flag)
        value, default = getattr(args, name), spec.get("default")
        if flag == "--processes":
            default = case.ranks
        if value is None:
            if flag != "--backward":  # there, no choice means every choice
                setattr(args, name, default)
        elif flag not in case.flags:
            # Every case accepts --out, and a count that says what it does anyway.
            if flag != "--out" and not (flag in _COUNTS and value == default):
                takes = ", ".join([*case.flags, "--json"])
                raise UsageError(f"{case.name} has no {flag}; it takes {takes}")
        elif flag in options.EVERY:
            script_args.append(f"{flag}={value}")
    return script_args
