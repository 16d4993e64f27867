"""A watch that starts when the script has imported torch.

Importing torch first would be simpler, but then variables that the script sets ahead of its own
import, such as OMP_NUM_THREADS or CUDA_VISIBLE_DEVICES, would come too late.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from gradlab._cli.processes.settings import Settings
from gradlab._trace.record import Record


class LateWatch:
    def __init__(
        self,
        settings: Settings,
        roots: Iterable[Path],
        listeners: Iterable[Callable[[Record, bool], None]],
    ) -> None:
        self.record = Record()
        self._settings = settings
        self._roots = roots
        self._listeners = list(listeners)
        self._watching = ExitStack()
        self._limit: tuple[type[BaseException], ...] = ()

    def arm(self) -> None:
        if "torch" in sys.modules:
            self._start()
        else:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        self._disarm()
        self._watching.close()

    def is_limit(self, error: BaseException | None) -> bool:
        """Whether this is the watch ending the run at its step limit."""
        return isinstance(error, self._limit)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """As an import finder. Libraries also call this only to ask if torch is installed."""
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
                self._disarm()
                self._start()

        loader.exec_module = execute_then_watch
        return spec

    def _progress(self, record: Record, settled: bool) -> None:
        for listener in self._listeners:
            listener(record, settled)

    def _disarm(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def _start(self) -> None:
        try:
            from gradlab._api.watch import watching
            from gradlab._capture.steps import StepLimitReached

            self._limit = (StepLimitReached,)
            watch = watching(
                attribute=self._settings.attribute,
                deep=range(*self._settings.deep),
                step_limit=self._settings.steps,
                user_roots=self._roots,
                on_progress=self._progress,
            )
            self.record = self._watching.enter_context(watch)._data
            self.record.command = tuple(self._settings.command)
        except Exception as error:  # the script's import must succeed all the same
            self.record.failure = f"{type(error).__name__}: {error}"
