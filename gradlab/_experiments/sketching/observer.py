"""Takes the sketches of each step: of its weights and gradients here, and the rest in taps.py."""

from itertools import zip_longest
from typing import Any, ClassVar

from torch import Tensor, nn

from gradlab._capture.context import Observer
from gradlab._capture.distributed.dtensors import is_dtensor, local_part, piece_of
from gradlab._capture.hooks import BackwardPass, Update
from gradlab._capture.measure.tensors import readable
from gradlab._capture.patches import Around
from gradlab._capture.state.registry import Live, Tracked
from gradlab._capture.torch_internals import CALL_IMPL
from gradlab._capture.training.gradients import grad_of
from gradlab._experiments.sketching.perturbation import Perturbation
from gradlab._experiments.sketching.projection import checksum, sketch
from gradlab._experiments.sketching.taps import Taps
from gradlab._experiments.state import generator_checksums
from gradlab._trace.record import UNREADABLE
from gradlab._trace.sketches import ParamSketch, StepSketch

_EITHER_END = 200  # steps are sketched at the start of a run, and before its limit


def sketcher(probe: tuple[int, float] | None = None) -> type[Observer]:
    """The observer for one run. `probe` is the step and size of a `Perturbation`, if it has one."""
    return type("Sketcher", (_Sketcher,), {"probe": probe})


class _Sketcher(Observer):
    """Writes the record's `sketches`. It owns the step that is being gathered.

    An optimizer's parameters are sketched as it steps, and all others after each backward pass.
    """

    probe: ClassVar[tuple[int, float] | None]

    def install(self, module: Any) -> None:
        context = self.context
        self._taps = Taps(context, self._on_model)
        self._open, self._step = StepSketch(), 0
        self._passes = 0
        self._perturbation = Perturbation(*self.probe) if self.probe else None
        self._first_checksums = generator_checksums()
        context.patches.around(nn.Module, CALL_IMPL, self._taps.around_call)

    def _wanted(self, step: int) -> bool:
        """Whether the step is sketched. Only those of the first training loop are."""
        options = self.context.options
        near_limit = options.step_limit is not None and step >= options.step_limit - _EITHER_END
        wanted = step < _EITHER_END or near_limit or step in options.deep
        return wanted and self.context.thread.loop.number == 0

    def _on_model(self, model: nn.Module) -> bool:
        """Called before an outermost module runs. Says whether its calls should be sketched."""
        step = self.context.thread.loop.counter.steps
        if self._perturbation is not None:
            self._perturbation.apply(model, step)
        return self._wanted(step)

    def on_backward(self, backward: BackwardPass) -> Around:
        context, event = self.context, backward.event
        step = context.thread.loop.counter.steps
        if not event.accumulates or context.thread.loop.number:
            return
        if step != self._step:  # an update made by hand has just been noticed
            self._close(self._step)
        self._step, self._passes = step, self._passes + 1
        self._taps.mark_used()
        context.readings.fetch()  # so that `event.scale` is known
        self._taps.scale = event.scale or 1.0
        try:
            yield
        finally:
            self._taps.scale = None
        if not self._wanted(step):
            return
        self._open.backward = event.site
        if event.value is not None:
            self._open.loss = (self._open.loss or 0.0) + event.value
        held = {param for info in context.record.optimizers.values() for param in info.params}
        for weight, tracked in context.loops.params(context.thread.loop):
            kept = tracked.owned or tracked.info.trainable
            if kept and tracked.id not in held and (weight.requires_grad or not step):
                self._take(weight, tracked, tracked.scale)

    def on_step(self, update: Update) -> Around:
        event, passes = update.event, self._passes
        if not self._wanted(self.context.thread.loop.counter.steps):
            return
        for weight, tracked in update.params:
            # A fused optimizer divides the loss scale out itself.
            self._take(weight, tracked, 1.0 if event.scaled else tracked.scale, product=True)
        yield
        if not event.effective:
            self._open = StepSketch()
            self._taps.take()
            return
        self._finish(update.params, ran_closure=self._passes != passes)
        self._open.update = event.site
        self._close(event.step)

    def before_stop(self) -> None:
        record = self.context.record
        if self._step < max(1, record.steps):  # else no update followed
            self._close(self._step)

    def _take(self, weight: Tensor, tracked: Tracked, scale: float, product: bool = False) -> None:
        """Sketch a weight and its gradient, and with `product` also the two multiplied."""
        piece = piece_of(weight) if is_dtensor(weight) else (0, weight)
        if nn.parameter.is_lazy(weight):
            return
        if piece is None or tracked.engine_holds_grad:
            self.context.miss("sketches", "parameters that an engine holds in its own layout")
            return
        if not self._can_read(weight):
            return
        start, values = piece
        entry = ParamSketch(start, sketch(values, start), bits=(checksum(values), 0, 0))
        self._open.params[tracked.id] = entry
        if (grad := _local_grad(weight)) is not None:
            _take_grad(entry, grad, scale)
            entry.product = sketch(values, start, grad) if product and scale == 1 else ()

    def _can_read(self, weight: Tensor) -> bool:
        parts = (local_part(weight), _local_grad(weight))
        if all(readable(part) for part in parts if part is not None):
            return True
        self.context.miss("sketches", UNREADABLE)
        return False

    def _finish(self, params: list[Live], ran_closure: bool) -> None:
        """Sketch the weights after their update. A closure has only now given their gradients."""
        for weight, tracked in params:
            if (entry := self._open.params.get(tracked.id)) is None or not self._can_read(weight):
                continue
            values, grad = local_part(weight), _local_grad(weight)
            if ran_closure and grad is not None:
                _take_grad(entry, grad, tracked.scale)
            # Some optimizers overwrite the gradient.
            if entry.product and not ran_closure and grad is not None:
                intact = checksum(grad) == entry.bits[1]
                entry.product_after = sketch(values, entry.start, grad) if intact else ()
            entry.after = sketch(values, entry.start)
            entry.bits = (*entry.bits[:2], checksum(values))

    def _close(self, number: int) -> None:
        """Store what was gathered as step `number`, or add it if another optimizer has done so."""
        new, self._open = self._open, StepSketch()
        new.taps = self._taps.take()
        if not new.params:
            return
        checksums = zip_longest(generator_checksums(), self._first_checksums)
        new.random = tuple(0 if now == first else now for now, first in checksums)
        step = self.context.record.sketches.setdefault(number, new)
        if step is not new:
            later = 1 + max((tap.call for tap in step.taps), default=0)
            for tap in new.taps:
                tap.call += later
            step.params, step.taps = step.params | new.params, step.taps + new.taps
            step.random = new.random
            if new.loss is not None:
                step.loss = (step.loss or 0.0) + new.loss


def _local_grad(weight: Tensor) -> Tensor | None:
    grad = grad_of(weight)
    return None if grad is None else local_part(grad)


def _take_grad(entry: ParamSketch, grad: Tensor, scale: float) -> None:
    entry.grad = tuple(value / scale for value in sketch(grad, entry.start))
    entry.bits = entry.bits[0], checksum(grad), 0
