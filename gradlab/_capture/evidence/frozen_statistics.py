"""Frozen norm layers whose running statistics are both updated and relied on."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.source.attributes import is_training
from gradlab._capture.source.sites import calling_modules
from gradlab._capture.state.calls import Call
from gradlab._capture.state.weak import WeakTable
from gradlab._trace.events import Backward
from gradlab._trace.model import SiteId
from gradlab._trace.observations import FrozenStatistics


@dataclass
class _Layer:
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
    keys_from = (Backward,)

    def install(self, module: Any) -> None:
        self._layers: WeakTable[_Layer] = WeakTable()
        self._sentinel: WeakTable[bool] = WeakTable()
        self._ran = False  # any of the layers, since the last backward pass

    def after_call(self, call: Call) -> None:
        if call.name != "batch_norm" or call.argument(1, "running_mean") is None:
            return
        weight, module = call.argument(3, "weight"), next(calling_modules(), None)
        if module is None or not isinstance(weight, nn.Parameter) or weight.requires_grad:
            return
        layer, self._ran = self._layers.get(module) or self._layers.set(module, _Layer()), True
        if not call.argument(5, "training"):
            layer.read = self.context.sites.here()
        elif layer.updated is None and call.argument(6, "momentum") != 0:
            layer.updated = self.context.sites.here(), self.context.thread.loop.counter.steps

    on_glance = after_call

    def on_backward(self, backward: BackwardPass) -> None:
        for module, layer in self._layers.items() if self._ran else ():
            # One that was only validated with is back in train mode by now.
            if layer.read is not None and not is_training(module):
                layer.used = layer.read
                if not self._sentinel:
                    self._sentinel.set(module, True)
            layer.read, key = None, self.context.registry.modules.get(module)
            if layer.updated and layer.used is not None and key is not None and not layer.told:
                (site, step), layer.told = layer.updated, True
                found = FrozenStatistics(key, site, layer.used, step)
                self.context.record.observations.statistics.append(found)
        self._ran = False
        if self._sentinel and any(is_training(module) for module, _ in self._sentinel.items()):
            backward.event.evidence[self.name] = True

    def keys(self, event: Backward) -> Iterator[Hashable]:
        if self.name in event.evidence:
            yield self.name
