"""What an adapter is, and how one is installed only once its library is in use."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from gradlab._trace.events import Backward, Step

if TYPE_CHECKING:
    from gradlab._capture.recorder import Recorder
    from gradlab._capture.registry import Live


class Adapter:
    needs: ClassVar[str] = "torch"  # gradlab never imports this module; the user's code does

    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = recorder
        self.probe = recorder.probe

    def install(self, module: Any) -> None:
        """Patch the library."""

    def before_backward(self, tops: list[Any], fields: dict[str, Any]) -> None:
        """May add to the fields of the coming event."""

    def before_engine(self, roots: Sequence[Any], seeds: Sequence[Any], coming: Backward) -> None:
        """The last look at the whole graph, once the coming event is described."""

    def after_backward(self, event: Backward) -> None:
        """May complete the event."""

    def before_step(self, optimizer: Any, params: list["Live"], fields: dict[str, Any]) -> None:
        """May add to the fields of the coming event."""

    def after_step(self, optimizer: Any, params: list["Live"], event: Step) -> None:
        """May complete the event."""

    def before_stop(self) -> None:
        """The last chance to emit an event."""


class Adapters:
    def __init__(self, recorder: "Recorder", kinds: tuple[type[Adapter], ...]) -> None:
        self.active: list[Adapter] = []
        self._recorder = recorder
        self._waiting = list(kinds)
        self._module_count = 0

    def install_new(self) -> None:
        """Cheap enough to call before each observation."""
        if len(sys.modules) == self._module_count:
            return
        self._module_count = len(sys.modules)
        for kind in [kind for kind in self._waiting if kind.needs in sys.modules]:
            module = sys.modules[kind.needs]
            if getattr(module.__spec__, "_initializing", False):
                self._module_count = 0
                continue
            self._waiting.remove(kind)
            adapter = kind(self._recorder)
            adapter.install(module)
            self.active.append(adapter)
