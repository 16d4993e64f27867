"""Follows the work that a traced thread hands to other threads."""

import threading
from concurrent.futures import thread as thread_pools
from typing import Any

from gradlab._capture.context import Observer
from gradlab._capture.loops import Loop
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.state.weak import WeakTable


class Threads(Observer):
    """Has a new thread, or a task of a thread pool, work for the loop of the thread that made it.

    Its calls are then traced when that loop's are, as for the replicas of `nn.DataParallel`. It
    gets a loop of its own as soon as it trains other parameters.
    """

    def install(self, module: Any) -> None:
        self._submitted_by: WeakTable[Loop] = WeakTable()
        around = self.context.patches.around
        around(threading.Thread, "start", self._start)
        around(thread_pools._WorkItem, "__init__", self._submit)
        around(thread_pools._WorkItem, "run", self._run_task)

    def _start(self, call: PatchedCall) -> None:
        """A subclass may override `run`, so the thread's own is wrapped, for one call."""
        thread, loop = call.args[0], self.context.thread.loop
        own = vars(thread).get("run")

        def run(_: PatchedCall) -> Around:
            vars(thread).pop("run", None)
            if own is not None:
                thread.run = own
            return self._work_for(loop)

        if thread.ident is None:
            thread.run = self.context.patches.wrap(thread.run, run)

    def _submit(self, call: PatchedCall) -> None:
        self._submitted_by.set(call.args[0], self.context.thread.loop)

    def _run_task(self, call: PatchedCall) -> Around:
        return self._work_for(self._submitted_by.get(call.args[0]) or self.context.thread.loop)

    def _work_for(self, loop: Loop) -> Around:
        self.context.thread.loop = loop
        self.context.mode.follow_depth()
        try:
            yield
        finally:
            self.context.mode.withdraw()
