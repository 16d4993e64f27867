"""A `SyncBatchNorm` that trains on several ranks never calls `batch_norm`, but its parts."""

from typing import Any

from gradlab._capture.context import Adapter
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.state.calls import Call
from gradlab._capture.torch_internals import SYNC_BATCH_NORM, SyncBatchNorm


class SyncedNorms(Adapter):
    """Shows each such call to the hooks as the `batch_norm` that it amounts to."""

    name = "modes"
    feature = SYNC_BATCH_NORM

    def install(self, module: Any) -> None:
        self.context.patches.around(
            SyncBatchNorm, "apply", self._normalize, shortcut=self.context.mode.is_not_wanted
        )

    def _normalize(self, call: PatchedCall) -> Around:
        if call.args[0] is not SyncBatchNorm:  # a subclass may take other arguments
            return
        yield
        given, weight, bias, mean, variance, eps, momentum = call.args[1:8]
        arguments = given, mean, variance, weight, bias, True, momentum, eps
        self.context.mode.announce(Call("batch_norm", arguments, {}, call.result))
