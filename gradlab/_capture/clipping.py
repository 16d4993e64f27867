"""Observes torch's two ways of clipping gradients."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor
from torch.nn.utils import clip_grad

from gradlab._capture.linear import number
from gradlab._trace.events import Clip

if TYPE_CHECKING:
    from gradlab._capture.recorder import Recorder


class Clipping:
    def __init__(self, recorder: "Recorder", catch_up: Callable[[], None]) -> None:
        self._probe = recorder.probe
        self._gradients = recorder.gradients
        self._routine = recorder.routine
        self._catch_up = catch_up

    def install(self) -> None:
        self._probe.patches.inside(clip_grad._clip_grads_with_norm_, self._clip_norm)
        self._probe.patches.inside(clip_grad.clip_grad_value_, self._clip_value)

    def _clip_norm(
        self, original: Any, parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kw: Any
    ) -> Any:
        parameters = _listed(parameters)
        routine = self._routine.listening and self._routine.expects(Clip, len(parameters))
        if not routine:
            self._probe.safely(self._catch_up)
        result = original(parameters, max_norm, total_norm, *args, **kw)
        if not (routine and self._routine.followed((float(total_norm), float(max_norm)))):
            self._probe.safely(self._record_clip, parameters, "norm", max_norm, total_norm)
        return result

    def _clip_value(
        self, original: Any, parameters: Any, clip_value: Any, *args: Any, **kwargs: Any
    ) -> Any:
        parameters = _listed(parameters)
        self._probe.safely(self._catch_up)
        result = original(parameters, clip_value, *args, **kwargs)
        self._probe.safely(self._record_clip, parameters, "value", clip_value, None)
        return result

    def _record_clip(
        self, tensors: list[Tensor], by: Literal["norm", "value"], limit: Any, norm: Any
    ) -> None:
        params = self._probe.registry.live(tensors)
        held = [(t.stats, t.scale) for _, t in params if t.stats is not None]
        if by == "value":
            measured = max((stats.absmax * scale for stats, scale in held), default=0.0)
        else:
            measured = number(norm) or math.hypot(*(stats.norm * scale for stats, scale in held))
        limit = number(limit) or 0.0
        factor = min(1.0, limit / (measured + 1e-6)) if by == "norm" else math.nan
        self._probe.emit(
            Clip,
            self._probe.sites.here(),
            params=tuple(tracked.id for _, tracked in params),
            by=by,
            limit=limit,
            measured=measured,
            scaled=any(scale != 1 for _, scale in held),
            grads=self._gradients.rescaled(params, factor if math.isfinite(measured) else math.nan),
        )


def _listed(parameters: Any) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)
