"""The `gradlab` command.

Each module's `register(commands)` adds its parsers, whose default `execute` runs the command. All
are imported for `--help`, so each puts off its slow imports until it runs.
"""

import errno
import io
import os
import re
import sys
from collections.abc import Sequence

from gradlab import __version__
from gradlab._cli import check, course, diff, report, run
from gradlab._support.commands import CommandError, Parser, UsageError
from gradlab._support.stderr import conclude, drop_unwritable, say, write
from gradlab._support.wording import printable

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOCAL_RANK = re.compile(r"--local[-_]rank=\d+")  # some launchers put it first, for the script


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(argv)
    finally:
        drop_unwritable()


def _run(argv: Sequence[str] | None) -> int:
    parser = Parser(
        prog="gradlab",
        description="A gradient-flow debugger and teaching tool for PyTorch.",
        epilog="Debug with: gradlab check train.py. Learn with: gradlab lessons",
    )
    parser.add_argument("--version", action="version", version=f"gradlab {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    for module in (check, diff, report, run, course):
        module.register(commands)
    words = [*(sys.argv[1:] if argv is None else argv)]
    for_script = [words.pop(0)] if words[1:2] == ["check"] and _LOCAL_RANK.match(words[0]) else []
    try:
        args = parser.parse_args(words)
        if args.command is None:
            parser.print_help()
            return 0
        if args.command == "check":  # stdout is the user's script's
            return check.execute(args, for_script)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a path may not fit the encoding
        status: int = args.execute(args)
        sys.stdout.flush()
        return status
    except CommandError as error:
        if error.args:
            _fail(str(error))
        return error.exit_code
    except KeyboardInterrupt:
        say("gradlab: interrupted")
        return 130
    except BrokenPipeError:  # as in `gradlab list | head -1`
        _drop_stdout()
        return 141
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        _fail(f"cannot write to {error.filename or 'the output'}: {error.strerror}")
        if write(sys.stdout, "") is not None:
            _drop_stdout()
        return UsageError.exit_code


def _fail(message: str) -> None:
    conclude(f"gradlab: error: {message}\n", f"error: {printable(message)}")


def _drop_stdout() -> None:
    """Send stdout to the null device, or Python's last flush at exit would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
