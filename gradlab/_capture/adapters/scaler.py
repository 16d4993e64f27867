"""A GradScaler multiplies `.grad` by its scale until it unscales, and skips steps that overflow."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from gradlab._capture.context import Adapter
from gradlab._capture.hooks import BackwardPass, Update
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.source.attributes import stored
from gradlab._capture.state.calls import tensors_in
from gradlab._capture.state.graph import grad_fn
from gradlab._capture.state.registry import Live, Tracked, held_by
from gradlab._capture.torch_internals import scale_of
from gradlab._capture.training import gradients
from gradlab._capture.training.scales import set_scale
from gradlab._capture.training.user_changes import catch_up
from gradlab._trace.events import Backward, Step, Unscale
from gradlab._trace.model import Grads

_SCALE = "gradlab.scale"
_RESCALING = ("Mul", "Div", "Add", "Sum", "Mean")
_SEARCHED = 32


class Scaler(Adapter):
    """Gives each pass its `scale`, and emits `Unscale` events and the steps that were skipped."""

    dormant = True

    def install(self, module: Any) -> None:
        self._stepped: dict[int, bool] = {}  # for each loop inside `scaler.step`: did it step yet?
        self._open: set[tuple[int, str]] = set()  # by thread, the methods that are running
        self._observers = {
            name: partial(self._once, name, observer)
            for name, observer in (
                ("scale", self._scale),
                ("unscale_", self._unscale),
                ("step", self._step),
            )
        }
        self.context.patches.around(torch.amp.GradScaler, "__init__", self._construct)
        kinds = [torch.amp.GradScaler]
        for kind in kinds:  # a scaler may be older than the watch
            self._patch(kind, ["scale"])
            kinds += kind.__subclasses__()

    def _construct(self, call: PatchedCall) -> None:
        self._patch(type(call.args[0]), self._observers)

    def _patch(self, scaler: type, names: Iterable[str]) -> None:
        """A subclass such as `ShardedGradScaler` overrides methods, and may never call torch's."""
        for kind in scaler.__mro__:
            if issubclass(kind, torch.amp.GradScaler):
                for name in vars(kind).keys() & names:
                    self.context.patches.around(kind, name, self._observers[name])

    def _once(self, name: str, observer: Callable[..., Around], call: PatchedCall) -> Around:
        """An override that calls `super()` is still one call."""
        if (key := (threading.get_ident(), name)) not in self._open:
            self._open.add(key)
            try:
                yield from observer(call)
            finally:
                self._open.discard(key)

    def on_backward(self, backward: BackwardPass) -> None:
        pending = [top for top in backward.tops if top is not None]
        for live in pending:  # it may have been divided or added to since it was scaled
            if _SCALE in live.metadata:
                self.context.readings.then(_set_scale, backward.event, live.metadata[_SCALE])
                return
            if type(live).__name__.startswith(_RESCALING) and len(pending) < _SEARCHED:
                pending += [edge for edge, _ in live.next_functions if edge is not None]

    def on_step(self, update: Update) -> Around:
        event, loop = update.event, self.context.thread.loop.number
        # A fused optimizer unscales inside its kernel, and skips an overflow there too.
        fused = False
        if loop in self._stepped:
            self._stepped[loop] = True
            fused = stored(update.optimizer, "grad_scale") is not None
            if self._overflowed(update):
                event.effective, event.skipped = False, "overflow"
        if fused:
            self.context.emit(Unscale(site=event.site, params=event.params))
        else:
            self.context.readings.then(_note_scaled, event, [t for _, t in update.params])
        yield
        if fused and event.effective:
            event.grads = event.grads | self._unscaled(update.params)

    def _scale(self, call: PatchedCall) -> Around:
        yield
        scaler = call.args[0]
        self._construct(call)
        if not _is_enabled(scaler):
            return
        for tensor in tensors_in((call.result,)):
            self.wake()
            if (live := grad_fn(tensor)) is not None:
                scale: list[float | None] = []
                live.metadata[_SCALE] = scale
                held = scale_of(scaler)  # `get_scale` would sync
                self.context.readings.number(
                    scaler.get_scale() if held is None else held, scale.append
                )

    def _unscale(self, call: PatchedCall) -> Around:
        context = self.context
        if _is_enabled(call.args[0]):
            catch_up(context)
            with context.mode.absent():
                yield
            params, ids = context.registry.group(held_by(call.argument(1, "optimizer")))
            site = context.sites.here()
            context.emit(Unscale(site=site, params=ids, grads=self._unscaled(params)))

    def _unscaled(self, params: list[Live]) -> Grads:
        context = self.context
        context.readings.then(_forget_scale, [tracked for _, tracked in params])
        if context.options.tensors or context.registry.any_sharded:
            return gradients.measure(context, params, force=True)
        gradients.changed(context, params)
        return {}  # the snapshots are unscaled already

    def _overflowed(self, update: Update) -> bool:
        """A fused optimizer keeps its flag on the device. It comes with the step's snapshots."""
        flag = stored(update.optimizer, "found_inf", False)
        if isinstance(flag, torch.Tensor) and not flag.is_cpu:
            return any(self.context.readings.read([flag])[0])
        return bool(flag)

    def _step(self, call: PatchedCall) -> Around:
        context, optimizer = self.context, call.argument(1, "optimizer")
        if not (self._awake and _is_enabled(call.args[0])):
            return
        self._stepped[loop := context.thread.loop.number] = False
        try:
            yield
        finally:
            stepped = self._stepped.pop(loop, True)
        if not stepped:
            event = Step(site=context.sites.here(), effective=False, skipped="overflow")
            event.optimizer = context.registry.optimizers.get(optimizer)
            event.params = tuple(t.id for t in context.registry.own(held_by(optimizer)))
            context.emit(event)


def _is_enabled(scaler: Any) -> bool:
    return torch.amp.GradScaler.is_enabled(scaler)  # and not the user's override


def _set_scale(event: Backward, awaited: list[float]) -> None:
    set_scale(event, *awaited)


def _note_scaled(event: Step, params: list[Tracked]) -> None:
    event.scaled = any(tracked.scale != 1 and tracked.stats for tracked in params)


def _forget_scale(params: list[Tracked]) -> None:
    for tracked in params:
        tracked.scale = 1.0
