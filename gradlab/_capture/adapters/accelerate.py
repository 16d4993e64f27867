"""Accelerate swallows `step` and `zero_grad` between sync steps, and divides the loss itself."""

import itertools
import threading
from collections.abc import Iterator
from typing import Any

from gradlab._capture.context import Adapter
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.measure.tensors import number
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.training.user_changes import catch_up
from gradlab._trace.events import Clip, Step, ZeroGrad


class Accelerate(Adapter):
    """Emits the requests that were swallowed, and gives each pass its accumulation window."""

    library = "accelerate.accelerator"
    dormant = True

    def install(self, module: Any) -> None:
        self._calling = threading.local()
        patches = self.context.patches
        patches.around(module.Accelerator, "backward", self._backward)
        patches.around(module.Accelerator, "clip_grad_norm_", self._clip)
        patches.around(module.AcceleratedOptimizer, "step", self._step)
        patches.around(module.AcceleratedOptimizer, "zero_grad", self._zero_grad)

    def on_backward(self, backward: BackwardPass) -> None:
        if (accelerator := getattr(self._calling, "accelerator", None)) is not None:
            backward.event.window = accelerator.gradient_accumulation_steps
            backward.event.micro_step = not accelerator.sync_gradients
            backward.event.alone = accelerator.num_processes == 1

    def _backward(self, call: PatchedCall) -> Around:
        self.wake()
        self._calling.accelerator = call.args[0]
        try:
            yield
        finally:
            self._calling.accelerator = None

    def _clip(self, call: PatchedCall) -> Around:
        """With no gradient among its parameters, it may never call torch's function."""
        context, given = self.context, call.argument(1, "parameters")
        if call.args[0].distributed_type == "DEEPSPEED":  # whose engine clips, whatever is given
            return
        if isinstance(given, Iterator):
            theirs, given = itertools.tee(given)
            call.replace_argument(1, "parameters", theirs)
        began = context.registry.clock.now
        yield
        since = itertools.takewhile(lambda e: e.id > began, reversed(context.record.events))
        if any(type(event) is Clip for event in since):
            return
        tensors = [*given]
        if all(tensor.is_leaf and tensor.grad is None for tensor in tensors):
            catch_up(context)
            params = tuple(tracked.id for tracked in context.registry.own(tensors))
            limit = number(call.argument(2, "max_norm")) or 0.0
            context.emit(Clip(site=context.sites.here(), params=params, limit=limit))

    def _step(self, call: PatchedCall) -> None:
        context, wrapper = self.context, call.args[0]
        if not wrapper.gradient_state.sync_gradients:
            key, site = context.registry.optimizer(wrapper.optimizer).key, context.sites.here()
            context.emit(Step(site=site, optimizer=key, effective=False, skipped="accumulating"))

    def _zero_grad(self, call: PatchedCall) -> None:
        if not call.args[0].gradient_state.sync_gradients:
            self.context.emit(ZeroGrad(site=self.context.sites.here(), effective=False))
