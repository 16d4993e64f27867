"""A `.grad` that was None when the user's code last touched torch, as just before a crash on it."""

from typing import Any

from gradlab._capture.context import Observer
from gradlab._capture.state.calls import Call
from gradlab._capture.state.graph import grad_fn
from gradlab._trace.events import Backward, MissingGrad


class MissingGrads(Observer):
    """Emits at most one event for each loop, as the watch ends.

    It explains a crash that shows anyway, so it is no kind of evidence that a rule needs.
    """

    def install(self, module: Any) -> None:
        self._last: dict[int, tuple[MissingGrad, int]] = {}  # by loop, with its time

    def after_call(self, call: Call) -> None:
        context, registry = self.context, self.context.registry
        if (call.name, call.access) != ("grad", "__get__") or call.result is not None:
            if self._last and call.inputs():  # and not a block that the error leaves
                self._last.pop(context.thread.loop.number, None)
            return
        tensor = call.args[0]
        tracked, marks = registry.find(tensor), registry.marks.get(tensor)
        event = MissingGrad(
            site=context.sites.here(),
            param=tracked.id if tracked else None,
            leaf=grad_fn(tensor) is None,
            requires_grad=tensor.requires_grad,
            made=marks.site if marks else None,
        )
        self._last[context.thread.loop.number] = event, registry.clock.now

    def before_stop(self) -> None:
        context = self.context
        loop, events = context.thread.loop, context.record.events
        event, time = self._last.pop(loop.number, (None, 0))
        later = (e for e in events if e.id > time and e.loop == loop.number)
        if event and context.traced and not any(isinstance(e, Backward) for e in later):
            context.emit(event)
