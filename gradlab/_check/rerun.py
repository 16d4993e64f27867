"""The runs that `gradlab diff` compares: it loads a saved trace, or runs a script, perhaps again.

A script runs in processes of its own, and its records come back with sketches of its tensors.
"""

import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradlab._check.members import members
from gradlab._check.report import held_back_lines
from gradlab._check.request import Request, add_options
from gradlab._check.script import CheckedScript
from gradlab._check.watch import WatchOnImport
from gradlab._launch.backups import Backups
from gradlab._launch.command_line import launcher_command
from gradlab._launch.job import environments, started
from gradlab._launch.program import find
from gradlab._launch.task import Announce
from gradlab._support.commands import Parser, ScriptError, UsageError, positive
from gradlab._support.outputs import TRACE
from gradlab._support.secrets import masked
from gradlab._support.stderr import say
from gradlab._support.wording import command_line, printable
from gradlab._trace import storage
from gradlab._trace.record import Record
from gradlab._trace.sketches import RerunFailed, Variant

_REPORT_OPTIONS = ("attribute", "dump", "html", "json", "save", "select", "ignore", "why", "strict")


@dataclass
class SketchedScript(CheckedScript):
    """A checked script that also takes sketches, perhaps as a variant of itself."""

    processes: int = 1
    variant: Variant = Variant()  # noqa: RUF009 (it is a tuple)

    def _checking(
        self, request: Request, announce: Announce, rank: int | None, **options: Any
    ) -> WatchOnImport:
        options |= {"observers": self._observers(), "traces_measured": False, "judges": False}
        return super()._checking(replace(request, replay=False), announce, rank, **options)

    def _observers(self) -> Iterator[type]:
        """A generator, so that torch is imported only once the script has done so."""
        from gradlab._experiments.sketching.observer import sketcher

        yield sketcher(self.variant)


def find_run(label: str, text: str, steps: int | None) -> SketchedScript | Record:
    """What an argument of `gradlab diff` names. Nothing runs yet."""
    try:
        is_file = os.path.isfile(text)
        holds_trace = is_file and os.path.getsize(text) and TRACE.may_replace(Path(text))
        if holds_trace or (text.endswith(".json") and (is_file or " " not in text)):
            return _loaded(text, steps)
        # Windows' backslashes are no escapes.
        words = [text] if is_file else shlex.split(text.replace(os.sep, "/"))
        return _script(words, steps)
    except OSError as error:
        raise UsageError(f"{label}: cannot read {text}: {error.strerror}") from None
    except (ValueError, UsageError) as error:
        raise UsageError(f"{label}: {error}") from None


def records_of(run: SketchedScript | Record, label: str, purpose: str = "") -> list[Record]:
    """One record for each process that trained. Messages call the run `label`."""
    if isinstance(run, Record):
        return [run]
    ranks = f" on {run.processes} ranks" if run.processes > 1 else ""
    words = command_line([*run.program.name, *run.program.argv[1:]])
    say(f"gradlab: running {label}{ranks}{purpose}: {printable(words)}")
    envs = environments(run.processes) if ranks else [os.environ]
    with started(run, envs) as launcher, launcher.settling(run.backups) as files:
        outcomes = launcher.gather()
    if files.problems:
        raise UsageError("; ".join(files.problems))
    if not run.backups.unasked:
        for line in held_back_lines(files, run.request.base):
            say(f"gradlab: in {label}, {line}")
    launcher.raise_if_interrupted()
    ran = members(outcomes, run.processes, None)
    if (ending := ran.cause.ending).kind not in ("finished", "limit"):
        raise ScriptError(f"{label} failed: {ending.detail}\n{ending.traceback}".rstrip())
    if ran.problems:
        raise UsageError("; ".join(ran.problems))
    return [record for _, record, _ in ran.traces] or [Record()]


def rerun(run: SketchedScript, label: str, variant: Variant) -> list[Record]:
    """Run a script again, and undo all that it writes."""
    request, close = run.request, variant.deep
    request = replace(request, steps=min(filter(None, (request.steps, variant.steps, sys.maxsize))))
    changes = [f"in {variant.precision}"] * bool(variant.precision)
    changes += ["with dropout off"] * (variant.dropout_off is not None)
    request = replace(request, eager=request.eager or bool(changes))
    if close:
        request = replace(request, deep=(close.start, close.stop))
    purpose = " and ".join(changes) or ("to look closer" if close else "to see whether it repeats")
    again = replace(run, request=request, variant=variant, backups=Backups.new(unasked=True))
    try:
        return records_of(again, label, f" again, {purpose}")
    except ScriptError as error:
        cause = str(error).rstrip().rpartition("\n")[2]
        raise RerunFailed(
            f"{label} failed when it ran again {purpose}: {masked(cause, run.program.argv[1:])}"
        ) from None


def _loaded(path: str, steps: int | None) -> Record:
    record = storage.load(path)
    record.sketches = {}  # no saved trace has any that gradlab wrote
    if steps is not None:
        record.steps = min(record.steps, steps)
        record.events = [event for event in record.events if event.step < steps]
        record.fingerprint = [mark for mark in record.fingerprint if mark.steps <= steps]
    return record


def _script(words: list[str], steps: int | None) -> SketchedScript:
    parser = Parser(prog="gradlab check", runs_program=True, add_help=False)
    add_options(parser)
    parser.add_argument("--processes", type=positive, default=1)
    parser.add_argument("--strict", action="store_true")
    args = parser.parse_args(words)
    if os.environ.get("WORLD_SIZE", "1") != "1" or launcher_command(args.program):
        raise UsageError("`gradlab diff` starts its own ranks: use --processes, and no launcher")
    for name in _REPORT_OPTIONS:
        if getattr(args, name):
            raise UsageError(f"--{name} is for the report of `gradlab check`: leave it out")
    program = find(args.program)
    args.steps = min(filter(None, (steps, args.steps)), default=None)
    request = Request.of(args, (), "", *program.name)
    return SketchedScript(program, request, Backups.new(), args.processes)
