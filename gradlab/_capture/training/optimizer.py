"""Observes optimizers: their construction, `zero_grad` and `step`."""

import functools
import inspect
from contextlib import nullcontext
from types import CodeType
from typing import Any

from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradlab._capture.context import Observer
from gradlab._capture.loops import OpenStep
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.state.registry import Held
from gradlab._capture.torch_internals import STEP_LINE
from gradlab._capture.training import gradients
from gradlab._capture.training.steps import after_update, record_update, steps_on_the_stack
from gradlab._capture.training.user_changes import catch_up
from gradlab._trace.events import Step, ZeroGrad


class OptimizerObserver(Observer):
    """Produces the `ZeroGrad` and `Step` events of torch's optimizers. It owns `loop.open_step`."""

    def install(self, module: Any) -> None:
        patches = self.context.patches
        patches.around(Optimizer, "__init__", self._construct)
        patches.around(Optimizer, "__setstate__", self._set_state)
        patches.around(Optimizer, "zero_grad", self._zero_grad)
        patches.around(nn.Module, "zero_grad", self._zero_grad)
        patches.on_undo(
            register_optimizer_step_pre_hook(self.context.guard.hook(self._begin_step)).remove
        )
        patches.on_undo(
            register_optimizer_step_post_hook(self.context.guard.hook(self._end_step)).remove
        )

    def _construct(self, call: PatchedCall) -> Around:
        yield
        context = self.context
        context.registry.optimizer(call.args[0], context.sites.here())
        # Name the models now, in case their variables are reused before training starts.
        context.update_names(and_later=True)
        loop = context.loops.join(list, None)
        loop.sampling.before_training(loop.counter.steps)
        context.mode.follow_depth()

    def _set_state(self, call: PatchedCall) -> None:
        if "param_groups" not in vars(call.args[0]):  # `load_state_dict` comes here too
            self.context.registry.note_copy(call.args[0], self.context.sites.here())

    def _zero_grad(self, call: PatchedCall) -> Around:
        context, owner = self.context, call.args[0]
        step = context.thread.loop.open_step
        if step and (wrapper := step.caller()) and wrapper.f_lineno >= STEP_LINE:
            return  # the step, or a hook after it, clears what it has applied
        event = ZeroGrad(site=context.sites.here())
        if isinstance(owner, Optimizer):
            _, params, event.params = context.registry.optimizer(owner)
        else:
            params, event.by = context.registry.live(list(nn.Module.parameters(owner))), "module"
            event.params = tuple(tracked.id for _, tracked in params)
        loop = context.loops.join(lambda: params, ZeroGrad)
        if loop.sampling.traced or loop.edits.seen_by_hand or loop.open_step:
            # An update by hand is told from a mere write only while its gradient is there.
            catch_up(context, thorough=any(tracked.by_hand for _, tracked in params))
            context.mode.follow_depth()  # the loop may be new to this thread
            with context.mode.absent():
                yield
        else:
            yield  # what a clearing finds matters only if the next event finds it too
        event.grads = gradients.measure(context, params, creates=False)
        context.emit(event)

    def _begin_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        context = self.context
        if not context.attending():
            return
        if (step := context.thread.loop.open_step) is not None and steps_on_the_stack() > 1:
            step.nested = True  # a subclass or a wrapper calls an inner step
            return
        held = context.registry.optimizer(optimizer)
        loop = context.loops.join(lambda: held.params, Step)
        loop.abandon_step()
        closures = frozenset(map(_code_of, filter(callable, (*args[1:], *kwargs.values()))))
        next(rest := self._step(optimizer, held, bool(closures)))
        loop.open_step = OpenStep(rest, closures)

    def _end_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        loop = self.context.thread.loop
        step = loop.open_step
        if step is not None and not (step.nested and steps_on_the_stack() > 1):
            next(step.rest, None)

    def _step(self, optimizer: Optimizer, held: Held, has_closure: bool) -> Around:
        context, event = self.context, Step(measured=False)
        loop = context.thread.loop
        for _, tracked in () if loop.optimizers.get(held.key) is held.ids else held.params:
            tracked.stepped, tracked.by_hand, tracked.weights = True, False, None
        catch_up(context)
        next(rest := record_update(context, optimizer, held, event, has_closure))
        # The optimizer's own calls are many, and say nothing.
        with nullcontext() if has_closure or not context.mode.placed else context.mode.absent():
            yield
        if has_closure:
            catch_up(context)
        loop.open_step = None
        next(rest, None)
        if event.effective:
            after_update(context)
        loop.counter.stop_after_step()


def _code_of(closure: Any) -> CodeType | None:
    """The code that runs first when it is called, which tells its calls from the optimizer's."""
    while isinstance(closure, functools.partial):
        closure = closure.func
    function = closure if inspect.isroutine(closure) else type(closure).__call__
    return getattr(inspect.unwrap(function), "__code__", None)  # `step` may share its decorator
