"""`gradlab run`: reads and validates the request, then hands it to the runner for that case."""

import argparse
import atexit
import gc
from pathlib import Path

import gradlab._cases.fashion_mnist as fashion_mnist
import gradlab._cases.options as options
import gradlab._cases.requirements as requirements
from gradlab._cli import catalogue
from gradlab._cli.errors import UsageError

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


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "run",
        help="run a case and show its gradients",
        description="Run a case and show its gradients. Without --backward, case-a to case-d"
        " compare all five ways to call backward.",
    )
    parser.add_argument("name", metavar="NAME", help="a case from `gradlab list`, such as case-c")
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
    parser.set_defaults(execute=execute)


def execute(args: argparse.Namespace) -> int:
    from gradlab._cli import outputs

    case = catalogue.find(args.name)
    script_args = _settle_options(case, args)
    if problem := requirements.missing(*case.needs):
        raise UsageError(problem)
    try:
        _, labels = fashion_mnist.read(args.data or fashion_mnist.BUNDLED)
    except fashion_mnist.DataError as error:
        raise UsageError(str(error)) from None
    if problem := options.batch_problem(args.batch_size, args.processes, len(labels)):
        raise UsageError(problem)
    outputs.require_folder(args.out)
    if args.json:
        outputs.require_file(args.json)
        if args.out.resolve().is_relative_to(args.json.resolve()):
            raise UsageError(f"cannot write to {args.json}: --out needs it as a folder")

    atexit.register(gc.freeze)  # spares the exit a slow, pointless collection of torch's objects
    if isinstance(case, catalogue.WiringCase):
        from gradlab._cli.run_wiring import run_wiring

        return run_wiring(case, args, script_args)
    from gradlab._cli.run_claims import run_claims

    return run_claims(case, args, script_args)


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
