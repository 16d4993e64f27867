"""Takes the sketches of each step: of its weights and gradients here, and the rest in taps.py."""

from collections.abc import Hashable
from itertools import zip_longest
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from gradlab._capture.context import Observer
from gradlab._capture.distributed.dtensors import is_dtensor, local_part, piece_of
from gradlab._capture.hooks import BackwardPass, Update
from gradlab._capture.measure.tensors import readable
from gradlab._capture.patches import Around
from gradlab._capture.state.calls import Call
from gradlab._capture.state.registry import Live
from gradlab._capture.torch_internals import CALL_IMPL
from gradlab._capture.training.gradients import grad_of
from gradlab._experiments.sketching.perturbation import Perturbation
from gradlab._experiments.sketching.projection import BLOCK, checksums, listed, rows_of, sketch
from gradlab._experiments.sketching.taps import Taps
from gradlab._experiments.state import generator_checksums
from gradlab._trace.model import ParamId
from gradlab._trace.record import UNREADABLE
from gradlab._trace.sketches import ParamSketch, StepSketch

_EITHER_END = 200  # steps are sketched at the start of a run, and before its limit


class _Group(NamedTuple):
    """Parameters that are sketched in one go. Either all have a gradient or none has."""

    start: int
    scale: float
    params: list[ParamId]
    weights: list[Tensor]
    grads: list[Tensor]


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
        self._latest: dict[ParamId, ParamSketch] = {}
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

    def after_call(self, call: Call) -> None:
        self._taps.last = None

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
        others = []
        for weight, tracked in context.loops.params(context.thread.loop):
            kept = tracked.owned or tracked.info.trainable
            if kept and tracked.id not in held and (weight.requires_grad or not step):
                others.append((weight, tracked))
        self._take(others)

    def on_step(self, update: Update) -> Around:
        event, passes = update.event, self._passes
        if not self._wanted(self.context.thread.loop.counter.steps):
            return
        self._take(update.params, event.scaled, product=True)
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

    def _take(self, params: list[Live], scaled: bool = False, product: bool = False) -> None:
        """Sketch the weights and their gradients, and with `product` also the two multiplied.

        A fused optimizer, which is `scaled`, divides the loss scale out itself.
        """
        for group in self._groups(params):
            start, scale = group.start, 1.0 if scaled else group.scale
            weights = rows_of(group.weights)
            found = zip(listed(sketch(weights, start)), checksums(weights), strict=True)
            entries = [ParamSketch(start, sums, bits=(bits, 0, 0)) for sums, bits in found]
            self._open.params.update(zip(group.params, entries, strict=True))
            if not group.grads:
                continue
            _take_grads(entries, grads := rows_of(group.grads), scale)
            if product and scale == 1:
                for entry, sums in zip(entries, listed(sketch(weights, start, grads)), strict=True):
                    entry.product = sums

    def _finish(self, params: list[Live], ran_closure: bool) -> None:
        """Sketch the weights after their update. A closure has only now given their gradients."""
        taken = self._open.params
        for group in self._groups([live for live in params if live[1].id in taken]):
            entries, weights = [taken[param] for param in group.params], rows_of(group.weights)
            if group.grads and ran_closure:
                _take_grads(entries, rows_of(group.grads), group.scale)
            elif group.grads:
                products = listed(sketch(weights, group.start, grads := rows_of(group.grads)))
                for entry, sums, bits in zip(entries, products, checksums(grads), strict=True):
                    is_intact = bits == entry.bits[1]  # some optimizers overwrite the gradient
                    entry.product_after = sums if entry.product and is_intact else ()
            after = listed(sketch(weights, group.start))
            for entry, sums, bits in zip(entries, after, checksums(weights), strict=True):
                entry.after, entry.bits = sums, (*entry.bits[:2], bits)

    def _groups(self, params: list[Live]) -> list[_Group]:
        """What can be read of the parameters, with small ones of one kind together."""
        groups: list[_Group] = []
        latest: dict[Hashable, _Group] = {}
        for weight, tracked in params:
            if nn.parameter.is_lazy(weight):
                continue
            piece = piece_of(weight) if is_dtensor(weight) else (0, weight)
            if piece is None or tracked.engine_holds_grad:
                self.context.miss("sketches", "parameters that an engine holds in its own layout")
                continue
            (start, values), grad = piece, _local_grad(weight)
            if not readable(values) or not (grad is None or readable(grad)):
                self.context.miss("sketches", UNREADABLE)
                continue
            if values.is_complex():  # each number takes two places in its row
                start *= 2
            kind = start, tracked.scale, _kind_of(values), grad is None or _kind_of(grad)
            group = latest.get(kind)
            if group is None or (len(group.params) + 1) * values.numel() > BLOCK:
                group = latest[kind] = _Group(start, tracked.scale, [], [], [])
                groups.append(group)
            group.params.append(tracked.id)
            group.weights.append(values)
            if grad is not None:
                group.grads.append(grad)
        return groups

    def _close(self, number: int) -> None:
        """Store what was gathered as step `number`, or add it if another optimizer has done so."""
        new, self._open = self._open, StepSketch()
        new.taps = self._taps.take()
        if not new.params:
            return
        states = zip_longest(generator_checksums(), self._first_checksums)
        new.random = tuple(0 if now == first else now for now, first in states)
        self._leave_out_repeats(new)
        step = self.context.record.sketches.setdefault(number, new)
        if step is not new:
            later = 1 + max((tap.call for tap in step.taps), default=0)
            for tap in new.taps:
                tap.call += later
            step.params, step.taps = step.params | new.params, step.taps + new.taps
            step.repeated, step.random = step.repeated + new.repeated, new.random
            if new.loss is not None:
                step.loss = (step.loss or 0.0) + new.loss

    def _leave_out_repeats(self, step: StepSketch) -> None:
        """Most experts of a large pool are idle in any one step."""
        step.repeated = [p for p, entry in step.params.items() if self._latest.get(p) == entry]
        self._latest |= step.params
        for param in step.repeated:
            del step.params[param]


def _local_grad(weight: Tensor) -> Tensor | None:
    grad = grad_of(weight)
    return None if grad is None else local_part(grad)


def _kind_of(tensor: Tensor) -> Hashable:
    """Tensors of one kind can be stacked. A sparse one is a kind of its own."""
    if tensor.layout is not torch.strided:
        return id(tensor)
    return tensor.shape, tensor.dtype, tensor.device


def _take_grads(entries: list[ParamSketch], grads: Tensor, scale: float) -> None:
    sketches = listed(sketch(grads, entries[0].start), scale)
    for entry, sums, bits in zip(entries, sketches, checksums(grads), strict=True):
        entry.grad, entry.bits = sums, (entry.bits[0], bits, 0)
