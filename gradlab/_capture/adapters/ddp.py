"""DistributedDataParallel: what it wraps, when it syncs, and when it refuses to go on."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradlab._capture.context import Adapter
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import (
    DDP,
    DDP_PRE_FORWARD,
    MODULE_APPLY,
    UNFINISHED_REDUCTION_ERROR,
    parameters_of,
)
from gradlab._trace.events import UnfinishedReduction, Wrapper
from gradlab._trace.model import ParamId, SiteId


@dataclass
class _State:
    """What has happened to one wrapper. See `Wrapper` for the fields."""

    synced: set[ParamId]
    called: bool = False
    hook: SiteId | None = None
    recast: dict[ParamId, SiteId | None] = field(default_factory=dict)


class DataParallel(Adapter):
    """Marks wrapped parameters, gives passes their `wrappers`, and emits `UnfinishedReduction`."""

    name = "ranks"
    feature = DDP
    dormant = True

    def install(self, module: Any) -> None:
        self._wrappers: WeakTable[_State] = WeakTable()
        around = self.context.patches.around
        around(DistributedDataParallel, "__init__", self._construct)
        around(DistributedDataParallel, "register_comm_hook", self._register_hook)
        around(DistributedDataParallel, DDP_PRE_FORWARD, self._pre_forward)

    def on_backward(self, backward: BackwardPass) -> Around:
        yield
        event = backward.event
        for wrapper, state in self._wrappers.items():
            if state.synced.isdisjoint(event.reached):
                continue
            event.micro_step |= not wrapper.require_forward_param_sync
            if event.roots or state.recast or not state.called:
                params = tuple(sorted(state.synced))
                event.wrappers += (Wrapper(params, state.called, state.hook, {**state.recast}),)
            state.called = False

    def _construct(self, call: PatchedCall) -> Around:
        with self.context.mode.absent():
            yield
        self._register(call.args[0])

    def _register(self, wrapper: DistributedDataParallel) -> _State:
        state, context = self._wrappers.get(wrapper), self.context
        if state is None:
            context.patches.around(nn.Module, MODULE_APPLY, self._convert)
            self.wake()
            context.registry.adopt(wrapper)
            context.exchange.replicas = tuple(dist.get_process_group_ranks(wrapper.process_group))
            state, site = self._wrappers.set(wrapper, _State(set())), context.sites.here()
            for tensor, tracked in context.registry.live([*wrapper.parameters()]):
                if tensor.requires_grad:
                    state.synced.add(tracked.id)
                if tensor.requires_grad or not tracked.info.wrapped:
                    tracked.info.wrapped, tracked.info.wrapped_at = tensor.requires_grad, site
        return state

    def _register_hook(self, call: PatchedCall) -> Around:
        yield
        self._register(call.args[0]).hook = self.context.sites.here()

    def _convert(self, call: PatchedCall) -> Around:
        """A new dtype or device gives a parameter a new autograd node, which DDP has not hooked."""
        find = self.context.registry.find
        own = [p for p in parameters_of(call.args[0]).values() if p is not None]
        before = [(tracked.id, p.dtype, p.device) for p in own if (tracked := find(p))]
        yield
        after = {(tracked.id, p.dtype, p.device) for p in own if (tracked := find(p))}
        changed = {form[0] for form in before if form not in after}
        for _, state in self._wrappers.items():
            for param in state.synced & changed:
                state.recast.setdefault(param, self.context.sites.here())

    def _pre_forward(self, call: PatchedCall) -> Around:
        context, wrapper = self.context, call.args[0]
        state = self._register(wrapper)  # it may be older than the watch
        state.called |= torch.is_grad_enabled()
        try:
            yield
        finally:
            if UNFINISHED_REDUCTION_ERROR in str(call.error):
                frozen = context.registry.own(
                    p for p in wrapper.parameters() if not p.requires_grad
                )
                event = UnfinishedReduction(
                    site=context.sites.here(), params=(*sorted(state.synced),)
                )
                event.frozen = tuple(tracked.id for tracked in frozen)
                context.emit(event)
