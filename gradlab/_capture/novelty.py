"""Tells whether an event shows anything that the run has not shown before.

A step with nothing new can be traced lightly and then forgotten, and rules that ask whether
something ever happened still get the right answer.
"""

from collections.abc import Hashable

from gradlab._trace.events import Backward, Clip, Comparison, Event, Step, Unscale, ZeroGrad
from gradlab._trace.model import ParamId, SiteId

_ONSETS = 16  # fresh outbreaks of NaN that count as new


class Novelty:
    def __init__(self) -> None:
        self._known: set[Hashable] = set()
        self._previous: Hashable = None
        self._last_pass: dict[SiteId | None, Hashable] = {}
        self._reached: dict[SiteId | None, set[ParamId]] = {}
        self._spoiled = False
        self._onsets = 0

    def is_new(self, event: Event) -> bool:
        token: Hashable
        match event:
            case Backward():
                token = (Backward, event.site, event.error, event.outline)
            case Step():
                token = (Step, event.site, event.optimizer, event.effective, event.scaled)
            case ZeroGrad():
                # A clearing by hand has a line only when it is traced.
                token = (ZeroGrad, None if event.by == "hand" else event.site, event.effective)
            case Clip() | Unscale():
                token = (type(event), event.site, bool(event.params))
            case Comparison():
                return self._learn({(Comparison, param) for param in event.apart_after})
            case _:
                return False
        # A call that is skipped or misplaced shows as two events that never met before.
        pair, self._previous = (self._previous, token), token
        new = pair not in self._known
        if new:
            self._known.add(pair)
        return (isinstance(event, Backward) and self._reaches_anew(event)) or new

    def _reaches_anew(self, event: Backward) -> bool:
        odd = [
            (param, stats.finite)
            for param, stats in event.grads.items()
            if stats is not None and not stats.brief and (stats.zero or not stats.finite)
        ]
        if self._last_pass.get(event.site) == (event.reached, odd):
            return False
        self._last_pass[event.site] = (event.reached, odd)  # type: ignore[assignment]
        ever = self._reached.setdefault(event.site, set())
        ever.update(event.reached)
        states = dict.fromkeys(ever, "missed") | dict.fromkeys(event.reached, "ordinary")
        states |= {param: "zero" if finite else "non-finite" for param, finite in odd}
        spoiled = "non-finite" in states.values()
        self._onsets = min(_ONSETS, self._onsets + (spoiled and not self._spoiled))
        self._spoiled = spoiled
        return self._learn({self._onsets, *((event.site, *state) for state in states.items())})

    def _learn(self, facts: set[Hashable]) -> bool:
        new = not facts <= self._known
        self._known |= facts
        return new
