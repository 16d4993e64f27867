"""FSDP2 computes with a gathered twin of each parameter, and keeps `.grad` on a DTensor shard."""

from typing import Any

from gradlab._capture.context import Adapter
from gradlab._capture.patches import PatchedCall
from gradlab._capture.torch_internals import FSDP2, FSDP_GATHER, FSDP_PARAMS, gathered_twin_of


class FullySharded(Adapter):
    """Makes each gathered twin stand for its sharded parameter in the graph."""

    library = FSDP_PARAMS
    name = "gradients"
    feature = FSDP2

    def install(self, module: Any) -> None:
        self.context.patches.around(module.FSDPParam, FSDP_GATHER, self._gather)

    def _gather(self, call: PatchedCall) -> None:
        registry, param = self.context.registry, call.args[0]
        (tracked,) = registry.own([param.sharded_param])
        registry.twins.set(gathered_twin_of(param), tracked)
