"""Whether weights go on moving where the user's code sets their gradient to zero."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass, Update
from gradlab._capture.measure.tensors import readable
from gradlab._capture.patches import Around
from gradlab._capture.source.attributes import groups_of
from gradlab._capture.state.graph import is_leaf
from gradlab._capture.torch_internals import ATTRIBUTION, hooks_of, lacking
from gradlab._capture.training.gradients import grad_of
from gradlab._trace.events import Edit
from gradlab._trace.model import ParamId
from gradlab._trace.observations import Drift

_SAMPLE = 1 << 14
_MOST_PARAMS = 16
_STEPS = 3
_CANCELLED = 0.02  # a sum this small beside its terms may well round to zero


@dataclass
class _Mask:
    """A sample of one parameter, over steps in a row that had the same mask."""

    start: Tensor  # the weights before the first of them
    blocked: Tensor  # some gradient arrived, and the step found none
    passed: Tensor
    first: int
    last: int


class Masks(Evidence):
    """Stores the `drifts` of traced steps, for parameters whose gradient is edited or hooked.

    Weights are compared from just before one step to just before a later one, so those that the
    user's code puts back after each step have not moved.
    """

    name = "masks"
    events = (Edit,)
    traced_only = True

    def install(self, module: Any) -> None:
        self._edited: set[ParamId] = set()
        # The sum of what autograd sent since the last clearing, and that of its magnitudes.
        self._arrived: dict[ParamId, tuple[Tensor, Tensor]] = {}
        self._masks: dict[ParamId, _Mask] = {}
        self._told: set[ParamId] = set()

    def on_event(self, event: Edit) -> Iterator[Hashable]:
        if not self._edited.issuperset(event.grads):
            self._edited.update(event.grads)
            yield self.name, len(self._edited).bit_length()

    def on_backward(self, backward: BackwardPass) -> Around | None:
        if self._arrived:
            for _, tracked in self.context.registry.params.items():
                if tracked.stats is None or tracked.stats.zero:
                    self._arrived.pop(tracked.id, None)
        sees_hooks = not lacking(ATTRIBUTION)
        suspects = {
            id(tensor): tracked.id
            for tensor, tracked in self.context.loops.params(self.context.thread.loop)
            if tracked.id in self._edited or (sees_hooks and hooks_of(tensor))
            if tracked.id not in self._told and tracked.owned and _is_plain(tensor)
        }
        chosen = dict([*suspects.items()][:_MOST_PARAMS])
        if chosen and backward.event.accumulates and self.context.can_hook_nodes(self.name):
            return self._listen(backward, chosen)
        return None

    def _listen(self, backward: BackwardPass, suspects: dict[int, ParamId]) -> Around:
        """Hook the nodes that feed them: a parameter's own hooks may already have masked it."""
        handles = []
        try:
            for live in backward.nodes:
                for position, (edge, _) in enumerate(live.next_functions):
                    if is_leaf(edge) and (param := suspects.get(id(edge.variable))) is not None:
                        look = partial(self._look, param, position)
                        handles.append(live.register_hook(partial(self.context.guard.run, look)))
            yield
        finally:
            for handle in handles:
                handle.remove()

    def _look(self, param: ParamId, position: int, sent: Sequence[Any], received: object) -> None:
        if _is_plain(grad := sent[position]):
            sample = _sample(grad).float()
            total, size = self._arrived.get(param, (0.0, 0.0))
            self._arrived[param] = total + sample, size + sample.abs()

    def on_step(self, update: Update) -> None:
        if not self._arrived:
            return
        for tensor, tracked in update.params:
            sent = self._arrived.pop(tracked.id, None)
            if sent is not None and _is_plain(tensor) and _is_plain(grad := grad_of(tensor)):
                arrived = sent[0].abs() > _CANCELLED * sent[1]
                self._follow(update, tensor, tracked.id, arrived, _sample(grad) != 0)

    def _follow(
        self, update: Update, tensor: Tensor, param: ParamId, arrived: Tensor, passed: Tensor
    ) -> None:
        loop, mask = self.context.thread.loop, self._masks.pop(param, None)
        now, weights = loop.counter.steps, _sample(tensor).float()
        if not arrived.shape == passed.shape == weights.shape or arrived.device != passed.device:
            return
        blocked = arrived & ~passed
        if mask is None or mask.last < now - 1 or _differs(mask, blocked, passed):
            if blocked.any():
                self._masks[param] = _Mask(weights.clone(), blocked, passed, now, now)
                if mask is None or mask.last < now - 1:
                    loop.sampling.follow_up(now, _STEPS + 1)
            return
        mask.blocked, mask.passed, mask.last = mask.blocked | blocked, mask.passed | passed, now
        self._masks[param] = mask
        before, after = mask.start[mask.blocked], weights[mask.blocked]
        if now - mask.first >= _STEPS and (moved := int((before != after).sum())):
            change = float(torch.dist(before, after) / before.norm())
            drift = Drift(
                param, now - mask.first, len(before), moved, change, _decay(update, tensor)
            )
            update.event.drifts += (drift,)
            self._told.add(param)
            del self._masks[param]


def _differs(mask: _Mask, blocked: Tensor, passed: Tensor) -> bool:
    if (mask.start.shape, mask.start.device) != (blocked.shape, blocked.device):
        return True
    return bool(((mask.blocked & passed) | (mask.passed & blocked)).any())


def _decay(update: Update, tensor: Tensor) -> float:
    groups = groups_of(update.optimizer)
    own = (group for group in groups if any(tensor is param for param in group["params"]))
    return next((float(group.get("weight_decay") or 0) for group in own), 0.0)


def _is_plain(tensor: Tensor | None) -> TypeGuard[Tensor]:
    if tensor is None or not readable(tensor):
        return False
    return tensor.layout is torch.strided and tensor.is_floating_point()


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    return flat[:: flat.numel() // _SAMPLE | 1]
