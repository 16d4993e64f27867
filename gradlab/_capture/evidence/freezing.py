"""Which line froze a parameter."""

from torch import nn

from gradlab._capture.context import Observer
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.state.calls import Call

_SET_THE_FLAG = ("requires_grad", "requires_grad_")


class Freezing(Observer):
    """Stores the `frozen_by` and `frozen_at` of the parameters that a traced pass finds frozen.

    It only gives findings a better line, so it is no kind of evidence that a rule needs.
    """

    traced_only = True
    calls = (*_SET_THE_FLAG, "Parameter")

    def after_call(self, call: Call) -> None:
        param = call.args[0] if call.name in _SET_THE_FLAG and call.args else None
        if call.name == "Parameter":
            param = call.result
        if not isinstance(param, nn.Parameter):
            return
        registry = self.context.registry
        marks = registry.marks_of(param)
        if param.requires_grad:
            marks.frozen_by = None
        elif marks.frozen_by is None:
            marks.frozen_by = self.context.sites.here(), registry.clock.tick()

    def on_backward(self, backward: BackwardPass) -> None:
        registry = self.context.registry
        for param, tracked in registry.params.items():
            marks = registry.marks.get(param)
            if marks is None or marks.frozen_by is None:
                continue
            if param.requires_grad:  # thawed in a steady step
                marks.frozen_by = None
            else:
                tracked.info.frozen_by, tracked.info.frozen_at = marks.frozen_by
