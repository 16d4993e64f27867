"""Each parameter's gradient, whenever it changes."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import Detail, Individual, Peak
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import ParamId, SiteId


class Gradients(Evidence):
    """Is the `grads` of every event: whole snapshots in traced steps, and norms in steady ones.

    A step is kept when a parameter starts to be reached, missed, zero or non-finite, when such a
    gradient is applied, and when the norm over all that is trained reaches a new high.
    """

    name = "gradients"
    keys_from = (Backward, Step)

    def install(self, module: Any) -> None:
        self._last_pass: dict[SiteId | None, Hashable] = {}
        self._states: dict[SiteId | None, dict[ParamId, str]] = {}
        self._spoiled: dict[int, bool] = {}  # by loop: a pass since the last step was not finite
        self._updated: set[ParamId] = set()

    def keys(self, event: Backward | Step) -> Iterator[Hashable | Peak]:
        if isinstance(event, Step):
            self._updated.update(event.params)
            if self._spoiled.pop(event.loop, False):
                yield Individual(("non-finite", event.optimizer, event.effective))
            return
        odd, norms = [], []
        for param, stats in event.grads.items():
            if stats is not None and not stats.brief and (stats.zero or not stats.finite):
                odd.append((param, "zero" if stats.finite else "non-finite"))
                self._spoiled[event.loop] = self._spoiled.get(event.loop) or not stats.finite
            elif stats is not None and not stats.unread and param in self._updated:
                norms.append(stats.norm)
        yield Peak(("norm", event.site), math.hypot(*norms))
        if self._last_pass.get(event.site) != (pattern := (event.reached, tuple(odd))):
            self._last_pass[event.site] = pattern
            before = self._states.get(event.site, {})
            states = self._states[event.site] = dict.fromkeys(event.reached, "ordinary") | dict(odd)
            # Experts take turns without end, so like tensors from one line count as one.
            params = self.context.record.params
            for param, now in (dict.fromkeys(before, "missed") | states).items() - before.items():
                yield Detail(Individual((event.site, param, now)))
                if info := params.get(param):  # or it has since been folded
                    yield event.site, now, info.created, info.shape
