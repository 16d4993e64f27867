"""DistributedDataParallel: what it wraps, when it syncs, and when it refuses to go on."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradlab._capture.context import Adapter
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import DDP, DDP_PRE_FORWARD, UNFINISHED_REDUCTION_ERROR
from gradlab._trace.events import UnfinishedReduction
from gradlab._trace.model import ParamId


class DataParallel(Adapter):
    """Marks wrapped parameters and passes that do not sync, and emits `UnfinishedReduction`."""

    name = "ranks"
    feature = DDP
    dormant = True

    def install(self, module: Any) -> None:
        self._wrappers: WeakTable[set[ParamId]] = WeakTable()
        self.context.patches.around(DistributedDataParallel, "__init__", self._construct)
        self.context.patches.around(DistributedDataParallel, DDP_PRE_FORWARD, self._pre_forward)

    def on_backward(self, backward: BackwardPass) -> Around:
        yield
        event = backward.event
        for wrapper, synced in self._wrappers.items():
            if not wrapper.require_forward_param_sync and not synced.isdisjoint(event.reached):
                event.micro_step = True

    def _construct(self, call: PatchedCall) -> Around:
        with self.context.mode.absent():
            yield
        self._register(call.args[0])

    def _register(self, wrapper: nn.Module) -> set[ParamId]:
        synced, registry = self._wrappers.get(wrapper), self.context.registry
        if synced is None:
            self.wake()
            registry.adopt(wrapper)
            owned = registry.own(p for p in wrapper.parameters() if p.requires_grad)
            site = self.context.sites.here()
            for tracked in owned:
                tracked.info.wrapped, tracked.info.wrapped_at = True, site
            synced = self._wrappers.set(wrapper, {tracked.id for tracked in owned})
        return synced

    def _pre_forward(self, call: PatchedCall) -> Around:
        context, wrapper = self.context, call.args[0]
        synced = self._register(wrapper)  # it may be older than the watch
        try:
            yield
        finally:
            if UNFINISHED_REDUCTION_ERROR in str(call.error):
                frozen = context.registry.own(
                    p for p in wrapper.parameters() if not p.requires_grad
                )
                event = UnfinishedReduction(site=context.sites.here(), params=(*sorted(synced),))
                event.frozen = tuple(tracked.id for tracked in frozen)
                context.emit(event)
