"""The `gradlab` command.

A command is a module with `register(commands)`, listed in COMMANDS. Every one is imported for
`--help`, so each puts off its slow imports until it runs.
"""

import io
import os
import sys
from collections.abc import Sequence

from gradlab import __version__
from gradlab._cli import check, copy, explain, lessons, list_cases, report, run
from gradlab._cli.errors import CommandError
from gradlab._cli.parser import Parser

COMMANDS = (check, copy, explain, lessons, list_cases, report, run)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="gradlab",
        description="A gradient-flow debugger and teaching tool for PyTorch.",
        epilog="Debug with: gradlab check train.py. Learn with: gradlab lessons",
    )
    parser.add_argument("--version", action="version", version=f"gradlab {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command in COMMANDS:
        command.register(commands)
    try:
        args = parser.parse_args(argv)
        if "execute" not in args:
            parser.print_help()
            return 0
        if "program" in args:  # stdout is the user's script's
            return int(args.execute(args))
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit the encoding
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
