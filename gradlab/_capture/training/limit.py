"""Ends a run at its step limit even though the watch has stopped."""

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradlab._capture.context import Context
from gradlab._capture.guard import Guard
from gradlab._capture.patches import Patches
from gradlab._capture.state.steps import StepLimitReached
from gradlab._capture.torch_internals import RUN_BACKWARD, never_compile
from gradlab._trace.record import Record


def enforce_limit_after_a_fault(context: Context) -> None:
    """Count steps in the plainest way once the watch has stopped, and stop before a backward pass.

    A step is an update by the first optimizer to make one or, with no optimizer, a backward pass.
    It shares no state with the watch, except for the steps that were counted until then.
    """
    record, limit = context.record, context.options.step_limit or 0
    first: list[int] = []
    steps, stepped = 0, False

    def after_update(optimizer: object, *_: object) -> None:
        nonlocal stepped
        if record.stop_cause is not None:
            first[:] = first or [id(optimizer)]
            stepped |= id(optimizer) in first

    def before_backward(call: object) -> None:
        nonlocal steps, stepped
        failed = record.stop_cause is not None
        steps, stepped = steps + (failed and stepped), not (first or record.optimizers)
        if failed and record.steps + steps >= limit:
            context.options.at_limit()
            raise StepLimitReached

    never_compile(after_update)
    context.patches.on_undo(register_optimizer_step_post_hook(after_update).remove)
    if hasattr(torch.autograd, RUN_BACKWARD):
        patches = Patches(Guard(Record()), lambda _: True)
        patches.around(
            torch.autograd,
            RUN_BACKWARD,
            before_backward,
            shortcut=lambda *_: context.guard.on and context.log.in_use,
        )
        context.patches.on_undo(patches.undo)
