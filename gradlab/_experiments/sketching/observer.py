"""Decides when each thing is sketched, in a run that `gradlab diff` will compare."""

import functools
from collections.abc import Callable
from operator import is_
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradlab._capture.context import Observer
from gradlab._capture.hooks import BackwardPass, Update
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.state.calls import Call
from gradlab._capture.state.registry import Tracked
from gradlab._capture.torch_internals import CALL_IMPL, never_compile
from gradlab._experiments.sketching.circumstances import Circumstances, operations_behind
from gradlab._experiments.sketching.copies import Copies
from gradlab._experiments.sketching.dropout import DropoutOff
from gradlab._experiments.sketching.gathering import Gathered, Writer
from gradlab._experiments.sketching.precision import FinerPrecision
from gradlab._experiments.sketching.taps import Taps
from gradlab._experiments.sketching.tensors import (
    PARAM,
    Entry,
    Key,
    Tensors,
)
from gradlab._trace.sketches import (
    GRAD,
    Variant,
)

_TAPPED = 2  # first steps, in which each module's tensors are sketched
_BY_TENSOR = 200  # first steps. Of later ones, only the sums of the tensors are kept
_ROOM = 1 << 24  # bytes of new parameters, for which the old ones are let go


def sketcher(variant: Variant) -> type[Observer]:
    """The observer for one run."""
    return type("Sketcher", (_Sketcher,), {"variant": variant})


class _Sketcher(Observer):
    """Gathers the sketch of each step of the first training loop.

    An optimizer's parameters are sketched as it steps, and all other tensors with them. Those that
    are trained by hand are sketched after each backward pass.
    """

    variant: ClassVar[Variant]

    def install(self, module: Any) -> None:
        context, variant, patches = self.context, self.variant, self.context.patches
        self._taps = Taps(context, self._on_model, notes_precision=not variant.precision)
        self._tensors, self._copies = Tensors(context), Copies(context)
        self._open, self._opened_in = Gathered(), 0  # since the last update
        self._writer = Writer(context.record, self._tensors, self._is_by_tensor)
        self._circumstances = Circumstances(context)
        # Kept alive until the end, since a script's `main` drops its models before the watch ends.
        self._alive: list[Any] = []
        self._new_bytes = 0  # of the parameters that were made since
        self._left: dict[Key, Entry] = {}
        self._after_closure: Callable[[], None] | None = None
        self._closure_has_run, self._between_steps = False, True
        self._dropout = None if variant.dropout_off is None else DropoutOff(context, variant)
        self._finer = FinerPrecision(context, variant) if variant.precision else None
        # If dropout or the precision has patched it first, this gives it no shortcut.
        patches.around(
            nn.Module, CALL_IMPL, self._taps.around_call, shortcut=self._taps.passes_over
        )
        patches.around(nn.Module, "register_parameter", self._make_room)
        patches.on_undo(register_optimizer_step_pre_hook(self._wrap_closure).remove)

    def _is_by_tensor(self, step: int) -> bool:
        return step < _BY_TENSOR or step in self.context.options.deep

    def _on_model(self, model: nn.Module) -> bool | None:
        """An outermost module is about to run. True taps all its calls, and False its inputs."""
        loop, self._between_steps = self.context.thread.loop, False
        if loop.number or self._closure_has_run or not torch.is_grad_enabled():
            return None
        self._circumstances.before_forward(self._open, model)
        # An update by hand is noticed only after the next forward pass.
        steps = range(loop.counter.steps, loop.counter.steps + 1 + bool(loop.edits.by_hand))
        deep = self.context.options.deep
        return self.context.traced and any(step < _TAPPED or step in deep for step in steps)

    def after_call(self, call: Call) -> None:
        self._taps.after_call(call)
        if self._between_steps:
            self._copies.note(call)

    def on_backward(self, backward: BackwardPass) -> Around:
        context, event = self.context, backward.event
        loop, step = context.thread.loop, context.thread.loop.counter.steps
        if not event.accumulates or loop.number or self._closure_has_run:
            return
        if step != self._opened_in:  # an update made by hand has just been noticed
            self._close(self._opened_in)
        gathered, self._opened_in, self._between_steps = self._open, step, False
        self._circumstances.before_backward(gathered)
        if self._is_by_tensor(step):
            gathered.operations.add(operations_behind(backward.tops))
        context.readings.fetch()  # so that `event.scale` is known
        try:
            with self._taps.receiving(event.scale or 1.0):
                yield
        finally:
            self._circumstances.after_backward()
        context.readings.fetch()
        gathered.backward, gathered.passes = event.site, gathered.passes + 1
        gathered.losses += [] if event.value is None else [event.value]
        self._take_others(all_state=loop.edits.by_hand or not loop.optimizers)

    def on_step(self, update: Update) -> Around:
        context, event, tensors = self.context, update.event, self._tensors
        if context.thread.loop.number:
            return
        if update.is_over:
            context.guard.stand_down("a compiled optimizer step, which needs --eager")
            return
        context.readings.fetch()
        self._circumstances.note_optimizer(self._open, update.optimizer)
        taken = tensors.begin(pieces := tensors.params(update.params))

        def take_gradients() -> None:
            nonlocal pieces
            pieces = tensors.params(update.params) if update.has_closure else pieces
            if event.scaled:  # the optimizer applies them with the loss scale
                pieces = [piece._replace(scale=1.0) for piece in pieces]
            taken.add_grads(pieces, products=self._is_by_tensor(context.record.steps))
            self._take_others(all_state=True, at_update=True)
            self._open.entries |= taken.entries
            self._after_closure, self._closure_has_run = None, update.has_closure

        self._after_closure, self._closure_has_run = take_gradients, False
        if not update.has_closure:
            take_gradients()
        yield
        self._end_closure()  # if the optimizer did not call it
        self._closure_has_run, self._between_steps = False, True
        if not event.effective:
            self._open = Gathered()
            self._taps.take()
            return
        is_plain = all(map(is_, (p.values for p in pieces), (w for w, _ in update.params)))
        taken.add_update([] if is_plain else tensors.params(update.params))
        self._open.update = event.site
        self._close(event.step)
        self._opened_in = context.thread.loop.counter.steps

    def _end_closure(self) -> None:
        if self._after_closure is not None:
            self._after_closure()

    def _wrap_closure(self, optimizer: Any, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """The gradients are those of its first call. L-BFGS makes the others at other weights."""
        if torch.compiler.is_compiling() or not any(map(callable, (*args[1:], *kwargs.values()))):
            return None
        after = self.context.guard.hook(self._end_closure)

        def wrapped(closure: Any) -> Any:
            @functools.wraps(closure)
            def call(*args: Any, **kwargs: Any) -> Any:
                loss = closure(*args, **kwargs)
                after()
                return loss

            return call if callable(closure) else closure

        return (args[0], *map(wrapped, args[1:])), {k: wrapped(v) for k, v in kwargs.items()}

    never_compile(_wrap_closure)

    def _take_others(self, all_state: bool, at_update: bool = False) -> None:
        """Of the tensors that no optimizer steps, those with a gradient, or else all."""
        context, tensors = self.context, self._tensors
        if all_state:
            self._alive, self._new_bytes = [], 0
            for model in tensors.idle_models():
                if self._finer:
                    self._finer.cast(model)
        params = [*context.loops.params(context.thread.loop)]
        held = {param for info in context.record.optimizers.values() for param in info.params}
        # Until its optimizer has stepped, a parameter may turn out to be updated by hand.
        others = [
            (weight, tracked)
            for weight, tracked in params
            if not tracked.stepped and not (at_update and tracked.id in held)
            if tracked.owned or _is_trained(tracked, bool(held))
            if all_state or tracked.by_hand or tracked.grad_token
        ]
        pieces = tensors.params(others)
        if all_state:
            pieces += tensors.buffers() + self._copies.pieces(tensors)
            self._alive = [weight for weight, tracked in params if not tracked.info.transient]
            self._alive += context.registry.modules.items()
        if at_update:
            for key in [key for key in self._open.entries if key[0] == PARAM and key[1] in held]:
                del self._open.entries[key]
        if pieces:
            (taken := tensors.begin(pieces)).add_grads([])
            self._open.entries |= taken.entries

    def _make_room(self, call: PatchedCall) -> None:
        """A new model may need the memory of an old one, which only the watch still holds."""
        if isinstance(weight := call.argument(2, "param"), Tensor) and self._alive:
            self._new_bytes += 0 if nn.parameter.is_lazy(weight) else 4 * weight.numel()
            if self._new_bytes > _ROOM:
                self._take_what_is_left()

    def _take_what_is_left(self) -> None:
        tensors, params = self._tensors, self.context.loops.params(self.context.loops.all[0])
        pieces = tensors.params(live for live in params if tensors.knows(live[1].id))
        pieces += tensors.buffers() + self._copies.pieces(tensors, at_end=True)
        left = tensors.begin(pieces).entries
        self._left, self._alive = left if self._alive else self._left | left, []

    def _close(self, step: int) -> None:
        """What was gathered is all of this step, or one optimizer's part in it."""
        new, self._open = self._open, Gathered()
        new.taps, new.digests.data, new.digests.batches = self._taps.take()
        new.arrivals, new.copied_at = self._taps.arrivals, self._copies.site
        new.dropouts = self._dropout.take() if self._dropout else []
        if new.entries:
            self._writer.add(step, new)

    def before_stop(self) -> None:
        if self.context.thread.loop.number:
            return
        if not self.context.record.steps and self._open.passes:  # `.grad` may have been clipped
            params = self._tensors.params(self.context.loops.params(self.context.thread.loop))
            (taken := self._tensors.begin(params)).add_grads([])
            for key, now in taken.entries.items():
                if now.bits[GRAD] and (entry := self._open.entries.get(key)):
                    entry.bits[GRAD], entry.sums[GRAD] = now.bits[GRAD], now.sums[GRAD]
        if self._opened_in < max(1, self.context.record.steps):  # else no update followed
            self._close(self._opened_in)
        self._take_what_is_left()
        self._writer.finish(Gathered(self._left, copied_at=self._copies.site))


def _is_trained(tracked: Tracked, has_optimizer: bool) -> bool:
    """For a plain tensor. Beside an optimizer, it is more likely an input that wants a gradient."""
    return tracked.by_hand if has_optimizer else tracked.info.trainable
