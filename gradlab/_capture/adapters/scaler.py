"""A GradScaler multiplies `.grad` by its scale until it unscales, and skips steps that overflow."""

from typing import Any

import torch

from gradlab._capture.adapters.base import Adapter
from gradlab._capture.calls import tensors_in
from gradlab._capture.graph import grad_fn
from gradlab._capture.registry import Live, held_by
from gradlab._trace.events import Step, Unscale

_SCALE = "gradlab.scale"
_RESCALING = ("Mul", "Div", "Add", "Sum", "Mean")
_SEARCHED = 32


class Scaler(Adapter):
    _in_use = False
    _stepping = False  # inside scaler.step
    _stepped = False

    def install(self, module: Any) -> None:
        for name in ("scale", "unscale_", "step"):
            observer = getattr(self, "_" + name.rstrip("_"))
            self.probe.patches.around(torch.amp.GradScaler, name, observer)

    def before_backward(self, tops: list[Any], fields: dict[str, Any]) -> None:
        pending = [top for top in tops if top is not None] if self._in_use else []
        for live in pending:  # it may have been divided or added to since it was scaled
            if _SCALE in live.metadata:
                fields["scale"] = live.metadata[_SCALE]
                return
            if type(live).__name__.startswith(_RESCALING) and len(pending) < _SEARCHED:
                pending += [edge for edge, _ in live.next_functions if edge is not None]

    def before_step(self, optimizer: Any, params: list[Live], fields: dict[str, Any]) -> None:
        if not self._in_use:
            return
        self._stepped = True
        if self._stepping and getattr(optimizer, "grad_scale", None) is not None:
            self._emit_unscale(params, {})  # a fused optimizer unscales inside its kernel
        elif any(tracked.scale != 1 and tracked.stats for _, tracked in params):
            fields["scaled"] = True
        if self._stepping and getattr(optimizer, "found_inf", False):
            fields |= {"effective": False, "skipped": "overflow"}

    def after_step(self, optimizer: Any, params: list[Live], event: Step) -> None:
        if (
            self._stepping
            and getattr(optimizer, "grad_scale", None) is not None
            and event.effective
        ):
            event.grads = event.grads | self._measure_unscaled(params)

    def _scale(self, original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        scaled = original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            self.probe.safely(self._mark, scaler, scaled)
        return scaled

    def _mark(self, scaler: Any, scaled: Any) -> None:
        self._in_use = True
        for tensor in tensors_in((scaled,)):
            if (live := grad_fn(tensor)) is not None:
                live.metadata[_SCALE] = scaler.get_scale()

    def _unscale(self, original: Any, scaler: Any, optimizer: Any) -> None:
        if not scaler.is_enabled():
            return original(scaler, optimizer)
        self.probe.safely(self.recorder.gradients.reconcile)
        with self.recorder.mode.absent():
            original(scaler, optimizer)
        self.probe.safely(self._record_unscale, optimizer)

    def _record_unscale(self, optimizer: Any) -> None:
        params = self._live(optimizer)
        self._emit_unscale(params, self._measure_unscaled(params))

    def _measure_unscaled(self, params: list[Live]) -> Any:
        for _, tracked in params:
            tracked.scale = 1.0
        if self.probe.deep or not all(t.stats is None or t.stats.brief for _, t in params):
            return self.recorder.gradients.measure(params, force=True)
        return self.recorder.gradients.rescaled(params, 1.0)  # snapshots are unscaled already

    def _emit_unscale(self, params: list[Live], grads: Any) -> None:
        held = tuple(tracked.id for _, tracked in params)
        self.probe.emit(Unscale, self.probe.sites.here(), params=held, grads=grads)

    def _step(self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._stepping, self._stepped = scaler.is_enabled(), False
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        finally:
            self._stepping = False
        if scaler.is_enabled() and self._in_use and not self._stepped:
            self.probe.safely(self._record_skip, optimizer)
        return result

    def _record_skip(self, optimizer: Any) -> None:
        self.probe.emit(
            Step,
            self.probe.sites.here(),
            optimizer=self.probe.registry.optimizers.get(optimizer),
            params=tuple(tracked.id for _, tracked in self._live(optimizer)),
            effective=False,
            skipped="overflow",
        )

    def _live(self, optimizer: Any) -> list[Live]:
        return self.probe.registry.live(held_by(optimizer))
