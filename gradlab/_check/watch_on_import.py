"""A watch that starts when the script has imported torch.

Importing torch first would be simpler, but then variables that the script sets ahead of its own
import, such as OMP_NUM_THREADS or CUDA_VISIBLE_DEVICES, would come too late.
"""

import os
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from gradlab._launch.inheritance import AfterImport
from gradlab._support.secrets import masked
from gradlab._trace.record import Record


class WatchOnImport:
    """Enters a watch once torch is imported, and owns it until `stop`."""

    def __init__(self, watch: AbstractContextManager[Any]) -> None:
        self.record = Record()  # stays empty if the script never imports torch
        self.limit: tuple[type[BaseException], ...] = ()  # what the watch raises at its step limit
        self._watch, self._pid = watch, os.getpid()
        self._watching = ExitStack()

    def arm(self) -> None:
        self._watching.callback(AfterImport("torch", self._start).cancel)

    def stop(self) -> None:
        self._watching.close()

    def _start(self, torch: object) -> None:
        if os.getpid() != self._pid:
            return  # a fork has a watch of its own
        try:
            from gradlab._capture.state.steps import StepLimitReached

            self.limit = (StepLimitReached,)
            self.record = self._watching.enter_context(self._watch)._data
        except Exception as error:  # the script's import must succeed all the same
            self.record.failure = masked(f"{type(error).__name__}: {error}")
