"""Which weights an optimizer's step moved, and by about how much."""

import itertools
from typing import Any

from torch import Tensor

from gradlab._capture.context import Evidence
from gradlab._capture.distributed.dtensors import local_part
from gradlab._capture.hooks import BackwardPass, Update
from gradlab._capture.measure.weight_samples import WeightSample, changes
from gradlab._capture.patches import Around
from gradlab._capture.state.registry import Live
from gradlab._capture.training.gradients import grad_of
from gradlab._capture.training.shards import moved_anywhere
from gradlab._trace.model import ParamId
from gradlab._trace.record import UNREADABLE


class WeightChanges(Evidence):
    """Stores the `moved` and `update_ratios` of measured steps, which are all kept."""

    name = "weight_changes"
    may_be_skipped = True

    def install(self, module: Any) -> None:
        # Their last update showed in most of a sample, so they need no checksum.
        self._move_throughout: set[ParamId] = set()
        # Where steps are compiled, and seen only once they are over: the weights at the last pass.
        self._at_pass: dict[ParamId, WeightSample] | None = None

    def on_backward(self, backward: BackwardPass) -> None:
        if self._at_pass is not None:
            loop = self.context.thread.loop
            params = self.context.loops.params(loop) if loop.sampling.measured else ()
            self._at_pass = {t.id: self._sample(weight, t.id) for weight, t in params if t.stepped}

    def on_step(self, update: Update) -> Around | None:
        sharded = []
        if self.context.registry.any_sharded:
            sharded = [live for live in update.params if live[1].sharded]
        measured = self.context.thread.loop.sampling.measured
        if update.is_over:
            self._at_pass = self._at_pass or {}
            measured &= self._at_pass.keys() >= {*update.event.params}
        if measured:
            return self._compare(update, sharded)
        return self._stand_by(sharded) if sharded else None

    def _stand_by(self, sharded: list[Live]) -> Around:
        """Ranks may differ in depth, and must not differ in how often they exchange."""
        yield
        moved_anywhere(self.context, sharded, None)

    def _compare(self, update: Update, sharded: list[Live]) -> Around:
        # torch's own optimizers pass over a parameter that has no gradient.
        any_may_move = update.has_closure or not type(update.optimizer).__module__.startswith(
            "torch.optim."
        )
        held = [
            (tensor, tracked.id)
            for tensor, tracked in update.params
            if tracked.stats is not None
            or (
                tensor.requires_grad
                and (any_may_move or tracked.sharded or grad_of(tensor) is not None)
            )
        ]
        if update.is_over and self._at_pass:
            before = [self._at_pass.pop(param) for _, param in held]
        else:
            before = [*itertools.starmap(self._sample, held)]
        yield
        after = [*itertools.starmap(self._sample, held)]
        pairs = {
            param: (earlier, now)
            for (_, param), earlier, now in zip(held, before, after, strict=True)
            if earlier.readable and now.readable
        }
        if not (complete := len(pairs) == len(held)):
            self.context.miss(self.name, UNREADABLE)
        own = {}
        for (param, (_, now)), ratio in zip(pairs.items(), changes([*pairs.values()]), strict=True):
            if ratio is not None:
                own[param] = ratio
            (self._move_throughout.add if now.most_moved else self._move_throughout.discard)(param)
        ratios = moved_anywhere(self.context, sharded, own) if sharded else own
        if ratios is not None:
            event = update.event
            event.measured, event.moved, event.update_ratios = complete, tuple(ratios), ratios

    def _sample(self, weight: Tensor, param: ParamId) -> WeightSample:
        return WeightSample.of(local_part(weight), checksum=param not in self._move_throughout)
