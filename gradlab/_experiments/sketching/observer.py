"""Gathers the sketch of each step, from tensors.py and taps.py, and from the optimizers."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import is_
from typing import Any, ClassVar
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from gradlab._analysis.graph import ops
from gradlab._capture.context import Observer
from gradlab._capture.distributed.dtensors import local_part
from gradlab._capture.distributed.exchange import world
from gradlab._capture.hooks import BackwardPass, Update
from gradlab._capture.measure.tensors import has_values, number
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.source.attributes import groups_of, stored
from gradlab._capture.state.calls import Call
from gradlab._capture.state.graph import edges_of, live_nodes, output_shape
from gradlab._capture.state.registry import Tracked
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import CALL_IMPL, PASS_THROUGH, never_compile
from gradlab._experiments.sketching.copies import Copies
from gradlab._experiments.sketching.dropout import DropoutOff
from gradlab._experiments.sketching.precision import FinerPrecision
from gradlab._experiments.sketching.projection import Pack
from gradlab._experiments.sketching.taps import Taps
from gradlab._experiments.sketching.tensors import (
    BUFFER,
    COPY,
    PARAM,
    Entry,
    Key,
    Tensors,
    total,
)
from gradlab._experiments.state import other_checksums, torch_checksum
from gradlab._trace.model import ParamId, SiteId
from gradlab._trace.sketches import (
    AFTER,
    GRAD,
    PRODUCT_AFTER,
    WEIGHTS,
    Digests,
    StepSketch,
    Tap,
    TensorSketch,
    Variant,
)

_TAPPED, _ONE_BY_ONE = 2, 200  # first steps. Of later ones only the sums of the tensors are kept
_ROOM = 1 << 24  # bytes
_NO_SETTINGS = ("params", "initial_lr", "foreach", "fused", "capturable", "differentiable")


@dataclass
class _Gathered:
    """What has been seen of one step, or of one optimizer's part in it."""

    entries: dict[Key, Entry] = field(default_factory=dict)
    digests: Digests = field(default_factory=Digests)
    settings: dict[str, set[float]] = field(default_factory=dict)
    operations: set[int] = field(default_factory=set)
    losses: list[float] = field(default_factory=list)
    taps: list[Tap] = field(default_factory=list)
    passes: int = 0
    turns: int = 0  # of later optimizers that had passes of their own
    arrivals: int = 0  # the number of the last gradient that came to a tap before the update
    draws: bool = False
    backward: SiteId | None = None
    update: SiteId | None = None

    def join(self, later: "_Gathered") -> None:
        """A parameter that two optimizers step goes from the first's weights to the second's."""
        self.turns += bool(later.passes)
        for tap in later.taps:
            tap.turn = self.turns
        for tap in (*self.taps, *later.taps):
            if tap.arrival > self.arrivals:
                tap.grad_turn = self.turns
        self.arrivals = later.arrivals
        for key, entry in later.entries.items():
            entry.turn = self.turns
            if (first := self.entries.setdefault(key, entry)) is not entry and entry.bits[AFTER]:
                first.sums[GRAD] += entry.sums[GRAD]
                first.bits[GRAD] += entry.bits[GRAD]
                first.sums[AFTER], first.bits[AFTER] = entry.sums[AFTER], entry.bits[AFTER]
                first.bits[PRODUCT_AFTER] = 0
        calls = 1 + max((tap.call for tap in self.taps), default=-1)
        for tap in later.taps:
            tap.call += calls
        for name, values in later.settings.items():
            self.settings.setdefault(name, set()).update(values)
        for name in ("data", "batches", "optimizer"):
            setattr(self.digests, name, getattr(self.digests, name) + getattr(later.digests, name))
        self.taps += later.taps
        self.losses += later.losses
        self.operations |= later.operations
        self.passes, self.draws = self.passes + later.passes, self.draws or later.draws


def sketcher(variant: Variant) -> type[Observer]:
    """The observer for one run."""
    return type("Sketcher", (_Sketcher,), {"variant": variant})


class _Sketcher(Observer):
    """Writes the record's `sketches`, for the first training loop.

    An optimizer's parameters are sketched as it steps, and all other tensors with them. Those that
    are trained by hand are sketched after each backward pass.
    """

    variant: ClassVar[Variant]

    def install(self, module: Any) -> None:
        context, variant, patches = self.context, self.variant, self.context.patches
        self._taps = Taps(context, self._on_model, notes_precision=not variant.precision)
        self._tensors, self._copies = Tensors(context), Copies(context)
        self._open, self._opened_in = _Gathered(), 0  # since the last update
        self._joined: tuple[int, _Gathered] | None = None  # another optimizer may yet join it
        self._latest: dict[ParamId, TensorSketch] = {}
        self._trained: set[Key] = set()
        # Kept alive until the end, since a script's `main` drops its models before the watch ends.
        self._alive: list[Any] = []
        self._new_bytes = 0  # of the parameters that were made since
        self._left: dict[Key, Entry] = {}
        self._schedulers: WeakTable[bool] = WeakTable()
        self._untouched, self._restored = other_checksums(), False
        self._saved_at = 0  # the step before which an optimizer's state was last asked for
        self._devices: set[torch.device] = set()
        self._drawn_before: int | None = None  # the generators, as the forward pass began
        self._after_closure: Callable[[], None] | None = None
        self._closure_has_run, self._between_steps = False, True
        self._dropout = None if variant.dropout_off is None else DropoutOff(context, variant)
        self._finer = FinerPrecision(context, variant) if variant.precision else None
        # If dropout or the precision has patched it first, this gives it no shortcut.
        patches.around(
            nn.Module, CALL_IMPL, self._taps.around_call, shortcut=self._taps.passes_over
        )
        patches.around(Optimizer, "state_dict", self._note_saving)
        patches.around(nn.Module, "register_parameter", self._make_room)
        patches.around(LRScheduler, "__init__", self._note_scheduler)
        patches.around(torch.random, "set_rng_state", self._note_restoring)
        patches.on_undo(register_optimizer_step_pre_hook(self._wrap_closure).remove)

    def _is_close(self, step: int, first: int) -> bool:
        return step < first or step in self.context.options.deep

    def _on_model(self, model: nn.Module) -> bool | None:
        """An outermost module is about to run. True taps all its calls, and False its inputs."""
        loop, self._between_steps = self.context.thread.loop, False
        if loop.number or self._closure_has_run or not torch.is_grad_enabled():
            return None
        if self._drawn_before is None:
            self._devices.add(next(nn.Module.parameters(model)).device)
            self._drawn_before = torch_checksum(self._devices - {torch.device("meta")})
            if not self._open.digests.generators:
                pairs = zip(other_checksums(), self._untouched, strict=True)
                others = sum(now for now, first in pairs if now != first)
                self._open.digests.generators = self._drawn_before + others % 2**32
        # An update by hand is noticed only after the next forward pass.
        steps = range(loop.counter.steps, loop.counter.steps + 1 + bool(loop.edits.by_hand))
        return self.context.traced and any(self._is_close(step, _TAPPED) for step in steps)

    def _note_scheduler(self, call: PatchedCall) -> None:
        self._schedulers.set(call.args[0], True)

    def _note_saving(self, call: PatchedCall) -> None:
        self._saved_at = self.context.thread.loop.counter.steps

    def _note_restoring(self, call: PatchedCall) -> None:
        self._restored |= not self.context.record.steps and self._drawn_before is None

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
        if self._drawn_before is not None:
            devices = self._devices - {torch.device("meta")}
            gathered.draws |= torch_checksum(devices) != self._drawn_before
        if self._is_close(step, _ONE_BY_ONE):
            gathered.operations.add(_operations(backward.tops))
        context.readings.fetch()  # so that `event.scale` is known
        try:
            with self._taps.receiving(event.scale or 1.0):
                yield
        finally:
            self._drawn_before = None
        context.readings.fetch()
        gathered.backward, gathered.passes = event.site, gathered.passes + 1
        gathered.losses += [] if event.value is None else [event.value]
        self._take_others(all_state=loop.edits.by_hand or not loop.optimizers)

    def on_step(self, update: Update) -> Around:
        context, event, tensors = self.context, update.event, self._tensors
        if context.thread.loop.number:
            return
        context.readings.fetch()
        self._note_optimizer(update.optimizer)
        taken = tensors.begin(pieces := tensors.params(update.params))

        def take_gradients() -> None:
            nonlocal pieces
            pieces = tensors.params(update.params) if update.has_closure else pieces
            if event.scaled:  # the optimizer applies them with the loss scale
                pieces = [piece._replace(scale=1.0) for piece in pieces]
            taken.add_grads(pieces, products=self._is_close(context.record.steps, _ONE_BY_ONE))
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
            self._open = _Gathered()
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

    def _note_optimizer(self, optimizer: Any) -> None:
        gathered, memory = self._open, stored(optimizer, "state", {})
        for group in groups_of(optimizer):
            for name, value in group.items():
                parts = () if name in _NO_SETTINGS else value if type(value) is tuple else [value]
                for place, found in enumerate(map(number, parts)):
                    if found is not None:
                        label = f"{name}[{place}]" if type(value) is tuple else str(name)
                        gathered.settings.setdefault(label, set()).add(found)
        held = [own for own in memory.values() if own and isinstance(own, dict)]
        gathered.digests.optimizer += bool(held)
        if self.context.record.steps - self._saved_at <= 1:
            kept = [local_part(v) for own in held for v in own.values() if isinstance(v, Tensor)]
            gathered.digests.optimizer += sum(Pack([*filter(has_values, kept)]).checksums())
        positions = [stored(s, "last_epoch", 0) for s, _ in self._schedulers.items()]
        gathered.digests.schedule = _digest(positions) if positions else 0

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
        new, self._open = self._open, _Gathered()
        new.taps, new.digests.data, new.digests.batches = self._taps.take()
        new.arrivals = self._taps.arrivals
        if not new.entries:
            return
        if self._joined and self._joined[0] == step:
            self._joined[1].join(new)
            return
        if self._joined:
            self._store(*self._joined)
        self._joined = step, new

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
        if self._joined:
            self._store(*self._joined)
            self._take_what_is_left()
            if self.context.record.steps:
                self._store(self._joined[0] + 1, _Gathered(self._left), is_end=True)
            self._joined = None

    def _store(self, number: int, gathered: _Gathered, is_end: bool = False) -> None:
        entries, digests, ranks = gathered.entries, gathered.digests, world()[1]
        self._trained.update(key for key, e in entries.items() if e.bits[GRAD] or e.bits[AFTER])
        trained = [entry for key, entry in entries.items() if key in self._trained]
        state = [e for key, e in entries.items() if key not in self._trained and key[0] != COPY]
        digests.weights, digests.grads, digests.after = (
            sum(entry.bits[part] for entry in trained) for part in (WEIGHTS, GRAD, AFTER)
        )
        digests.state = sum(entry.bits[WEIGHTS] for entry in state)
        digests.operations = sum(gathered.operations)
        step = self.context.record.sketches[number] = StepSketch(
            digests=digests,
            trained=total(trained, ranks),
            state=total(state, ranks),
            settings={name: tuple(sorted(found)) for name, found in gathered.settings.items()},
            loss=sum(gathered.losses) if gathered.losses else None,
            passes=gathered.passes,
            draws=gathered.draws,
            restored=self._restored,
            backward=gathered.backward,
            update=gathered.update,
            taps=gathered.taps,
            dropouts=self._dropout.rates_in(number) if self._dropout else [],
        )
        if copies := [entry for key, entry in entries.items() if key[0] == COPY]:
            step.copies = total(copies, ranks)
            step.copies.start, step.copied_at = len(copies), self._copies.site
        if self._is_close(number - is_end, _ONE_BY_ONE):
            self._store_each(step, entries)

    def _store_each(self, step: StepSketch, entries: dict[Key, Entry]) -> None:
        step.new_buffers, self._tensors.new_buffers = self._tensors.new_buffers, {}
        for (kind, key), entry in entries.items():
            param, sketch = ParamId(key), entry.finished()
            if kind == BUFFER:
                step.buffers[key] = sketch
            elif kind == PARAM and self._latest.get(param) == sketch:
                step.repeated.append(param)  # as most experts of a large pool are
            elif kind == PARAM:
                step.params[param] = self._latest[param] = sketch


def _is_trained(tracked: Tracked, has_optimizer: bool) -> bool:
    """For a plain tensor. Beside an optimizer, it is more likely an input that wants a gradient."""
    return tracked.by_hand if has_optimizer else tracked.info.trainable


def _operations(tops: list[Any]) -> int:
    """How a loss is reduced to one number and scaled is left out: a split batch changes that."""
    below, pending = [], dict.fromkeys(top for top in tops if top is not None)
    while pending:
        live, _ = pending.popitem()
        if output_shape(live) in ((), (1,)):
            pending.update((edge, None) for edge in edges_of(live) if edge is not None)
        else:
            below.append(live)
    names = Counter(type(live).__name__ for live in live_nodes(below))
    ignored = (*PASS_THROUGH, *(f"{kind}Backward" for kind in ops.RESHAPES))
    return _digest(sorted(pair for pair in names.items() if not pair[0].startswith(ignored)))


def _digest(values: list[Any] | Hashable) -> int:
    return crc32(repr(values).encode())
