"""Observes optimizers: their construction, `zero_grad` and `step`."""

import functools
from collections.abc import Callable
from itertools import compress
from operator import ne
from types import CodeType
from typing import Any

from msgspec.structs import replace
from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradlab._capture.context import Observer
from gradlab._capture.loops import OpenStep
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.sampling.novelty import LEARNING_RATES
from gradlab._capture.source.closures import closure_codes
from gradlab._capture.state.registry import Held, Live, Tracked
from gradlab._capture.step_log import NO_GRADIENT, Known
from gradlab._capture.torch_internals import STEP_LINE
from gradlab._capture.training import gradients
from gradlab._capture.training.steps import (
    after_update,
    count_logged_update,
    count_update,
    note_held,
    record_update,
    steps_on_the_stack,
)
from gradlab._capture.training.user_changes import catch_up
from gradlab._trace.events import Step, ZeroGrad

_CLEARED = {NO_GRADIENT}
_NO_CLOSURES: frozenset[CodeType | None] = frozenset()


class OptimizerObserver(Observer):
    """Produces the `ZeroGrad` and `Step` events of torch's optimizers. It owns `loop.open_step`."""

    def install(self, module: Any) -> None:
        patches = self.context.patches
        patches.around(Optimizer, "__init__", self._construct)
        patches.around(Optimizer, "__setstate__", self._set_state)
        patches.around(Optimizer, "zero_grad", self._zero_grad, shortcut=self._log_clearing)
        patches.around(nn.Module, "zero_grad", self._zero_grad, shortcut=self._log_clearing)
        hook, overdue = self.context.guard.hook, self.context.overdue
        before = hook(self._begin_step, self._log_step, lambda *_: overdue.append(None))
        after = hook(self._end_step, self._append_step, lambda own, *_: overdue.append(own))
        patches.on_undo(register_optimizer_step_pre_hook(before).remove)
        patches.on_undo(register_optimizer_step_post_hook(after).remove)

    def _construct(self, call: PatchedCall) -> Around:
        yield
        context = self.context
        context.registry.optimizer(call.args[0], context.sites.here())
        # Name the models now, in case their variables are reused before training starts.
        context.update_names(and_later=True)
        loop = context.loops.join(list, None)
        loop.sampling.trace_now(loop.counter.steps)
        context.mode.follow_depth()

    def _set_state(self, call: PatchedCall) -> None:
        if "param_groups" not in vars(call.args[0]):  # `load_state_dict` comes here too
            self.context.registry.note_copy(call.args[0], self.context.sites.here())

    def _log_clearing(self, args: tuple[Any, ...], kwargs: Any) -> Callable[..., None] | None:
        log = self.context.log
        if not log.takes_calls() or self.context.thread.loop.open_step is not None:
            return None
        known = log.begin([ZeroGrad, id(args[0])], looks=False)
        return None if known is None else functools.partial(self._append_clearing, known)

    def _append_clearing(self, known: Known, error: BaseException | None) -> None:
        log = self.context.log
        _, tokens = log.look()
        changed = [*map(ne, tokens, log.tokens)]
        if tokens and changed == known.changed and _CLEARED.issuperset(compress(tokens, changed)):
            log.entries.append((known, changed, None))
            log.tokens = tokens
        else:
            known.changed = changed
            self.context.guard.run(self._end_clearing, replace(known.event), None)

    def _finish_clearing(self, event: ZeroGrad, cleared: list[Tracked], _: None) -> None:
        event.grads = {}
        self.context.readings.then(gradients.store_cleared, event.grads, cleared)
        self.context.emit(event, logged=True)

    def _zero_grad(self, call: PatchedCall) -> Around:
        context, owner = self.context, call.args[0]
        step = context.thread.loop.open_step
        if step and (wrapper := step.caller()) and wrapper.f_lineno >= STEP_LINE:
            return  # the step, or a hook after it, clears what it has applied
        event = ZeroGrad(site=context.sites.here())
        if isinstance(owner, Optimizer):
            held = context.registry.optimizer(owner)
            params, event.params = held.params, held.ids
        else:
            params, event.params = context.registry.group([*nn.Module.parameters(owner)])
            event.by = "module"
        loop = context.loops.join(params.__iter__, ZeroGrad)
        context.log.learn(event, self._finish_clearing)
        if loop.sampling.traced or loop.edits.by_hand or loop.open_step:
            # An update by hand is told from a mere write only while its gradient is there.
            by_hand = any(tracked.by_hand for _, tracked in params)
            catch_up(context, None if by_hand else params, thorough=by_hand)
            context.mode.follow_depth()  # the loop may be new to this thread
            with context.mode.absent():
                yield
        else:
            yield  # what a clearing finds matters only if the next event finds it too
        self._end_clearing(event, params)

    def _end_clearing(self, event: ZeroGrad, params: list[Live] | None) -> None:
        context = self.context
        context.log.close()
        if params is None:
            own, holders = {*event.params}, context.loops.holders(context.thread.loop)
            params = [live for live in holders if live[1].id in own]
        elif not context.registry.any_sharded:
            params = [live for live in params if live[1].grad_token]  # it creates no gradient
        event.grads = gradients.measure(context, params)
        context.emit(event)

    def _log_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> bool:
        """The step log's way: a known update needs only its learning rates."""
        log, loop = self.context.log, self.context.thread.loop
        if not log.takes_calls() or loop.open_step is not None:
            return False
        if len(args) > 1 or any(kwargs.values()):  # a closure
            return False
        rates: list[float] = []
        facts: list[object] = [Step, id(optimizer)]
        for group in vars(optimizer).get("param_groups", ()):
            if type(rate := group.get("lr")) is not float:
                return False
            rates.append(rate)
            facts += rate == 0, *map(id, group["params"])
        if not rates or (known := log.begin(facts)) is None:
            return False
        loop.open_step = OpenStep(None, _NO_CLOSURES, entry=(known, [], rates))
        return True

    def _append_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> bool:
        log, loop = self.context.log, self.context.thread.loop
        step = loop.open_step
        if step is None or step.entry is None or step.nested:
            return False
        if log.updates_left <= 1 or not log.is_open:
            return False
        log.entries.append(step.entry)
        loop.open_step, log.updates_left = None, log.updates_left - 1
        return True

    def _finish_step(self, event: Step, changed: object, rates: list[float]) -> None:
        event.evidence = {LEARNING_RATES: rates}
        count_logged_update(self.context, event)

    def _end_logged_step(self, known: Known, changed: object, rates: list[float]) -> None:
        """For an update that began in the log, and cannot wait there."""
        context = self.context
        context.log.close()
        context.thread.loop.open_step = None
        count_update(context, replace(known.event, evidence={LEARNING_RATES: rates}))
        after_update(context)

    def _begin_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        context = self.context
        if not context.attending():
            return
        if (step := context.thread.loop.open_step) is not None and steps_on_the_stack() > 1:
            step.nested = True  # a subclass or a wrapper calls an inner step
            return
        held = context.registry.optimizer(optimizer)
        loop = context.loops.join(held.params.__iter__, Step)
        if loop.open_step is not None:
            loop.abandon_step()
        closures = closure_codes(args, kwargs)
        next(rest := self._step(optimizer, held, bool(closures)))
        loop.open_step = OpenStep(rest, closures)

    def _end_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        loop = self.context.thread.loop
        step = loop.open_step
        if step is None or (step.nested and steps_on_the_stack() > 1):
            return
        if step.rest is not None:
            next(step.rest, None)
        elif step.entry is not None:
            self._end_logged_step(*step.entry)

    def _step(self, optimizer: Optimizer, held: Held, has_closure: bool) -> Around:
        context, event = self.context, Step(measured=False)
        loop = context.thread.loop
        note_held(loop, held)
        if (open_pass := loop.around_this_call()) is not None:
            loop.steps_in_passes = True
            open_pass.steps.append(event)
        catch_up(context, held.params)
        next(rest := record_update(context, optimizer, held, event, has_closure))
        if not has_closure and held.key not in loop.editing_optimizers:
            context.log.learn(event, self._finish_step)
        # The optimizer's own calls are many, and say nothing.
        if context.mode.placed and not has_closure:
            with context.mode.absent():
                yield
        else:
            yield
        if has_closure:
            catch_up(context)
        loop.open_step = None
        next(rest, None)
        if event.effective:
            loop.after_pass(functools.partial(after_update, context))
        loop.after_pass(loop.counter.stop_after_step)
