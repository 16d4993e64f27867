"""Keeps the recorded gradients in step with the real ones."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from torch import Tensor

from gradlab._capture.dtensors import is_dtensor, local_part, piece_of
from gradlab._capture.fingerprints import Fingerprint
from gradlab._capture.handling import Touch
from gradlab._capture.probe import Probe
from gradlab._capture.registry import Live, Tracked
from gradlab._capture.shards import whole_gradients
from gradlab._capture.tensors import readable, summarize
from gradlab._trace.events import Edit, Read, Step, Write, ZeroGrad
from gradlab._trace.model import Grads, ParamId, SiteId


class Gradients:
    def __init__(self, probe: Probe, keep_values: bool, count_step: Callable[[Step], None]) -> None:
        self._probe = probe
        self.keep_values = keep_values
        self._count_step = count_step

    def measure(self, params: Iterable[Live], force: bool = False) -> Grads:
        """Snapshots of the gradients that are not as last seen."""
        changed: Grads = {}
        edited = self._probe.tracer.handling.grads_edited
        pieces = []
        for tensor, tracked in params:
            grad = grad_of(tensor)
            token = token_of(grad)
            # Writes through `.data` change neither the tensor nor its version.
            suspect = edited.pop(tracked.id, None) is not None or force
            if token == tracked.grad_token and (token is None or not suspect):
                continue
            tracked.grad_token = token
            if tracked.engine_holds_grad:
                continue
            if grad is None or readable(grad):
                stats = None if grad is None else summarize(grad, self.keep_values, tracked.scale)
                if stats is None or stats.zero:
                    tracked.scale = 1.0
                if stats != tracked.stats:
                    changed[tracked.id] = tracked.stats = stats
            elif is_dtensor(grad) and (piece := piece_of(grad)) is not None:
                pieces.append((tracked, piece))
            else:
                self._probe.record.unseen.setdefault("gradients without plain values", None)
        if pieces:
            changed |= whole_gradients(self._probe, pieces, self.keep_values)
            for tracked, _ in pieces:
                tracked.stats = changed[tracked.id]
        return changed

    def reconcile(self) -> None:
        """Record whatever the user's own code did since the last event."""
        probe, handling = self._probe, self._probe.tracer.handling
        params = probe.registry.params.items()
        for touch, read in _by_touch(handling.grads_read).items():
            probe.emit(Read, touch.site, params=read, whole=touch.whole)
        if handling.activation_read is not None:
            probe.emit(Read, handling.activation_read.site, whole=True)
        self._record_writes(params)
        touches = dict(handling.grads_edited)
        had = {tracked.id: tracked.stats for _, tracked in params}
        changes: dict[tuple[bool, Touch], Grads] = defaultdict(dict)
        for param, stats in self.measure(params).items():
            cleared = had[param] is not None and (stats is None or stats.zero)
            touch = touches.get(param, Touch(None, whole=had[param] is None))
            changes[cleared, touch][param] = stats
        for (cleared, touch), grads in changes.items():
            if cleared:
                probe.emit(ZeroGrad, touch.site, params=tuple(grads), by="hand", grads=grads)
            else:
                probe.emit(Edit, touch.site, replaced=touch.whole, grads=grads)
        handling.clear()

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
            if tracked.weights is not None:
                now = Fingerprint.of(tensor)
                ratio, tracked.weights = now.change_since(tracked.weights), now
            if touch is None and ratio is None:
                continue
            if not tracked.stepped and tracked.id in handling.grads_read:
                tracked.by_hand = True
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


def grad_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def token_of(grad: Tensor | None) -> tuple[int, int] | None:
    """Changes whenever autograd or an ordinary in-place call changes the gradient."""
    if grad is None or grad.is_inference():
        return None if grad is None else (id(grad), 0)
    return id(grad), grad._version + (local_part(grad)._version if is_dtensor(grad) else 0)


def _by_touch(touches: dict[ParamId, Touch]) -> dict[Touch, tuple[ParamId, ...]]:
    groups = defaultdict(list)
    for param, touch in touches.items():
        groups[touch].append(param)
    return {touch: tuple(params) for touch, params in groups.items()}
