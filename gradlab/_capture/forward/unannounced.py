"""The few calls that a torch function mode misses, or must not be there for."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from gradlab._capture.context import Observer
from gradlab._capture.patches import Around, PatchedCall, Patches
from gradlab._capture.state.calls import Call
from gradlab._capture.torch_internals import DeviceContext


class UnannouncedCalls(Observer):
    """Patches those calls, and shows them to the hooks as the mode would."""

    def install(self, module: Any) -> None:
        context, around = self.context, self.context.patches.around
        around(nn.Parameter, "__new__", functools.partial(self._construct, "Parameter"))
        variable = type(torch.autograd.Variable)
        around(variable, "__call__", functools.partial(self._construct, "Variable"))
        around(nn.Parameter, "__deepcopy__", self._copy)
        around(torch.utils, "swap_tensors", self._swap_tensors)
        # These are needed for as long as any thread has the mode, which may be after the watch.
        lasting = Patches(context.guard, lambda _: True, when_off=context.mode.withdraw)
        context.patches.on_undo(lambda: context.mode.when_gone(lasting.undo))
        for attention in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention):
            lasting.around(
                attention, "forward", self._attention, compiles=True, shortcut=self._is_not_traced
            )
        lasting.around(DeviceContext, "__exit__", self._leave_default_device)

    def _construct(self, name: str, call: PatchedCall) -> Around:
        """These wrap a tensor without calling any mode."""
        yield
        mode = self.context.mode
        with mode.absent() as tracing:
            # A Parameter's line is worth having at any depth.
            if tracing or (name == "Parameter" and not mode.placed):
                self._show(Call(name, call.args[1:], call.kwargs, call.result))

    def _copy(self, call: PatchedCall) -> Around:
        yield
        with self.context.mode.absent() as tracing:
            if tracing:
                self._show(Call("deepcopy", call.args[:1], {}, call.result))

    def _is_not_traced(self, args: Any, kwargs: Any) -> bool:
        return not self.context.mode.placed

    def _attention(self, call: PatchedCall) -> Around | None:
        """In eval, a mode turns off a fused path with other numbers, so trace it as one call."""
        return None if call.args[0].training or not self.context.mode.placed else self._fused(call)

    def _fused(self, call: PatchedCall) -> Around:
        with self.context.mode.absent() as tracing:
            yield
        module, *args = call.args
        if tracing and self.context.traced and self.context.attending():
            inputs = (*args, list(nn.Module.parameters(module)))
            self._show(Call(type(module).__name__, inputs, call.kwargs, call.result))

    def _leave_default_device(self, call: PatchedCall) -> Around:
        """It insists on being the lowest mode."""
        with self.context.mode.absent():
            yield

    def _swap_tensors(self, call: PatchedCall) -> Around:
        registry, tensors = self.context.registry, (*call.args, *call.kwargs.values())
        with ExitStack() as stack:
            for table in registry.tables_by_tensor():
                stack.enter_context(table.released(*tensors))
            yield

    def _show(self, call: Call) -> None:
        for hook in self.context.hooks.after_call(call.name):
            hook(call)
