"""Counts events into curves, and reads them. Capture and the readers of a trace share the code."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradlab._analysis.memo import once
from gradlab._trace.events import Backward, Clip, Event, Step
from gradlab._trace.model import OptimizerId
from gradlab._trace.progress import UPDATERS, Curve, CurveKind, Span, Tally
from gradlab._trace.record import Record

LEAP = 4  # a rate that rises by more than this factor in one step keeps that step
_SPANS = 128
_CURVES = 256  # or a loop that builds an optimizer in every step would add curves without end


class Counting:
    """Adds the events of one loop to its tally, at a constant cost for each."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._curves = {
            (c.kind, c.updater or (c.site if c.optimizer is None else c.optimizer)): c
            for c in tally.curves
        }

    def add(self, event: Event) -> None:
        self._tally.up_to = event.id
        if type(event) is Backward:
            if event.accumulates and event.value is not None and event.error is None:
                self._add("loss", event, event.value)
        elif type(event) is Step:
            rates = event.evidence.get("learning_rates")
            if event.effective and rates and None not in rates:
                self._add("rate", event, max(map(float, rates)), event.optimizer)
            elif event.optimizer is None:
                for updater, rates in event.evidence.get(UPDATERS, {}).items():
                    if rates:
                        self._add("hand_rate", event, max(map(float, rates)), updater=updater)
        elif type(event) is Clip and event.params and event.limit < math.inf:
            if any(stats and stats.unread for stats in event.grads.values()):
                return
            shrinks = math.inf > event.measured > event.limit >= 0
            curve = self._add("clip", event, event.limit / event.measured if shrinks else 1.0)
            if curve and shrinks:
                curve.bites += 1

    def _add(
        self,
        kind: CurveKind,
        event: Event,
        value: float,
        optimizer: OptimizerId | None = None,
        updater: str = "",
    ) -> Curve | None:
        key = kind, updater or (event.site if optimizer is None else optimizer)
        if (curve := self._curves.get(key)) is None:
            if len(self._curves) >= _CURVES and kind == "rate":
                return None
            curve = self._curves[key] = Curve(kind, event.site, optimizer, value, updater=updater)
            self._tally.curves.append(curve)
        curve.last, curve.last_step, spans = value, event.step, curve.spans
        if not math.isfinite(value):
            curve.non_finite += 1
        elif spans and (span := spans[-1]).count < curve.width:
            span.count += 1
            span.total += value
            span.squares += value * value
            if value < span.low:
                span.low = value
            elif value > span.high:
                span.high = value
        else:
            if len(spans) >= _SPANS:
                spans[:] = [joined(spans[i : i + 2]) for i in range(0, len(spans), 2)]
                curve.width *= 2
            spans.append(Span(event.step, 1, value, value * value, value, value))
        return curve


@once
def curves_of(loop: Record) -> list[Curve]:
    """Those of a record of one loop, up to its last event."""
    if not loop.events:
        return []
    tally = copy.deepcopy(loop.tallies.get(loop.events[0].loop, Tally()))
    counting = Counting(tally)
    for event in [event for event in loop.events if event.id > tally.up_to]:
        counting.add(event)
    return tally.curves


def joined(spans: Sequence[Span]) -> Span:
    """One span for several. There must be at least one."""
    return Span(
        spans[0].step,
        sum(span.count for span in spans),
        sum(span.total for span in spans),
        sum(span.squares for span in spans),
        min(span.low for span in spans),
        max(span.high for span in spans),
    )


@dataclass(frozen=True)
class Level:
    """The mean of a stretch of values, and how widely they scatter."""

    mean: float
    spread: float
    count: int

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Level":
        span = joined(spans)
        mean = span.total / span.count
        return cls(mean, math.sqrt(max(0.0, span.squares / span.count - mean * mean)), span.count)

    def differs_from(self, other: "Level") -> bool:
        """Whether the means are further apart than their noise could explain."""
        noise = math.hypot(*(level.spread / math.sqrt(level.count) for level in (self, other)))
        return abs(self.mean - other.mean) > 3 * noise


def ends(curve: Curve, parts: int) -> tuple[Level, Level]:
    """The first and the last of about this many equal parts. The curve must have a span."""
    size = max(1, len(curve.spans) // parts)
    return Level.of(curve.spans[:size]), Level.of(curve.spans[-size:])


def length(curve: Curve) -> int:
    return sum(span.count for span in curve.spans) + curve.non_finite
