"""Keeps the recorded gradients in step with the real ones."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from gradlab._capture.dtensors import is_dtensor, local_part, piece_of
from gradlab._capture.fingerprints import Fingerprint
from gradlab._capture.handling import Touch
from gradlab._capture.norms import SMALLEST, Norms
from gradlab._capture.probe import Probe
from gradlab._capture.registry import Live, Tracked
from gradlab._capture.shards import whole_gradients
from gradlab._capture.tensors import readable, summarize
from gradlab._trace.events import Edit, Read, Step, Write, ZeroGrad
from gradlab._trace.model import Grads, ParamId, SiteId, Stats

Change = tuple[Tracked, Tensor | None]
_UNKNOWN = (0, -1)  # a token that no gradient has


class Gradients:
    def __init__(self, probe: Probe, keep_values: bool, count_step: Callable[[Step], None]) -> None:
        self._probe = probe
        self.keep_values = keep_values
        self._count_step = count_step
        self._handled_by_hand = False  # the user's code has cleared or applied a gradient itself

    def changed(self, params: Iterable[Live]) -> list[Change]:
        """The gradients that are not as last seen, which from now on count as seen."""
        changes: list[Change] = []
        # Writes through `.data` change neither the tensor nor its version.
        edited = self._probe.tracer.handling.grads_edited
        for tensor, tracked in params:
            grad = tensor.grad if tensor.is_leaf else None
            if grad is None:
                if tracked.grad_token is not None:
                    tracked.grad_token = None
                    changes.append((tracked, None))
                continue
            token = (id(grad), grad._version) if type(grad) is Tensor else token_of(grad)
            if token != tracked.grad_token or tracked.id in edited:
                tracked.grad_token = token
                edited.pop(tracked.id, None)
                changes.append((tracked, grad))
        return changes

    def measure(self, params: list[Live], force: bool = False) -> Grads:
        """Snapshots of the gradients that have changed, or with `force` of all of them."""
        for _, tracked in params if force else ():
            tracked.grad_token = tracked.grad_token and _UNKNOWN
        changes = self.changed(params)
        return self.snapshots(changes) if changes else {}

    def snapshots(self, changes: list[Change]) -> Grads:
        grads: Grads = {}
        pieces, plain, detailed = [], [], []
        deep = self._probe.deep
        for tracked, grad in changes:
            if tracked.engine_holds_grad:
                continue
            if grad is None:
                grads[tracked.id] = tracked.stats = None
                tracked.scale = 1.0
            elif not deep and type(grad) is Tensor and _ordinary(grad):
                plain.append((tracked, grad))
            elif readable(grad):
                detailed.append((tracked, grad))
            elif is_dtensor(grad) and (piece := piece_of(grad)) is not None:
                pieces.append((tracked, piece))
            else:
                self._probe.record.unseen.setdefault("gradients without plain values", None)
        dense = [grad for _, grad in plain]
        norms = Norms(dense)(dense) if dense else ()
        for (tracked, grad), norm in zip(plain, norms, strict=True):
            if SMALLEST < norm < math.inf:
                norm /= tracked.scale
                grads[tracked.id] = tracked.stats = Stats(0.0, norm, norm, True)
            else:
                detailed.append((tracked, grad))
        for tracked, grad in detailed:
            stats = summarize(grad, self.keep_values, tracked.scale)
            if stats.zero:
                tracked.scale = 1.0
            if stats != tracked.stats:
                grads[tracked.id] = tracked.stats = stats
        if pieces:
            grads |= whole_gradients(self._probe, pieces, self.keep_values)
            for tracked, _ in pieces:
                tracked.stats = grads[tracked.id]
        return grads

    def rescaled(self, params: list[Live], factor: float) -> Grads:
        """Snapshots after a multiplication by a known factor, without a second look if untraced."""
        changes = self.changed(params)
        known = all(tracked.stats is not None and tracked.stats.brief for tracked, _ in changes)
        if self._probe.deep or not known or not 0 < factor < math.inf:
            return self.snapshots(changes)
        grads: Grads = {}
        for tracked, _ in changes if factor != 1 else ():
            norm = tracked.stats.norm * factor if tracked.stats is not None else 0.0
            grads[tracked.id] = tracked.stats = Stats(0.0, norm, norm, True)
        return grads

    def reconcile(self, thorough: bool = False) -> None:
        """Record whatever the user's own code did since the last event.

        Untraced, a step made by hand is costly to see, and is looked for only when `thorough`.
        """
        probe, handling = self._probe, self._probe.tracer.handling
        params = probe.registry.params.items()
        if not probe.deep and not self._handled_by_hand:
            self._record_edits(self.changed(params), {})
            return
        if not probe.deep and not thorough:
            params = [live for live in params if not live[1].by_hand]  # their step may be half done
        elif not probe.deep:
            self._suspect_data_writes(params)
        for touch, read in _by_touch(handling.grads_read).items():
            probe.emit(Read, touch.site, params=read, whole=touch.whole)
        if handling.activation_read is not None:
            probe.emit(Read, handling.activation_read.site, whole=True)
        self._record_writes(params)
        touches = dict(handling.grads_edited)
        self._record_edits(self.changed(params), touches)
        if probe.deep or thorough:
            handling.clear()

    def _suspect_data_writes(self, params: list[Live]) -> None:
        """Untraced, `grad.data.zero_()` leaves no sign but the values."""
        for tensor, tracked in params:
            grad = grad_of(tensor)
            held = tracked.stats is not None and not tracked.stats.zero
            if held and grad is not None and readable(grad) and _ordinary(grad) and not grad.any():
                tracked.grad_token = _UNKNOWN

    def _record_edits(self, changes: list[Change], touches: dict[ParamId, Touch]) -> None:
        if not changes:
            return
        had = {tracked.id: tracked.stats for tracked, _ in changes}
        groups: dict[tuple[bool, Touch], Grads] = defaultdict(dict)
        for param, stats in self.snapshots(changes).items():
            cleared = had[param] is not None and (stats is None or stats.zero)
            touch = touches.get(param, Touch(None, whole=had[param] is None))
            groups[cleared, touch][param] = stats
        for (cleared, touch), grads in groups.items():
            if cleared:
                self._handled_by_hand = True
                self._probe.emit(ZeroGrad, touch.site, params=tuple(grads), by="hand", grads=grads)
            else:
                self._probe.emit(Edit, touch.site, replaced=touch.whole, grads=grads)

    def remember_weights(self, params: Iterable[Live]) -> None:
        """Start looking out for updates that no optimizer announces."""
        for tensor, tracked in params:
            if (
                tracked.weights is None
                and not (tracked.stepped or tracked.sharded)
                and readable(tensor)
            ):
                tracked.weights = Fingerprint.of(tensor)

    def _record_writes(self, params: list[Live]) -> None:
        probe, handling = self._probe, self._probe.tracer.handling
        written: dict[ParamId, Touch] = {}
        applied: list[Tracked] = []
        ratios: dict[ParamId, float] = {}
        site: SiteId | None = None
        for tensor, tracked in params:
            if tracked.engine_holds_grad:  # the engine swaps its weights in and out
                continue
            touch = handling.weights_written.get(tracked.id)
            if not tracked.passes and touch is not None and not probe.record.steps:
                tracked.info.initialized = touch.site
                continue
            ratio = None
            if tracked.weights is not None and (probe.deep or tracked.by_hand):
                now = Fingerprint.of(tensor)
                ratio, tracked.weights = now.change_since(tracked.weights), now
            if touch is None and ratio is None:
                continue
            if not tracked.stepped and tracked.id in handling.grads_read:
                tracked.by_hand = self._handled_by_hand = True
            if tracked.by_hand and tracked.stats is not None:
                applied.append(tracked)
                site = touch.site if touch is not None else site
                if ratio is not None:
                    ratios[tracked.id] = ratio
            else:
                written[tracked.id] = touch or Touch(None)
        for touch, changed in _by_touch(written).items():
            probe.emit(Write, touch.site, params=changed)
        if applied:
            held = tuple(tracked.id for tracked in applied)
            self._count_step(
                probe.emit(Step, site, params=held, moved=tuple(ratios), update_ratios=ratios)
            )


def _ordinary(grad: Tensor) -> bool:
    dense = grad.layout is torch.strided and not grad.is_meta
    return dense and grad.dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def grad_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf else None


def token_of(grad: Tensor) -> tuple[int, int]:
    """Changes whenever autograd or an ordinary in-place call changes the gradient."""
    return id(grad), grad._version + (local_part(grad)._version if is_dtensor(grad) else 0)


def _by_touch(touches: dict[ParamId, Touch]) -> dict[Touch, tuple[ParamId, ...]]:
    groups = defaultdict(list)
    for param, touch in touches.items():
        groups[touch].append(param)
    return {touch: tuple(params) for touch, params in groups.items()}
