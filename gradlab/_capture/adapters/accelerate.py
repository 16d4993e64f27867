"""Accelerate swallows `step` and `zero_grad` between sync steps, and divides the loss itself."""

from typing import Any

from gradlab._capture.adapters.base import Adapter
from gradlab._trace.events import Step, ZeroGrad


class Accelerate(Adapter):
    needs = "accelerate.accelerator"
    _calling: Any = None

    def install(self, module: Any) -> None:
        patches = self.probe.patches
        patches.around(module.Accelerator, "backward", self._backward)
        patches.around(module.AcceleratedOptimizer, "step", self._step)
        patches.around(module.AcceleratedOptimizer, "zero_grad", self._zero_grad)

    def before_backward(self, tops: list[Any], fields: dict[str, Any]) -> None:
        if self._calling is not None:
            fields["window"] = self._calling.gradient_accumulation_steps
            fields["micro_step"] = not self._calling.sync_gradients
            fields["alone"] = self._calling.num_processes == 1

    def _backward(self, original: Any, accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._calling = accelerator
        try:
            return original(accelerator, *args, **kwargs)
        finally:
            self._calling = None

    def _step(self, original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not wrapper.gradient_state.sync_gradients:
            self.probe.safely(self._note_swallowed, wrapper, Step)
        return original(wrapper, *args, **kwargs)

    def _zero_grad(self, original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not wrapper.gradient_state.sync_gradients:
            self.probe.safely(self._note_swallowed, wrapper, ZeroGrad)
        return original(wrapper, *args, **kwargs)

    def _note_swallowed(self, wrapper: Any, kind: type[Step | ZeroGrad]) -> None:
        key = self.probe.registry.optimizer(wrapper.optimizer).key
        fields = {"optimizer": key, "skipped": "accumulating"} if kind is Step else {}
        self.probe.emit(kind, self.probe.sites.here(), effective=False, **fields)
