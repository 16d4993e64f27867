"""Runs a case's script and takes a measurement of it, in this process or on several ranks."""

import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gradlab._launch import program
from gradlab._launch.job import RankError, results
from gradlab._launch.messages import Ending
from gradlab._launch.task import Task
from gradlab._support.commands import ScriptError, UsageError
from gradlab._teaching.experiment import Plan

Result = TypeVar("Result")


@dataclass
class Measurement(Task):
    """Calls a function that runs the case's script. Its result is what the function returns."""

    function: str  # as `module:name`
    plan: Plan
    skips_shutdown = True  # a gloo thread that drops a tensor in Python's shutdown aborts it
    _measured = None

    def run(self) -> None:
        import torch.distributed as dist

        self._measured = msgspec.msgpack.encode(pkgutil.resolve_name(self.function)(self.plan))
        if dist.is_initialized():
            dist.barrier()  # no rank leaves while another still needs it

    def result(self, ending: Ending) -> bytes | None:
        return self._measured


def measure(function: str, plan: Plan, processes: int, kind: type[Result]) -> list[Result]:
    """What `function(plan)` returns on each rank. By name, so that only the ranks import torch.

    A script that refuses its input says why itself, so that UsageError has no message.
    """
    if processes == 1:
        return [_here(pkgutil.resolve_name(function), plan)]
    try:
        measured = results(Measurement(program.find([str(plan.script)]), function, plan), processes)
    except RankError as error:
        if error.cause.ending.status != UsageError.exit_code:
            raise
        sys.stderr.write(error.stderr)
        raise UsageError from None
    return [msgspec.msgpack.decode(result or b"", type=kind) for result in measured]


def _here(function: Callable[[Plan], Result], plan: Plan) -> Result:
    try:
        return function(plan)
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code == UsageError.exit_code:
            raise UsageError from None
        details = traceback.format_exc().rstrip()
        raise ScriptError(f"{plan.script.name} failed:\n{details}") from None


def run_script(script: Path, args: Sequence[str], variables: dict[str, Any]) -> None:
    """As `python SCRIPT ARGS`. Its variables are left in `variables`, even if it raises."""
    argv, path = sys.argv, sys.path[:]
    # Siblings have everyday names such as `options`: keep them apart from this process's modules.
    is_lab = script.with_name("lab_setup.py").exists()  # which also imports from the folder above
    folders = [script.parent, script.parent.parent] if is_lab else [script.parent]
    siblings = {file.stem for folder in folders for file in folder.glob("[!_]*.py")}
    shadowed = {name: sys.modules.pop(name) for name in siblings & sys.modules.keys()}
    sys.argv = [str(script), *args]
    sys.path.insert(0, str(script.parent))
    variables.update(__name__="__main__", __file__=str(script))
    try:
        exec(compile(script.read_bytes(), script, "exec"), variables)
    finally:
        sys.argv, sys.path[:] = argv, path
        for name in siblings:
            sys.modules.pop(name, None)
        sys.modules.update(shadowed)
