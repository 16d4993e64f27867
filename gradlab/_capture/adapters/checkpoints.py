"""`distributed.checkpoint` gives a new optimizer its state by a step with zeros, at rate zero."""

from typing import Any

from gradlab._capture.context import Adapter
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.torch_internals import CHECKPOINT_STATE, CHECKPOINTS, PRIME_OPTIMIZER


class DistributedCheckpoint(Adapter):
    """Leaves that step out, as it is no part of the training."""

    library = CHECKPOINT_STATE
    name = "order"
    feature = CHECKPOINTS

    def install(self, module: Any) -> None:
        self.context.patches.around(module, PRIME_OPTIMIZER, self._prime)

    def _prime(self, call: PatchedCall) -> Around:
        with self.context.hidden():
            yield
