"""Which weights an optimizer's step moved, and by about how much."""

from typing import Any

from torch import Tensor

from gradlab._capture.context import Evidence
from gradlab._capture.distributed.dtensors import local_part
from gradlab._capture.hooks import Update
from gradlab._capture.measure.fingerprints import Fingerprint
from gradlab._capture.measure.tensors import readable
from gradlab._capture.patches import Around
from gradlab._capture.state.registry import Tracked
from gradlab._capture.training.shards import moved_anywhere
from gradlab._trace.model import ParamId


class WeightChanges(Evidence):
    """Stores the `moved` and `update_ratios` of traced steps, which are all kept."""

    name = "weight_changes"

    def install(self, module: Any) -> None:
        # Their last update showed in most of a sample, so they need no checksum.
        self._move_throughout: set[ParamId] = set()

    def on_step(self, update: Update) -> Around | None:
        sharded = [tracked for _, tracked in update.params if tracked.sharded]
        # Ranks may differ in depth, and must not differ in what they exchange about shards.
        return self._compare(update, sharded) if sharded or self.context.traced else None

    def _compare(self, update: Update, sharded: list[Tracked]) -> Around:
        before = [
            (tensor, tracked.id, self._fingerprint(tensor, tracked.id))
            for tensor, tracked in update.params
            if (tensor.requires_grad or tracked.stats is not None) and readable(local_part(tensor))
        ]
        yield
        ratios = {}
        for tensor, param, earlier in before:
            now = self._fingerprint(tensor, param)
            if (ratio := now.change_since(earlier)) is not None:
                ratios[param] = ratio
            (self._move_throughout.add if now.most_moved else self._move_throughout.discard)(param)
        if sharded:
            ratios = moved_anywhere(self.context, sharded, ratios)
        event = update.event
        event.measured, event.moved, event.update_ratios = True, tuple(ratios), ratios

    def _fingerprint(self, weight: Tensor, param: ParamId) -> Fingerprint:
        return Fingerprint.of(local_part(weight), checksum=param not in self._move_throughout)
