"""Passes whose loss or gradient leaves its recent range, and the batches that they were given."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass, Peak, Update
from gradlab._capture.measure.batches import outlier
from gradlab._capture.measure.ranges import RecentRange
from gradlab._capture.measure.snapshots import known_norm
from gradlab._capture.patches import Around
from gradlab._capture.state.feeds import Fetched
from gradlab._capture.training.dumps import Dumper
from gradlab._capture.training.loop_tensors import LoopTensors
from gradlab._trace.events import Backward
from gradlab._trace.progress import Batch, Spike

_HISTORY = 20  # passes, before there is a range to leave
_LOSS_RANGES = 6  # a loss must rise above its range by this many times the range's width
_LOSS_SHARE = 0.25  # and by this much of the range's top
_START_SHARE = 0.1  # and of where it began: a loss near zero swings a hundredfold, and does no harm
_GRADIENT_FACTOR = 30
_DESCRIBED = 5  # passes of each kind, whose batch is looked into
_MOST_RANGES = 256


class Spikes(Evidence):
    """Stores a pass's `spike`, and the `batches` of the first that spike or are not finite.

    It works from the loss and the norms that the event holds already. The first spikes and the
    latest are kept. With `--dump` it also saves them, before any step can apply the gradient.
    """

    name = "spikes"
    may_be_skipped = True
    events = (Backward,)

    def install(self, module: Any) -> None:
        self._losses: dict[Hashable, RecentRange] = {}
        self._norms: dict[Hashable, RecentRange] = {}
        self._described: Counter[bool] = Counter()
        self._variables = LoopTensors(self.context.sites)
        folder = self.context.options.dump
        self._dumper = folder and Dumper(self.context, folder)

    def on_event(self, event: Backward) -> Iterable[Hashable]:
        return () if event.spike is None else (self.name, Peak(self.name, event.id))

    def on_step(self, update: Update) -> Around | None:
        return self._dumper.after_step() if self._dumper else None

    def on_backward(self, backward: BackwardPass) -> None:
        if backward.event.roots and backward.event.accumulates and not self.context.feeds.given:
            self._variables.learn(backward.event.site)

    def after_backward(self, event: Backward, given: list[Fetched], late: bool) -> None:
        if event.accumulates and event.error is None:
            self._compare(event, given, late)
        if self._dumper:
            self._dumper.note_generators("after the backward pass before")

    def _compare(self, event: Backward, given: list[Fetched], late: bool) -> None:
        # Another model, another formula or a new stage of the training has a range of its own.
        stage = next(reversed(self.context.record.optimizers), None)
        key = event.site, event.reached[:1], event.outline, stage
        loss = event.value
        norm = known_norm(event.grads.values())
        if len(self._norms) > _MOST_RANGES:
            self._losses.clear()
            self._norms.clear()
        bad_loss = loss is not None and not math.isfinite(loss)
        if loss is not None and not bad_loss:
            event.spike = self._loss_spike(key, loss)
        if norm < math.inf:
            spike = self._gradient_spike(key, norm)
            event.spike = event.spike or spike
        elif event.scale is None or bad_loss:  # else a scaler is looking for its scale
            self._describe(event, given, late, finite=False)
        if event.spike is not None and not event.batches:
            self._describe(event, given, late, finite=True)

    def _loss_spike(self, key: Hashable, loss: float) -> Spike | None:
        if (recent := self._losses.get(key)) is None:
            self._losses[key] = RecentRange(loss)
            return None
        spike, rise = None, loss - recent.high
        if rise > 0 and recent.count >= _HISTORY and recent.start:
            low, high = recent.low, recent.high
            if rise > max(
                _LOSS_RANGES * (high - low), _LOSS_SHARE * abs(high), _START_SHARE * recent.start
            ):
                spike = Spike("loss", loss, low, high, recent.covered)
        recent.add(loss)
        return spike

    def _gradient_spike(self, key: Hashable, norm: float) -> Spike | None:
        if (recent := self._norms.get(key)) is None:
            self._norms[key] = RecentRange(norm)
            return None
        spike = None
        if (
            norm > _GRADIENT_FACTOR * recent.high
            and recent.count >= _HISTORY
            and norm > recent.start > 0
        ):
            spike = Spike("gradient", norm, recent.low, recent.high, recent.covered)
        recent.add(norm)
        return spike

    def _describe(self, event: Backward, given: list[Fetched], late: bool, finite: bool) -> None:
        self._described[finite] += 1
        if self._described[finite] > _DESCRIBED:
            return
        tensors: dict[str, Tensor] = {}
        for index, fetched in enumerate(given):
            own = {} if late else fetched.tensors(f"batch{index or ''}")
            odd, samples = outlier(own), fetched.samples()
            if odd is not None and len(own[odd.tensor]) != len(samples):
                # Its rows are not the samples, so neither may be read as the other.
                event.batches += (Batch(outlier=odd),)
                odd = None
            event.batches += (Batch(fetched.loader, samples, odd),)
            tensors |= own
        if not tensors and not late:
            tensors = self._variables.current(event.site)
            event.batches += (Batch(outlier=outlier(tensors)),)
        if self._dumper:
            self._dumper.save(event, tensors, finite)
