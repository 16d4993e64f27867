"""What a process is started to do, and the file in which a rank is told."""

import json
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import msgspec

from gradlab._launch.messages import Ending, Notice, Outcome
from gradlab._launch.program import Program

Announce = Callable[[Sequence[Notice]], None]


@dataclass
class Task:
    """Runs a program as `python` would. A subclass adds what to measure, and a result.

    A rank gets a copy of the fields, as JSON, so state belongs in other attributes.
    """

    program: Program
    skips_shutdown: ClassVar[bool] = False  # a rank exits as soon as it has handed in its result

    def prepare(self, announce: Announce, rank: int | None = None) -> None:
        """Called first, in the process that will run the task."""

    def run(self) -> None:
        self.program.run()

    def is_limit(self, error: BaseException | None) -> bool:
        """Whether the task raised this itself, to end the program at a step limit."""
        return False

    def stopping(self) -> None:
        """Called just before a signal, which would kill plain Python, is raised in the program."""

    def script_ended(self, ending: Ending) -> None:
        """Called when the program's main thread is done."""

    def settle(self, ending: Ending) -> None:
        """Called after the program's threads and exit handlers. A signal may cut it short."""

    def finish(self) -> None:
        """Called last."""

    def follow(
        self, announce: Announce, trains: Callable[[int], None], at_limit: Callable[[], None]
    ) -> None:
        """In place of `prepare` and `run`, in a child of the program that has imported torch.

        It calls `trains` with its rank once it begins to, and `at_limit` instead of raising.
        """

    def meant_to_train(self) -> bool:
        """Whether this child had set up for training, so that its failure belongs in the report."""
        return False

    def children(self) -> tuple[Outcome, ...]:
        """What became of the program's children that trained."""
        return ()

    def result(self, ending: Ending) -> bytes | None:
        """What a rank hands in. One that fails or hangs is also asked before `finish`."""
        return None


def write_task(task: Task, file: Path) -> None:
    # Not msgspec's JSON, which refuses an argument or a path that is not UTF-8.
    name = f"{type(task).__module__}:{type(task).__name__}"
    file.write_text(json.dumps([name, msgspec.to_builtins(task, enc_hook=str)]))


def read_task(file: Path) -> Task:
    name, fields = json.loads(file.read_text())
    return msgspec.convert(fields, pkgutil.resolve_name(name), dec_hook=lambda _, text: Path(text))
