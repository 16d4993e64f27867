"""A watch that starts when the script has imported torch.

Importing torch first would be simpler, but then variables that the script sets ahead of its own
import, such as OMP_NUM_THREADS or CUDA_VISIBLE_DEVICES, would come too late.
"""

import sys
from contextlib import AbstractContextManager, ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gradlab._trace.record import Record


class WatchOnImport:
    """An import finder that enters a watch once torch is imported, and owns it until `stop`."""

    def __init__(self, watch: AbstractContextManager[Any]) -> None:
        self.record = Record()  # stays empty if the script never imports torch
        self.limit: tuple[type[BaseException], ...] = ()  # what the watch raises at its step limit
        self._watch = watch
        self._watching = ExitStack()

    def arm(self) -> None:
        if "torch" in sys.modules:
            self._start()
        else:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self._watching.close()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Hooks torch's loader. Libraries also call this only to ask if torch is installed."""
        if name != "torch":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_watch(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._start()

        loader.exec_module = execute_then_watch
        return spec

    def _start(self) -> None:
        try:
            from gradlab._capture.state.steps import StepLimitReached

            self.limit = (StepLimitReached,)
            self.record = self._watching.enter_context(self._watch)._data
        except Exception as error:  # the script's import must succeed all the same
            self.record.failure = f"{type(error).__name__}: {error}"
