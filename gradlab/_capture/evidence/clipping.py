"""Calls of torch's two clipping functions, and of torch_xla's replacement for one."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from operator import ne
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.utils import clip_grad

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import KeepOnly
from gradlab._capture.measure.tensors import number
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.state.registry import Tracked
from gradlab._capture.step_log import Known
from gradlab._capture.torch_internals import CLIP_WITH_NORM, CLIPPING, XLA_REPLACEMENTS
from gradlab._capture.training import gradients
from gradlab._capture.training.user_changes import catch_up
from gradlab._trace.events import Clip
from gradlab._trace.model import SiteId

_HALF = (torch.float16, torch.bfloat16)


class Clipping(Evidence):
    """Is a `Clip` event for each call, at either depth. The first calls that bite are kept."""

    name = "clipping"
    feature = CLIPPING
    events = (Clip,)

    def install(self, module: Any) -> None:
        self._agreed: set[SiteId | None] = set()  # where the last norm was that of the snapshots
        self.context.patches.inside(
            getattr(clip_grad, CLIP_WITH_NORM), self._by_norm, shortcut=self._log
        )
        self.context.patches.inside(clip_grad.clip_grad_value_, self._by_value)
        self.context.when_imported(XLA_REPLACEMENTS, self._install_xla)

    def _install_xla(self, module: Any) -> None:
        if hasattr(module, "clip_grad_norm_"):
            self.context.patches.around(module, "clip_grad_norm_", self._by_norm_xla)

    def on_event(self, event: Clip) -> list[Hashable]:
        return [KeepOnly((Clip, event.site, event.measured > event.limit, event.scaled))]

    def _log(self, args: tuple[Any, ...], kwargs: Any) -> Callable[..., None] | None:
        """The step log's way: a known clipping needs only the norm that it was given."""
        log = self.context.log
        if not log.takes_calls() or len(args) < 3:
            return None
        tensors, limit, total = args[:3]
        if (
            type(tensors) is not list
            or type(limit) not in (float, int)
            or type(total) is not Tensor
        ):
            return None
        known = log.begin([Clip, limit, *map(id, tensors)])
        return None if known is None else partial(self._append, known, tensors, total)

    def _append(self, known: Known, tensors: list[Tensor], total: Tensor, error: Any) -> None:
        context, log = self.context, self.context.log
        if error is not None:
            return
        _, tokens = log.look()
        changed = [*map(ne, tokens, log.tokens)]
        if tokens and changed == known.changed:
            log.entries.append((known, changed, (context.readings.awaited(total), total.dtype)))
            log.tokens = tokens
        else:
            known.changed = changed
            context.guard.run(self._end, replace(known.event), tensors, total)

    def _finish(self, event: Clip, clipped: list[Tracked], total: Any) -> None:
        readings, event.grads = self.context.readings, {}
        readings.then(self._complete, event, clipped, *total)
        readings.then(lambda: gradients.store_rescaled(event.grads, clipped, _factor(event)))
        self.context.emit(event, logged=True)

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
        if type(tensors) is not list and isinstance(
            tensors, Iterator
        ):  # it can be read only once, and that is torch's to do
            torchs, tensors = itertools.tee(tensors)
            call.replace_argument(0, "parameters", torchs)
        if type(tensors) is not list and isinstance(tensors, Tensor):
            tensors = [tensors]
        # An iterator may be the user's code, which must not run before torch asks.
        params = None
        if type(tensors) in (list, tuple):
            params, event.params = context.registry.group([*tensors])
        catch_up(context, params)
        event.site = context.sites.here()
        if event.site in self._agreed and params:
            context.log.learn(event, self._finish)
        yield
        # torch's inner function is given the norm, and torch_xla's returns it.
        total = call.argument(2, "total_norm") if call.result is None else call.result
        self._end(event, tensors, total)

    def _end(self, event: Clip, tensors: Iterable[Tensor], total: object) -> None:
        context, dtype = self.context, total.dtype if isinstance(total, Tensor) else None
        context.log.close()
        params, event.params = context.registry.group([*tensors])
        norm = context.readings.awaited(total)
        context.readings.then(self._complete, event, [t for _, t in params], norm, dtype)
        # In half precision, the products are rounded too coarsely for a whole snapshot.
        is_rounded = dtype in _HALF and context.thread.loop.sampling.measured
        if event.site in self._agreed and not is_rounded:
            event.grads = gradients.rescaled(context, params, partial(_factor, event))
        else:
            event.grads = gradients.measure(context, params)
        context.emit(event)

    def _complete(self, event: Clip, params: list[Tracked], norm: list[Any], dtype: Any) -> None:
        """With the snapshots as they were before the call."""
        held = [(t.stats, t.scale) for t in params if t.stats is not None]
        event.scaled = not {scale for _, scale in held} <= {1}
        if event.by == "value":
            event.measured = max((stats.absmax * scale for stats, scale in held), default=0.0)
            return
        known = math.hypot(*[stats.norm * scale for stats, scale in held])
        event.measured = known if norm[0] is None else norm[0]
        # A norm of half-precision gradients is itself rounded to that precision.
        tolerance = 2 * torch.finfo(dtype).eps if dtype in _HALF else 1e-4
        # If the two differ, a write through `.data` has outdated the snapshots.
        if math.isfinite(known) and math.isclose(event.measured, known, rel_tol=tolerance):
            self._agreed.add(event.site)
        elif event.site in self._agreed:
            self._agreed.remove(event.site)
            self.context.log.forget()


def _factor(event: Clip) -> float:
    """That of torch's clipping by norm, with its epsilon. A NaN stays one."""
    return min(event.limit / (event.measured + 1e-6), 1.0)
