"""Turns dropout off, in a further run of a comparison whose two runs drew different masks."""

import sys
from typing import Any

import torch
from torch import nn

from gradlab._capture.context import Context
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.torch_internals import (
    CALL_IMPL,
    DispatchMode,
    parameters_of,
    running_backward_id,
    schema_of,
)
from gradlab._trace.model import ModuleId, SiteId
from gradlab._trace.sketches import Dropout, Variant

_aten = torch.ops.aten
# The arguments of fused kernels, with the values that drop nothing.
_ARGUMENTS = {"dropout_p": 0.0, "dropout": 0.0}
_OF_DROPOUT = {_aten.native_dropout.default: {"p": 0.0}}
_OF_DROPOUT[_aten.native_dropout_backward.default] = {"scale": 1.0}


class DropoutOff(DispatchMode):
    """Puts each mask's mean in its place, so a mask that is not rescaled still shows.

    It acts below autograd, where attention, recurrent layers and stochastic depth look alike, and
    where a checkpoint's second forward pass is seen too.
    """

    supports_higher_order_operators = True

    def __init__(self, context: Context, variant: Variant) -> None:
        super().__init__()
        self._context, self._first = context, variant.dropout_off or 0
        self._rates: dict[tuple[float, ModuleId | None], SiteId | None] = {}
        self._depth = 0
        self._layer: ModuleId | None = None  # the last with parameters that this pass has called
        context.patches.around(nn.Module, CALL_IMPL, self._around_call)
        self.__enter__()
        context.patches.on_undo(lambda: self.__exit__(None, None, None))

    def take(self) -> list[Dropout]:
        """The places that it was turned off at since the last time."""
        rates, self._rates = self._rates, {}
        return [Dropout(*key, site) for key, site in rates.items()]

    def _around_call(self, call: PatchedCall) -> Around:
        if parameters_of(call.args[0]):
            self._layer = self._context.registry.modules.get(call.args[0])
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = [*args], kwargs or {}
        if running_backward_id() != -1:
            self._layer = None
        if self._context.thread.loop.counter.steps < self._first or not hasattr(
            func, "overloadpacket"
        ):
            return func(*args, **kwargs)
        if func is _aten.bernoulli_.float and args[0].is_floating_point() and self._is_in_a_model():
            kept = args[1] if len(args) > 1 else 0.5
            self._context.guard.run(self._note, 1 - kept)
            return args[0].fill_(kept)
        neutral = _OF_DROPOUT.get(func, _ARGUMENTS)
        for place, argument in enumerate(schema_of(func).arguments):
            if argument.name in neutral and (place < len(args) or argument.name in kwargs):
                held: Any = args if place < len(args) else kwargs
                key = place if place < len(args) else argument.name
                self._context.guard.run(self._note, held[key])
                held[key] = neutral[argument.name]
        return func(*args, **kwargs)

    def _is_in_a_model(self) -> bool:
        """Elsewhere, only torch's own dropout counts: the script may be drawing its data."""
        if self._depth or running_backward_id() != -1:
            return True
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_filename != nn.functional.__file__:
            frame = frame.f_back
        return frame is not None

    def _note(self, rate: float) -> None:
        if rate and running_backward_id() == -1:
            self._rates.setdefault((round(rate, 6), self._layer), self._context.sites.here())
