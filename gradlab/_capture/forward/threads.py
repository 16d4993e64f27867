"""Follows the work that a traced thread hands to other threads."""

import sys
import threading
from concurrent.futures import thread as thread_pools
from types import FrameType
from typing import Any

from gradlab._capture.context import Observer
from gradlab._capture.loops import Loop
from gradlab._capture.patches import Around, PatchedCall, Patches
from gradlab._capture.source import replicas
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import MODULE_CALL, PARALLEL_APPLY


class Threads(Observer):
    """Has a new thread, or a task of a thread pool, work for the loop of the thread that made it.

    Its calls are then traced when that loop's are, as for the replicas of `nn.DataParallel`. It
    gets a loop of its own as soon as it trains other parameters.
    """

    def install(self, module: Any) -> None:
        self._submitted_by: WeakTable[tuple[Loop, bool]] = WeakTable()
        # Not `attending`: a thread belongs to a watch only once these have run.
        self._patches = Patches(self.context.guard, lambda _: True)
        self.context.patches.on_undo(self._patches.undo)
        around = self._patches.around
        around(threading.Thread, "start", self._start)
        around(thread_pools._WorkItem, "__init__", self._submit)
        around(thread_pools._WorkItem, "run", self._run_task)

    def _start(self, call: PatchedCall) -> None:
        """A subclass may override `run`, so the thread's own is wrapped, for one call."""
        thread, origin = call.args[0], self._origin()
        own, waiting = vars(thread).get("run"), _waiting_for_replicas()

        def run(_: PatchedCall) -> Around:
            vars(thread).pop("run", None)
            if own is not None:
                thread.run = own
            return self._work_for(*origin, waiting)

        if thread.ident is None:
            thread.run = self._patches.wrap(thread.run, run)

    def _submit(self, call: PatchedCall) -> None:
        self._submitted_by.set(call.args[0], self._origin())

    def _run_task(self, call: PatchedCall) -> Around:
        return self._work_for(*self._submitted_by.get(call.args[0]) or self._origin())

    def _origin(self) -> tuple[Loop, bool]:
        return self.context.thread.loop, self.context.thread.inside

    def _work_for(self, loop: Loop, inside: bool, waiting: FrameType | None = None) -> Around:
        thread, replicas.waiting.frame = self.context.thread, waiting
        thread.loop, thread.inside = loop, inside
        if self.context.attending(keep_log=True):
            self.context.mode.follow_depth()
        try:
            yield
        finally:
            replicas.waiting.frame = None
            self.context.mode.withdraw()


def _waiting_for_replicas() -> FrameType | None:
    """The caller of `parallel_apply`, if that is what starts a thread now."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not PARALLEL_APPLY:
        if frame.f_code is MODULE_CALL:  # a module starts it for some work of its own
            return None
        frame = frame.f_back
    return frame and frame.f_back
