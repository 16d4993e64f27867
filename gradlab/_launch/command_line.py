"""Reads the command line of torchrun, `accelerate launch` or deepspeed, and puts gradlab into it.

Their own parsers would take seconds to import, so the script is found by its place and its suffix.
"""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from gradlab._launch.program import Program, find
from gradlab._support.commands import UsageError

_MODULES = {
    ("torchrun",): "torch.distributed.run",
    ("accelerate", "launch"): "accelerate.commands.launch",
    ("accelerate-launch",): "accelerate.commands.launch",
    ("deepspeed",): "deepspeed.launcher.runner",
}
_ALL_MODULES = {*_MODULES.values(), "torch.distributed.launch"}
_MODULE_FLAGS = {"-m", "--module"}
_NO_PYTHON = re.compile(r"--(no.python|run.path)")


@dataclass(frozen=True)
class LauncherCommand:
    """A launcher's command line, in three parts."""

    name: str  # as the user calls it
    module: str
    start: tuple[str, ...]  # the words that start the launcher
    options: tuple[str, ...]
    # `SCRIPT ARGS` or `-m MODULE ARGS`. Empty if the ranks are not started as `python SCRIPT`.
    target: tuple[str, ...] = ()

    def with_gradlab(self, arguments: Sequence[str]) -> list[str]:
        """The command under which each rank runs `gradlab ARGUMENTS SCRIPT ARGS`."""
        return [*self.start, "--module", *self.options, "gradlab", *arguments, *self.target]

    def as_program(self) -> Program:
        """The launcher itself as the script, whose children are followed. It is no user's code."""
        return replace(find(["-m", self.module, *self.options]), roots=())


def launcher_command(words: Sequence[str]) -> LauncherCommand | None:
    """What the words after gradlab's options say, if they start a launcher."""
    words = [*words[1:]] if words[:1] == ["--"] else [*words]
    if (found := _launcher(words)) is None:
        return None
    name, module, start, rest = found
    package = module.partition(".")[0]
    if start[0] == sys.executable and find_spec(package) is None:
        raise UsageError(f"{name} is not installed beside gradlab: pip install {package}")
    place = _place_of_script(rest)
    if any(map(_NO_PYTHON.fullmatch, rest[:place])):
        return LauncherCommand(name, module, start, tuple(rest))
    if place is None:
        raise UsageError(f"name a script for {name}, as in `gradlab check {name} ... train.py`")
    options = tuple(word for word in rest[:place] if word not in _MODULE_FLAGS)
    flag = ["-m"] if len(options) < place else []
    return LauncherCommand(name, module, start, options, (*flag, *rest[place:]))


def _launcher(words: list[str]) -> tuple[str, str, tuple[str, ...], list[str]] | None:
    """Its name, its module, what starts it, and its arguments. A bare name means gradlab's own."""
    if not words:
        return None
    program, is_path = Path(words[0]).name.removesuffix(".exe"), bool(os.path.dirname(words[0]))
    for name, module in _MODULES.items():
        if (program, *words[1 : len(name)]) == name:
            start = tuple(words[: len(name)]) if is_path else (sys.executable, "-P", "-m", module)
            return " ".join(name), module, start, words[len(name) :]
    python = sys.executable
    if re.fullmatch(r"python[\d.]*", program):
        python, words = words[0] if is_path else python, words[1:]
        words = words[1:] if words[:1] == ["-u"] else words
    if len(words) > 1 and words[0] == "-m" and words[1] in _ALL_MODULES:
        return f"-m {words[1]}", words[1], (python, *words[:2]), words[2:]
    return None


def _place_of_script(words: list[str]) -> int | None:
    """The first word that is neither an option nor, by the look of it, an option's value."""
    for place, word in enumerate(words):
        if word.startswith("-"):
            continue
        before = words[place - 1] if place else "--"
        if not before.startswith("-") or "=" in before or before in ("--", *_MODULE_FLAGS):
            return place
        if word.endswith(".py"):
            return place
        if _MODULE_FLAGS & {*words[:place]}:
            with suppress(UsageError):
                find(["-m", word])
                return place
    return None
