"""Steps out of the way of torch.compile, so that it compiles exactly what it would unwatched."""

import sys
import threading
from typing import Any

from gradlab._capture.context import Adapter
from gradlab._capture.patches import PatchedCall
from gradlab._capture.torch_internals import (
    COMPILE_ENTRY_HOOK,
    COMPILED_REGIONS,
    DYNAMO,
    NOT_COMPILING,
    stance_of,
)
from gradlab._trace.record import COMPILED_REGION


class Compiler(Adapter):
    """Takes the mode off the stack for the length of each compiled call, and notes the region."""

    library = DYNAMO
    name = "calls"
    feature = COMPILED_REGIONS

    def install(self, module: Any) -> None:
        self._module, self._globals = module, vars(module)
        self._thread = threading.local()
        self.context.patches.around(
            module, COMPILE_ENTRY_HOOK, self._enter_or_leave, keeps_log=True
        )

    def _enter_or_leave(self, call: PatchedCall) -> None:
        context, frame = self.context, sys._getframe(1)
        while frame.f_globals is not self._globals and frame.f_back is not None:
            frame = frame.f_back
        if frame.f_code.co_qualname.startswith(NOT_COMPILING):
            return
        # For each open region: its frame's id, and whether the mode was on the stack.
        regions: list[tuple[int, bool]] = vars(self._thread).setdefault("regions", [])
        if regions and regions[-1][0] == id(frame):
            if regions.pop()[1]:
                context.mode.enter()
        elif stance_of(self._module) != "force_eager":  # under which nothing is compiled
            context.registry.current_module()
            context.miss("calls", COMPILED_REGION, context.sites.here())
            regions.append((id(frame), context.mode.leave()))
