"""torch's learning-rate schedulers, and whether they are stepped."""

from typing import Any

from torch.optim import lr_scheduler

from gradlab._capture.context import Evidence
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.state.weak import WeakTable
from gradlab._trace.progress import Schedule

_MOST = 64
_OWN_INIT = ("LRScheduler", "SequentialLR", "ChainedScheduler", "ReduceLROnPlateau")


class Schedules(Evidence):
    """Is the record's `schedules`. One whose class has a `step` of its own is left out."""

    name = "schedules"

    def install(self, module: Any) -> None:
        self._known: WeakTable[Schedule] = WeakTable()
        for name in _OWN_INIT:
            self.context.patches.around(getattr(lr_scheduler, name), "__init__", self._construct)

    def _construct(self, call: PatchedCall) -> Around:
        context, scheduler = self.context, call.args[0]
        before = [
            (schedule, schedule.steps, schedule.stepped) for schedule in context.record.schedules
        ]
        yield
        for schedule, steps, site in before:  # one that chains others steps them as it is built
            schedule.steps, schedule.stepped = steps, site
        optimizer = context.registry.optimizers.get(vars(scheduler).get("optimizer"))
        stepper = next(kind for kind in type(scheduler).__mro__ if "step" in vars(kind))
        torchs = stepper.__module__ == lr_scheduler.__name__
        if optimizer is not None and torchs and len(before) < _MOST:
            context.patches.around(stepper, "step", self._step, keeps_log=True)
            schedule = Schedule(optimizer, type(scheduler).__name__, context.sites.here())
            context.record.schedules.append(self._known.set(scheduler, schedule))

    def _step(self, call: PatchedCall) -> None:
        if (schedule := self._known.get(call.args[0])) is not None:
            if not schedule.steps:
                schedule.stepped = self.context.sites.here()
            schedule.steps += 1
