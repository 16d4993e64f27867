"""The `gradlab` command.

A command is a module with `register(commands)`, listed in COMMANDS. Every one is imported for
`--help`, so each puts off its slow imports until it runs.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from gradlab import __version__
from gradlab._cli import list_cases, run
from gradlab._cli.errors import CommandError, UsageError

COMMANDS = (list_cases, run)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="gradlab",
        description="A gradient-flow debugger and teaching tool for PyTorch.",
        epilog="Start with: gradlab run case-c",
    )
    parser.add_argument("--version", action="version", version=f"gradlab {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in COMMANDS:
        command.register(commands)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit the encoding
    try:
        args = parser.parse_args(argv)
        if "execute" not in args:
            parser.print_help()
            return 0
        status: int = args.execute(args)
        sys.stdout.flush()
        return status
    except CommandError as error:
        print(f"gradlab: error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("gradlab: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `gradlab list | head -1`; Python flushes once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
