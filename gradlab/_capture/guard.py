"""The guard that all of gradlab's own code runs under, while the user's code is on the stack."""

import re
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from gradlab._capture.torch_internals import (
    dispatch_mode_count,
    never_compile,
    no_dispatch_modes,
    no_function_modes,
)
from gradlab._support.secrets import masked
from gradlab._support.stderr import say
from gradlab._support.wording import printable
from gradlab._trace.record import Record

Result = TypeVar("Result")

_PACKAGE = str(Path(__file__).parents[1])
# How a device reports a kernel that failed after its launch had returned.
_KERNEL_FAILED = re.compile(
    "device-side assert|illegal memory access|illegal instruction|misaligned address"
    "|unspecified launch failure|launch timed out|uncorrectable ECC|STATUS_EXECUTION_FAILED"
)
_IGNORE_ALL = ("ignore", None, Warning, None, 0)
_CALLERS_FAULT = re.compile("out of memory|captur")


def is_device_error(error: Exception) -> bool:
    """Whether an earlier kernel failed. That shows at the next sync, whoever makes it."""
    if isinstance(error, getattr(torch, "AcceleratorError", ())):
        return not _CALLERS_FAULT.search(str(error))
    return isinstance(error, RuntimeError) and bool(_KERNEL_FAILED.search(str(error)))


def _from_a_signal_handler(error: Exception) -> bool:
    """A handler runs on top of whatever it interrupts, and is the only code given that frame."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    foreign = (frame for frame in frames if not frame.f_code.co_filename.startswith(_PACKAGE))
    for frame in foreign:
        values = [*frame.f_locals.values()]
        values += [item for value in values if type(value) is tuple for item in value]  # `*args`
        if any(value is frame.f_back for value in values):
            return True
    return False


def is_the_trainings(error: Exception) -> bool:
    """Whether an error that came up in gradlab's code is the user's to handle."""
    return is_device_error(error) or _from_a_signal_handler(error)


@contextmanager
def without_warnings() -> Iterator[None]:
    """For a call that is repeated. `catch_warnings` would have the user's shown once more."""
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_ALL)
    try:
        yield
    finally:
        filters.remove(_IGNORE_ALL)


class Guard:
    """Runs gradlab's code one thread at a time, unseen by torch modes, and unable to raise.

    It owns the lock that protects all of a watch's state, and whether the watch is still on. After
    a fault it turns the watch off and writes `record.failure`, and training goes on unwatched.
    Only an error of a device or of a signal handler gets through, as that is the training's own.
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
            with self._lock, no_function_modes():
                if not dispatch_mode_count():  # turning those off costs more than all the rest
                    return action(*args) if self.on else None
                with no_dispatch_modes():
                    return action(*args) if self.on else None
        except Exception as error:
            if self._is_the_trainings(error):
                raise
            return None

    def run_logged(self, action: Callable[..., Result], *args: Any) -> Result | None:
        """The same for the step log, which itself makes sure that no torch mode is on."""
        try:
            with self._lock:
                return action(*args) if self.on else None
        except Exception as error:
            if self._is_the_trainings(error):
                raise
            return None

    def hook(
        self,
        action: Callable[..., object],
        shortcut: Callable[..., object] | None = None,
        if_compiled: Callable[..., object] | None = None,
    ) -> Callable[..., None]:
        """The action as a hook for torch. torch.compile traces only `if_compiled` in its place.

        It is left out where the `shortcut` gives a true value.
        """

        def guarded(*arguments: Any) -> None:
            if torch.compiler.is_compiling():
                if if_compiled is not None:
                    if_compiled(*arguments)
            elif shortcut is None or not self.run_logged(shortcut, *arguments):
                self.run(action, *arguments)

        never_compile(guarded)
        return guarded

    def _is_the_trainings(self, error: Exception) -> bool:
        """Turn the watch off, and say whether the error has to be raised."""
        if is_the_trainings(error):
            self.stand_down("the device's error" if is_device_error(error) else "a signal")
            return True
        place = traceback.extract_tb(error.__traceback__)[-1]
        file = Path(place.filename).name
        self.give_up(f"{type(error).__name__}: {error} ({file}:{place.lineno})")
        return False

    def stand_down(self, cause: str) -> None:
        """Turn the watch off through no fault of its own. `cause` completes "stopped after"."""
        self.on, self._record.stood_down = False, cause

    def give_up(self, reason: str) -> None:
        self.on, self._record.failure = False, masked(reason)
        say(
            f"gradlab stopped watching after a fault of its own: {printable(reason)}."
            " Training goes on; nothing after this point is checked."
        )


never_compile(Guard.run, nor_its_calls=True)
never_compile(Guard.run_logged, nor_its_calls=True)
