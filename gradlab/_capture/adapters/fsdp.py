"""FSDP2 computes with a gathered twin of each parameter, and keeps `.grad` on a DTensor shard."""

from typing import Any

from gradlab._capture.adapters.base import Adapter


class FullySharded(Adapter):
    needs = "torch.distributed.fsdp._fully_shard._fsdp_param"

    def install(self, module: Any) -> None:
        self.probe.patches.around(module.FSDPParam, "to_unsharded", self._gather)

    def _gather(self, original: Any, param: Any) -> None:
        self.probe.safely(self._pair, param)
        original(param)

    def _pair(self, param: Any) -> None:
        registry = self.probe.registry
        (tracked,) = registry.own([param.sharded_param])
        registry.twins.set(param._unsharded_param, tracked)
