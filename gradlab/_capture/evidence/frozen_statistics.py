"""Frozen norm layers whose running statistics are both updated and relied on."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.source.attributes import is_training
from gradlab._capture.source.sites import calling_modules
from gradlab._capture.state.calls import Call
from gradlab._capture.state.weak import WeakTable
from gradlab._capture.torch_internals import parameters_of
from gradlab._trace.events import Backward
from gradlab._trace.model import SiteId
from gradlab._trace.observations import FrozenStatistics


@dataclass
class _NormLayer:
    """What one frozen layer has done."""

    updated: tuple[SiteId | None, int] | None = None  # where, and in which step
    read: SiteId | None = None  # since the last backward pass
    used: SiteId | None = None  # by a training step
    told: bool = False


class Statistics(Evidence):
    """Stores the record's `statistics`, from traced steps and glances.

    Every pass looks at the mode of one such layer, and a change has the next steps traced.
    """

    name = "frozen_statistics"
    may_be_skipped = True
    events = (Backward,)
    calls = ("batch_norm",)

    def install(self, module: Any) -> None:
        self._layers: WeakTable[_NormLayer] = WeakTable()
        self._sentinel: Callable[[], nn.Module | None] = type(None)
        self._ran = False  # any of the layers, since the last backward pass

    def after_call(self, call: Call) -> None:
        if call.argument(1, "running_mean") is None:
            return
        weight, module = call.argument(3, "weight"), next(calling_modules(), None)
        if module is None or weight is None or weight.requires_grad:
            return
        if not isinstance(weight, nn.Parameter) and not _is_frozen(module):  # as for a replica
            return
        layer, self._ran = self._layers.get(module) or self._layers.set(module, _NormLayer()), True
        if not call.argument(5, "training"):
            layer.read = self.context.sites.here()
        elif layer.updated is None and call.argument(6, "momentum") != 0:
            layer.updated = self.context.sites.here(), self.context.thread.loop.counter.steps

    on_glance = after_call

    def on_backward(self, backward: BackwardPass) -> None:
        if self._ran:
            self._ran = False
            self._note_uses()
        if self.before_logged_pass(None):
            backward.event.evidence[self.name] = True

    def before_logged_pass(self, top: Any) -> bool:
        """Whether a layer that training relied on is now updating its statistics."""
        return (module := self._sentinel()) is not None and is_training(module)

    def _note_uses(self) -> None:
        for module, layer in self._layers.items():
            # One that was only validated with is back in train mode by now.
            if layer.read is not None and not is_training(module):
                layer.used = layer.read
                if self._sentinel() is None:
                    self._sentinel = weakref.ref(module)
            layer.read, key = None, self.context.registry.modules.get(module)
            if layer.updated and layer.used is not None and key is not None and not layer.told:
                (site, step), layer.told = layer.updated, True
                found = FrozenStatistics(key, site, layer.used, step)
                self.context.record.observations.statistics.append(found)

    def on_event(self, event: Backward) -> Iterator[Hashable]:
        if self.name in event.evidence:
            yield self.name


def _is_frozen(module: nn.Module) -> bool:
    weight = parameters_of(module).get("weight")
    return weight is not None and not weight.requires_grad
