"""Calls of torch's two clipping functions, and of torch_xla's replacement for one."""

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from gradlab._capture.context import Evidence
from gradlab._capture.measure.tensors import number
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.torch_internals import CLIP_WITH_NORM, CLIPPING, XLA_REPLACEMENTS
from gradlab._capture.training import gradients
from gradlab._capture.training.user_changes import catch_up
from gradlab._trace.events import Clip
from gradlab._trace.model import SiteId


class Clipping(Evidence):
    """Is a `Clip` event for each call, at either depth. The first calls that bite are kept."""

    name = "clipping"
    feature = CLIPPING
    keys_from = (Clip,)

    def install(self, module: Any) -> None:
        self._agreed: set[SiteId | None] = set()  # where the last norm was that of the snapshots
        self.context.patches.inside(getattr(clip_grad, CLIP_WITH_NORM), self._by_norm)
        self.context.patches.inside(clip_grad.clip_grad_value_, self._by_value)
        self.context.when_imported(XLA_REPLACEMENTS, self._install_xla)

    def _install_xla(self, module: Any) -> None:
        if hasattr(module, "clip_grad_norm_"):
            self.context.patches.around(module, "clip_grad_norm_", self._by_norm_xla)

    def keys(self, event: Clip) -> Iterator[Hashable]:
        yield event.site, event.measured > event.limit, event.scaled

    def _by_norm(self, call: PatchedCall) -> Around:
        return self._clip(call, Clip(by="norm", limit=number(call.argument(1, "max_norm")) or 0.0))

    def _by_norm_xla(self, call: PatchedCall) -> Around:
        with self.context.mode.absent():  # or its writes would be taken for the user's
            yield from self._by_norm(call)

    def _by_value(self, call: PatchedCall) -> Around:
        limit = number(call.argument(1, "clip_value"))
        return self._clip(call, Clip(by="value", limit=limit or 0.0))

    def _clip(self, call: PatchedCall, event: Clip) -> Around:
        context, tensors = self.context, call.argument(0, "parameters")
        if isinstance(tensors, Iterator):  # it can be read only once, and that is torch's to do
            torchs, tensors = itertools.tee(tensors)
            call.replace_argument(0, "parameters", torchs)
        catch_up(context)
        yield
        params = context.registry.live([tensors] if isinstance(tensors, Tensor) else [*tensors])
        held = [(t.stats, t.scale) for _, t in params if t.stats is not None]
        event.site, event.params = context.sites.here(), tuple(t.id for _, t in params)
        factor = math.nan
        if event.by == "value":
            event.measured = max((stats.absmax * scale for stats, scale in held), default=0.0)
        else:
            # torch's inner function is given the norm, and torch_xla's returns it.
            total = call.argument(2, "total_norm") if call.result is None else call.result
            known = math.hypot(*(stats.norm * scale for stats, scale in held))
            costs_a_sync = isinstance(total, Tensor) and not total.is_cpu and not context.traced
            trusted = costs_a_sync and event.site in self._agreed and math.isfinite(known)
            event.measured = known if trusted else number(total) or known
            # If the two differ, a write through `.data` has outdated the snapshots.
            self._agreed.discard(event.site)
            if math.isfinite(known) and math.isclose(
                event.measured, known, rel_tol=_tolerance(total)
            ):
                self._agreed.add(event.site)
                factor = min(1.0, event.limit / (event.measured + 1e-6))  # the epsilon is torch's
        event.scaled = any(scale != 1 for _, scale in held)
        event.grads = gradients.rescaled(context, params, factor)
        context.emit(event)


def _tolerance(total: object) -> float:
    """A norm of half-precision gradients is itself rounded to that precision."""
    if isinstance(total, Tensor) and total.is_floating_point():
        return max(1e-4, 2 * torch.finfo(total.dtype).eps)
    return 1e-4
