"""Steps out of the way of torch.compile, so that it compiles exactly what it would unwatched."""

import sys
import threading
from typing import Any, NamedTuple

from gradlab._capture.context import Adapter
from gradlab._capture.patches import PatchedCall
from gradlab._capture.torch_internals import (
    COMPILE_ENTRY_HOOK,
    COMPILED_REGIONS,
    DYNAMO,
    NOT_COMPILING,
    stance_of,
)
from gradlab._capture.training import gradients
from gradlab._capture.training.steps import after_update, note_held, record_update
from gradlab._capture.training.user_changes import catch_up
from gradlab._trace.events import Step
from gradlab._trace.model import SiteId
from gradlab._trace.record import COMPILED_REGION


class _Region(NamedTuple):
    """A call of a compiled function that has yet to return."""

    frame: int  # its id
    had_mode: bool
    site: SiteId | None
    began: int  # by the clock


class Compiler(Adapter):
    """Takes the mode off the stack for the length of each compiled call, and notes the region.

    Dynamo traces an optimizer's step hooks, and runs none of them. It does repeat their changes to
    a list after each call, with no break in the graph. So such a step is recorded once it is over.
    """

    library = DYNAMO
    name = "calls"
    feature = COMPILED_REGIONS

    def install(self, module: Any) -> None:
        self._module, self._globals = module, vars(module)
        self._thread = threading.local()
        self.context.patches.around(
            module, COMPILE_ENTRY_HOOK, self._enter_or_leave, keeps_log=True
        )
        self._site: SiteId | None = None  # the line that called the latest region
        self._stepped_at = 0  # the clock, at the latest compiled step
        self._depth = 0  # of compiled steps, as a wrapper's calls an inner one
        self.context.on_overdue = self._record_steps

    def _record_steps(self) -> None:
        reported = self.context.overdue[:]
        self.context.overdue.clear()
        for optimizer in reported:
            self._depth = self._depth + 1 if optimizer is None else max(0, self._depth - 1)
            # One whose outermost `step` is not compiled is recorded as usual.
            if not (self._depth or self.context.thread.loop.open_step):
                self._record_step(optimizer)

    def _record_step(self, optimizer: Any) -> None:
        context, event = self.context, Step(site=self._site, measured=False)
        held = context.registry.optimizer(optimizer)
        loop = context.loops.join(held.params.__iter__, Step)
        note_held(loop, held)
        # What was done to a gradient that is still there, such as clipping, came before the step.
        kept = [live for live in held.params if gradients.grad_of(live[0]) is not None]
        if not gradients.were_zeroed(context, kept):
            catch_up(context, kept)
        for _ in record_update(context, optimizer, held, event, is_over=True):
            pass
        loop.is_plain, self._stepped_at = False, event.id
        if event.effective:
            after_update(context)

    def _enter_or_leave(self, call: PatchedCall) -> None:
        context, frame = self.context, sys._getframe(1)
        while frame.f_globals is not self._globals and frame.f_back is not None:
            frame = frame.f_back
        if frame.f_code.co_qualname.startswith(NOT_COMPILING):
            return
        regions: list[_Region] = vars(self._thread).setdefault("regions", [])
        if regions and regions[-1].frame == id(frame):
            self._leave(regions.pop())
            if not regions:
                self._depth = 0
                context.mode.follow_depth()  # a step may have ended inside
        elif stance_of(self._module) != "force_eager":  # under which nothing is compiled
            context.registry.current_module()
            self._site, now = context.sites.here(), context.registry.clock.now
            context.log.ignore_call()
            regions.append(_Region(id(frame), context.mode.leave(), self._site, now))

    def _leave(self, region: _Region) -> None:
        """One that steps an optimizer, and runs no backward pass, hides no call of a graph."""
        context = self.context
        if region.had_mode:
            context.mode.enter()
        if context.thread.loop.counter.backward_at <= region.began < self._stepped_at:
            context.miss("clipping", "the inside of a compiled optimizer step", region.site)
        else:
            context.miss("calls", COMPILED_REGION, region.site)
