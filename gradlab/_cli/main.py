"""The `gradlab` command.

A command is a module with `register(commands)`, which adds one parser, and `execute(args)`. All
are imported for `--help`, so each puts off its slow imports until it runs.
"""

import io
import os
import sys
from collections.abc import Sequence

from gradlab import __version__
from gradlab._cli import check, copy, explain, lessons, list_cases, report, run
from gradlab._command.errors import CommandError
from gradlab._command.parser import Parser

COMMANDS = (check, copy, explain, lessons, list_cases, report, run)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(
        prog="gradlab",
        description="A gradient-flow debugger and teaching tool for PyTorch.",
        epilog="Debug with: gradlab check train.py. Learn with: gradlab lessons",
    )
    parser.add_argument("--version", action="version", version=f"gradlab {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for command in COMMANDS:
        command.register(commands)
    try:
        args = parser.parse_args(argv)
        if args.command is None:
            parser.print_help()
            return 0
        command = dict(zip(commands.choices, COMMANDS, strict=True))[args.command]
        if command is check:  # stdout is the user's script's
            return check.execute(args)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit the encoding
        status: int = command.execute(args)
        sys.stdout.flush()
        return status
    except CommandError as error:
        if error.args:
            print(f"gradlab: error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("gradlab: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `gradlab list | head -1`; Python flushes once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
