"""Accelerate swallows `step` and `zero_grad` between sync steps, and divides the loss itself."""

import threading
from typing import Any

from gradlab._capture.context import Adapter
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.patches import Around, PatchedCall
from gradlab._trace.events import Step, ZeroGrad


class Accelerate(Adapter):
    """Emits the requests that were swallowed, and gives each pass its accumulation window."""

    library = "accelerate.accelerator"

    def install(self, module: Any) -> None:
        self._calling = threading.local()
        patches = self.context.patches
        patches.around(module.Accelerator, "backward", self._backward)
        patches.around(module.AcceleratedOptimizer, "step", self._step)
        patches.around(module.AcceleratedOptimizer, "zero_grad", self._zero_grad)

    def on_backward(self, backward: BackwardPass) -> None:
        if (accelerator := getattr(self._calling, "accelerator", None)) is not None:
            backward.event.window = accelerator.gradient_accumulation_steps
            backward.event.micro_step = not accelerator.sync_gradients
            backward.event.alone = accelerator.num_processes == 1

    def _backward(self, call: PatchedCall) -> Around:
        self._calling.accelerator = call.args[0]
        try:
            yield
        finally:
            self._calling.accelerator = None

    def _step(self, call: PatchedCall) -> None:
        context, wrapper = self.context, call.args[0]
        if not wrapper.gradient_state.sync_gradients:
            key, site = context.registry.optimizer(wrapper.optimizer).key, context.sites.here()
            context.emit(Step(site=site, optimizer=key, effective=False, skipped="accumulating"))

    def _zero_grad(self, call: PatchedCall) -> None:
        if not call.args[0].gradient_state.sync_gradients:
            self.context.emit(ZeroGrad(site=self.context.sites.here(), effective=False))
