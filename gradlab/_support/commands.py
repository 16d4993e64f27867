"""What all commands share: the failures that end one, and the parser of its arguments."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any, NoReturn


class CommandError(Exception):
    """Ends a command with its exit code. It has no message if the cause is printed already."""

    exit_code: int


class UsageError(CommandError):
    """Wrong usage or input."""

    exit_code = 2


class ScriptError(CommandError):
    """The training script failed."""

    exit_code = 3


class Parser(argparse.ArgumentParser):
    """An argument parser that raises UsageError where argparse would exit.

    With `runs_program`, options end at SCRIPT or `-m`, and the rest is left in `program`.
    The options' own words are in `own_words`.
    """

    def __init__(self, *, runs_program: bool = False, **options: Any) -> None:
        super().__init__(allow_abbrev=not runs_program, **options)
        self._runs_program = runs_program

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self._runs_program:
            return super().parse_known_args(args, namespace)
        # argparse.REMAINDER would drop a `--` from the script's arguments.
        args = list(sys.argv[1:] if args is None else args)
        end = 0
        while end < len(args) and _is_option(args[end]):
            action = self._option_string_actions.get(args[end])
            end += 2 if action is not None and action.nargs != 0 else 1
        namespace, unknown = super().parse_known_args(args[:end], namespace)
        if unknown:
            self.error(f"unknown option {unknown[0]}; the script's own options go after its name")
        namespace.own_words, namespace.program = args[:end], args[end:]
        return namespace, []


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def file_path(text: str) -> Path:
    """An option's file, with `~` expanded: no shell does that in a cell, or after `--html=`."""
    return Path(os.path.expanduser(text))


def _is_option(argument: str) -> bool:
    return argument.startswith("-") and argument not in ("-", "--") and argument[:2] != "-m"
