"""Steps out of the way of torch.compile, so that it compiles exactly what it would unwatched."""

import sys
from typing import Any

from gradlab._capture.adapters.base import Adapter

# Called on the way into a compiled function and on the way out, both times with Dynamo off.
_DOOR = "set_eval_frame_isolate_recompiles_id"


class Compiler(Adapter):
    needs = "torch._dynamo.eval_frame"

    def install(self, module: Any) -> None:
        self._inside: list[tuple[int, bool]] = []  # a frame's id, and whether the mode was on
        if hasattr(module, _DOOR):
            self.probe.patches.around(module, _DOOR, self._pass_door)

    def _pass_door(self, original: Any, *args: Any) -> Any:
        frame = id(sys._getframe(2))
        if self._inside and self._inside[-1][0] == frame:
            if self._inside.pop()[1]:
                self.recorder.mode.enter()
        else:
            self.probe.safely(self._note_region)
            self._inside.append((frame, self.recorder.mode.leave()))
        return original(*args)

    def _note_region(self) -> None:
        self.probe.registry.current_module()
        if "a compiled region" not in self.probe.record.unseen:
            self.probe.record.unseen["a compiled region"] = self.probe.sites.here()
