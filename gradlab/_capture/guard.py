"""The guard that all of gradlab's own code runs under, while the user's code is on the stack."""

import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from gradlab._capture.torch_internals import never_compile, no_dispatch_modes, no_function_modes
from gradlab._stderr import say
from gradlab._trace.record import Record
from gradlab._wording import printable

Result = TypeVar("Result")


class Guard:
    """Runs gradlab's code one thread at a time, unseen by torch modes, and unable to raise.

    It owns the lock that protects all of a watch's state, and whether the watch is still on. After
    a fault it turns the watch off and writes `record.failure`, and training goes on unwatched.
    """

    def __init__(self, record: Record) -> None:
        self.on = True
        self._record = record
        self._lock = threading.RLock()

    def run(self, action: Callable[..., Result], *args: Any) -> Result | None:
        """The action's result, or None if it failed or the watch is off."""
        if not self.on:
            return None
        try:
            with self._lock, no_function_modes(), no_dispatch_modes():
                return action(*args) if self.on else None
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            file = Path(place.filename).name
            self.give_up(f"{type(error).__name__}: {error} ({file}:{place.lineno})")
            return None

    def give_up(self, reason: str) -> None:
        self.on, self._record.failure = False, reason
        say(
            f"gradlab stopped watching after a fault of its own: {printable(reason)}."
            " Training goes on; nothing after this point is checked."
        )


never_compile(Guard.run, nor_its_calls=True)
