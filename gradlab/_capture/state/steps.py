"""Numbers the training steps, and ends a run that has had enough of them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from gradlab._capture.state.registry import Registry
from gradlab._trace.events import Backward, Edit, Step
from gradlab._trace.model import OptimizerId, ParamId, SiteId


class StepLimitReached(BaseException):
    """Not an Exception, so that a training loop's `except Exception` lets it out."""


@dataclass(slots=True)
class _Iteration:
    """What has happened in the latest step, which more updates may still join."""

    updates: dict[OptimizerId | None, Step] = field(default_factory=dict)
    updated_at: int = 0
    params: set[ParamId] = field(default_factory=set)
    passes: set[SiteId | None] = field(default_factory=set)  # the lines of its backward passes
    lazy: bool = False  # an optimizer was built after the pass that it applied, so more may be


class StepCounter:
    """How many steps one training loop has finished, and which optimizers made the last one.

    With `resumable`, the run ends before its next backward pass, and not inside a step: a notebook
    goes on afterwards, with a scaler and a scheduler that must have finished theirs.
    """

    def __init__(
        self,
        registry: Registry,
        limit: int | None,
        resumable: bool,
        at_limit: Callable[[], object] = bool,
    ) -> None:
        self.steps, self._before_stopping = 0, at_limit
        self._registry, self._limit, self._resumable = registry, limit, resumable
        self.in_pass = False  # the updates that now come were made inside one backward pass
        self._current = _Iteration()
        self._in_last_step: int | None = None  # how many optimizers took part
        self._passes: set[SiteId | None] = set()  # the lines of those since the last update
        self.backward_at = self._gradients_changed_at = 0

    @property
    def updates_in_step(self) -> int:
        return len(self._current.updates)

    def note_change(self, event: Backward | Edit) -> None:
        self._gradients_changed_at = event.id
        if type(event) is Backward:
            self.backward_at = event.id
            self._passes.add(event.site)

    def count(self, update: Step) -> None:
        """Count an update that took effect. One that joins the last step takes its number."""
        record = self._registry.record
        if self._begins_step(update):
            self._in_last_step = len(self._current.updates) if self.steps else None
            self._current = _Iteration()
            self.steps += 1
            record.steps = max(record.steps, self.steps)
        else:  # and so do the events that led to it
            for event in (e for e in reversed(record.events) if e.loop == update.loop):
                if event.step < self.steps:
                    break
                event.step = self.steps - 1
        current = self._current
        current.updates[update.optimizer], current.updated_at = update, update.id
        current.passes |= self._passes
        current.params.update(update.params)
        current.lazy |= self._built_at(update) > self.backward_at > 0
        self._passes.clear()

    def stop_before(self, update: Step) -> None:
        if self._at_limit(extra=self._resumable) and self._begins_step(update):
            self._stop()

    def stop_after_step(self) -> None:
        if not self._resumable and self._is_done() and not self._more_may_step():
            self._stop()

    def stop_before_backward(self, site: SiteId | None) -> None:
        current = self._current
        if self._is_done() and not (current.lazy and site not in current.passes):
            self._stop()

    def step_is_complete(self) -> bool:
        """Whether as many optimizers have stepped as did the last time."""
        return len(self._current.updates) >= (self._in_last_step or len(self._registry.optimizers))

    def _stop(self) -> None:
        self._before_stopping()
        raise StepLimitReached

    def _is_done(self) -> bool:
        """Whether every optimizer that takes part in a step has made the last one."""
        return self._at_limit() and (self._at_limit(extra=1) or self.step_is_complete())

    def _at_limit(self, extra: int = 0) -> bool:
        return self._limit is not None and self.steps >= self._limit + extra

    def _more_may_step(self) -> bool:
        """Whether optimizers are still being built, or one that has gradients has yet to step."""
        registry, current = self._registry, self._current
        waiting = {t.id for _, t in registry.params.items() if t.stats} - current.params
        held = (registry.record.optimizers[key].params for _, key in registry.optimizers.items())
        return current.lazy or not all(map(waiting.isdisjoint, held))

    def _built_at(self, update: Step) -> int:
        known = self._registry.record.optimizers
        return 0 if update.optimizer is None else known[update.optimizer].created_at

    def _begins_step(self, update: Step) -> bool:
        current = self._current
        if (earlier := current.updates.get(update.optimizer)) is not None:
            is_repeat = earlier.site == update.site and not self.in_pass
            return is_repeat or self._gradients_changed_at > earlier.id
        if not current.updates:
            return True
        if (built_at := self._built_at(update)) < current.updated_at:
            return False
        # A new optimizer begins a new phase, unless it was built for gradients that were waiting.
        if built_at < self.backward_at or not current.params.isdisjoint(update.params):
            return True
        return not current.passes.isdisjoint(self._passes)
