"""Observes optimizers: their construction, `zero_grad` and `step`."""

import sys
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradlab._capture.fingerprints import Fingerprint, fingerprints, update_ratios
from gradlab._capture.linear import number
from gradlab._capture.patches import never_compile
from gradlab._capture.registry import Held
from gradlab._capture.shards import moved_anywhere
from gradlab._trace.events import Step, ZeroGrad
from gradlab._trace.model import ParamId, SiteId

if TYPE_CHECKING:
    from gradlab._capture.recorder import Recorder


@dataclass
class _OpenStep:
    frame: int  # the id of the frame that runs the hooks
    held: Held
    site: SiteId | None
    before: dict[ParamId, Fingerprint]
    fields: dict[str, Any]


class Updates:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._probe = recorder.probe
        self._mode = recorder.mode
        self._gradients = recorder.gradients
        self._counter = recorder.counter
        self._routine = recorder.routine
        self._in_routine = self._mode_left = False
        self._open: _OpenStep | None = None

    def install(self) -> None:
        patches = self._probe.patches
        patches.around(Optimizer, "__init__", self._construct)
        patches.around(Optimizer, "__setstate__", self._set_state)
        patches.around(Optimizer, "zero_grad", self._zero_grad)
        patches.around(nn.Module, "zero_grad", self._zero_grad)
        never_compile(self._before_step)
        never_compile(self._after_step)
        patches.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        patches.on_undo(register_optimizer_step_post_hook(self._after_step).remove)

    def forget_failed_step(self) -> None:
        """A step that raised never ran its closing hook."""
        if self._open is None:
            return
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if id(frame) == self._open.frame and "pre_hook" in frame.f_code.co_varnames:
                return
            frame = frame.f_back
        self._close()

    def _close(self) -> None:
        self._open, self._probe.in_closure = None, False
        self._trace_calls(True)

    def _trace_calls(self, wanted: bool) -> None:
        """The optimizer's own calls are many, and say nothing."""
        if wanted and self._mode_left:
            self._mode.enter()
        self._mode_left = not wanted and (
            self._mode_left or (self._mode.placed and self._mode.leave())
        )

    def _construct(self, original: Any, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._probe.safely(self._register, optimizer)

    def _set_state(self, original: Any, optimizer: Optimizer, /, *args: Any) -> None:
        probe = self._probe
        if "param_groups" not in vars(optimizer):  # `load_state_dict` comes here too
            probe.safely(lambda: probe.registry.note_copy(optimizer, probe.sites.here()))
        original(optimizer, *args)

    def _register(self, optimizer: Optimizer) -> None:
        probe = self._probe
        probe.registry.optimizer(optimizer, probe.sites.here())
        # Name the models now, in case their variables are reused before training starts.
        probe.update_names()
        probe.registry.needs_names = True
        self._recorder.depth.before_training()

    def _zero_grad(self, original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._routine.listening and self._routine.expects(ZeroGrad, (id(owner), args, kwargs)):
            result = original(owner, *args, **kwargs)
            if not self._routine.followed():
                self._probe.safely(self._record_zero_grad, owner)
            return result
        self._probe.safely(self.catch_up)
        with self._mode.absent():
            result = original(owner, *args, **kwargs)
        self._probe.safely(self._record_zero_grad, owner)
        return result

    def catch_up(self) -> None:
        self.forget_failed_step()
        self._gradients.reconcile()

    def _record_zero_grad(self, owner: Any) -> None:
        probe, by = self._probe, "optimizer"
        if isinstance(owner, nn.Module):
            params, by = probe.registry.live(list(owner.parameters())), "module"
            ids = tuple(tracked.id for _, tracked in params)
        else:
            _, params, ids, _ = probe.registry.optimizer(owner)
        grads = self._gradients.measure(params)
        probe.emit(ZeroGrad, probe.sites.here(), params=ids, by=by, grads=grads)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        self._in_routine = self._routine.listening and self._routine.expects(Step, id(optimizer))
        if self._in_routine:
            return None
        frame = id(sys._getframe(1))
        if self._open is not None and self._open.frame == frame:
            self._close()  # the last step raised, and this frame took its address
        if not self._probe.safely(self._begin_step, optimizer, frame):
            return None
        self._trace_calls(False)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._traced(kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._traced(args[1])), kwargs
        return None

    def _begin_step(self, optimizer: Optimizer, frame: int) -> bool:
        self.forget_failed_step()
        if self._open is not None:
            return False  # a subclass or a wrapper calls an inner step
        probe = self._probe
        held = probe.registry.optimizer(optimizer)
        key, params, sharded = held.key, held.params, False
        for _, tracked in params:
            tracked.stepped, tracked.by_hand, tracked.weights = True, False, None
            sharded |= tracked.sharded
        self._gradients.reconcile()
        probe.update_names()
        site = probe.sites.here()
        self._counter.stop_before(key, site)
        # Ranks may differ in depth, and must not differ in what they exchange about shards.
        fields: dict[str, Any] = {"measured": probe.deep or sharded}
        if fields["measured"]:
            probe.registry.settle_modes()
            groups = [group for group in optimizer.param_groups if number(group.get("lr")) == 0]
            paused = probe.registry.own(param for group in groups for param in group["params"])
            fields["paused"] = tuple(tracked.id for tracked in paused)
        for adapter in self._recorder.adapters.active:
            adapter.before_step(optimizer, params, fields)
        before = fingerprints(params) if fields["measured"] else {}
        self._open = _OpenStep(frame, held, site, before, fields)
        return True

    def _traced(self, closure: Any) -> Any:
        def traced_closure(*args: Any, **kwargs: Any) -> Any:
            self._probe.in_closure = True
            self._trace_calls(True)
            try:
                return closure(*args, **kwargs)
            finally:
                self._probe.safely(self._gradients.reconcile)
                self._probe.in_closure = False
                self._trace_calls(self._open is None)

        return traced_closure

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self._in_routine:
            self._in_routine = False
            if self._routine.followed():
                return
            # Something inside the step ended the routine, so its start is recorded late.
            self._probe.safely(self._begin_step, optimizer, id(sys._getframe(1)))
        step = self._open
        if step is not None and step.frame == id(sys._getframe(1)):
            self._close()
            self._probe.safely(self._end_step, optimizer, step)
            self._counter.stop_after_step()

    def _end_step(self, optimizer: Optimizer, step: _OpenStep) -> None:
        key, params, ids, _ = step.held
        if step.fields["measured"]:
            ratios = update_ratios(params, step.before)
            if sharded := [tracked for _, tracked in params if tracked.sharded]:
                ratios = moved_anywhere(self._probe, sharded, ratios)
            step.fields |= {"moved": tuple(ratios), "update_ratios": ratios}
        grads = self._gradients.measure(params)
        event = self._probe.emit(
            Step, step.site, optimizer=key, params=ids, grads=grads, **step.fields
        )
        if event.effective:
            self._counter.count(event)
        for adapter in self._recorder.adapters.active:
            adapter.after_step(optimizer, params, event)
        if event.effective:
            self._recorder.after_step(event)
