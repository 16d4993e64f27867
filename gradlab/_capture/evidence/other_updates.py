"""Weights that change during training without a gradient step, as a federated server's do."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

from gradlab._capture.context import Observer
from gradlab._capture.hooks import Update
from gradlab._capture.measure.weight_samples import WeightSample, changes
from gradlab._capture.patches import Around, PatchedCall
from gradlab._capture.state.registry import Live
from gradlab._capture.state.weak import WeakTable
from gradlab._trace.model import SiteId

_MOST_FROM_A_LINE = 4  # loads that are compared, as each comparison waits for a device


class OtherUpdates(Observer):
    """Stores a parameter's `updated_by`, from samples of its values.

    They are compared around a `load_state_dict` and, for a trainable parameter that has had no
    gradient, from one measured step to the next.
    """

    may_be_skipped = True

    def install(self, module: Any) -> None:
        self._samples: WeakTable[WeightSample] = WeakTable()
        self._loads: Counter[SiteId | None] = Counter()
        self.context.registry.other_tables.set(self._samples, True)
        self.context.patches.around(nn.Module, "load_state_dict", self._load)

    def on_step(self, update: Update) -> None:
        loop = self.context.thread.loop
        if loop.sampling.measured:
            params = self.context.loops.params(loop)
            self._look(((w, t) for w, t in params if w.requires_grad and not t.passes), "writing")

    def _load(self, call: PatchedCall) -> Around:
        context = self.context
        if not context.thread.loop.counter.steps:
            return
        self._loads[site := context.sites.here()] += 1
        if self._loads[site] > _MOST_FROM_A_LINE:
            return
        tensors = nn.Module.parameters(call.args[0])
        params = [(w, tracked) for w in tensors if (tracked := context.registry.find(w))]
        self._look(params, None)
        yield
        self._look(params, "loading")

    def _look(self, params: Iterable[Live], how: Literal["loading", "writing"] | None) -> None:
        """Take a sample of each, and with `how`, mark those that changed since their last."""
        pairs = {}
        for weight, tracked in params:
            is_updated = tracked.stepped or tracked.by_hand or tracked.info.updated_by
            if is_updated or tracked.sharded or not tracked.owned or nn.parameter.is_lazy(weight):
                continue
            before, now = self._samples.get(weight), WeightSample.of(weight, checksum=False)
            self._samples.set(weight, now)
            if how and before and before.readable and now.readable and _are_alike(before, now):
                pairs[tracked] = before, now
        for tracked, change in zip(pairs, changes([*pairs.values()]), strict=True):
            if change is not None:
                tracked.info.updated_by = how


def _are_alike(before: WeightSample, now: WeightSample) -> bool:
    """A cast is no update."""
    return (before.sample.dtype, before.sample.shape) == (now.sample.dtype, now.sample.shape)
