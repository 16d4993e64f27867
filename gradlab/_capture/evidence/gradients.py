"""Each parameter's gradient, whenever it changes."""

from collections.abc import Hashable, Iterator
from typing import Any

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import Individual, KeepOnly, Peak
from gradlab._capture.measure.snapshots import has_odd_gradient, known_norm
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import ParamId, SiteId


class Gradients(Evidence):
    """Is the `grads` of every event: whole snapshots in measured steps, and norms in steady ones.

    A step is kept when a parameter starts to be reached, missed, zero or non-finite, when such a
    gradient is applied, and when the norm over all that is trained reaches a new high.
    """

    name = "gradients"
    events = (Backward, Step)

    def install(self, module: Any) -> None:
        self._last_pass: dict[SiteId | None, Hashable] = {}
        self._states: dict[SiteId | None, dict[ParamId, str]] = {}
        self._spoiled: dict[int, bool] = {}  # by loop: a pass since the last step was not finite
        self._updated: set[ParamId] = set()
        self._last_updated: tuple[ParamId, ...] = ()

    def on_event(self, event: Backward | Step) -> Iterator[Hashable]:
        if isinstance(event, Step):
            if event.params is not self._last_updated:
                self._updated.update(event.params)
                self._last_updated = event.params
            if self._spoiled.pop(event.loop, False):
                yield Individual(("non-finite", event.optimizer, event.effective))
            return
        if not event.accumulates:
            return
        odd: list[tuple[ParamId, str]] = []
        trained = event.grads
        if has_odd_gradient(event) or not self._updated.issuperset(event.grads):
            odd, trained = [(p, "unchanged") for p in event.reached if p not in event.grads], {}
            for param, stats in event.grads.items():
                if stats is not None and (stats.zero or not stats.finite):
                    odd.append((param, "zero" if stats.finite else "non-finite"))
                    self._spoiled[event.loop] = self._spoiled.get(event.loop) or not stats.finite
                elif stats is not None and not stats.unread and param in self._updated:
                    trained[param] = stats
        yield Peak(("norm", event.site), known_norm(trained.values()))
        if self._last_pass.get(event.site) != (pattern := (event.reached, tuple(odd))):
            self._last_pass[event.site] = pattern
            before = self._states.get(event.site, {})
            states = self._states[event.site] = dict.fromkeys(event.reached, "ordinary") | dict(odd)
            # Experts take turns without end, so like tensors from one line count as one.
            params = self.context.record.params
            for param, now in (dict.fromkeys(before, "missed") | states).items() - before.items():
                yield KeepOnly(Individual((event.site, param, now)))
                if info := params.get(param):  # or it has since been folded
                    yield event.site, now, info.created, info.shape
