"""Numbers the training steps, and ends a run that has had enough of them."""

from collections.abc import Callable

from gradlab._capture.state.registry import Registry
from gradlab._trace.events import Step
from gradlab._trace.model import OptimizerId, SiteId


class StepLimitReached(BaseException):
    """Not an Exception, so that a training loop's `except Exception` lets it out."""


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
        self._in_this_step: dict[OptimizerId | None, Step] = {}
        self._in_last_step: int | None = None  # how many optimizers took part
        self.gradients_changed_at = 0  # by a backward pass or an edit

    def count(self, update: Step) -> None:
        """Count an update that took effect. One that joins the last step takes its number."""
        record = self._registry.record
        if self._begins_step(update.optimizer, update.site):
            self._in_last_step = len(self._in_this_step) if self.steps else None
            self._in_this_step = {}
            self.steps += 1
            record.steps = max(record.steps, self.steps)
        else:  # and so do the events that led to it
            for event in (e for e in reversed(record.events) if e.loop == update.loop):
                if event.step < self.steps:
                    break
                event.step = self.steps - 1
        self._in_this_step[update.optimizer] = update

    def stop_before(self, optimizer: OptimizerId, site: SiteId | None) -> None:
        if self._at_limit(extra=self._resumable) and self._begins_step(optimizer, site):
            self._stop()

    def stop_after_step(self) -> None:
        if not self._resumable and self._is_done():
            self._stop()

    def stop_before_backward(self, just_stepped: bool) -> None:
        if (just_stepped or self._resumable) and self._is_done():
            self._stop()

    def step_is_complete(self) -> bool:
        """Whether as many optimizers have stepped as did the last time."""
        return len(self._in_this_step) >= (self._in_last_step or len(self._registry.optimizers))

    def _stop(self) -> None:
        self._before_stopping()
        raise StepLimitReached

    def _is_done(self) -> bool:
        """Whether every optimizer that takes part in a step has made the last one."""
        return self._at_limit() and (self._at_limit(extra=1) or self.step_is_complete())

    def _at_limit(self, extra: int = 0) -> bool:
        return self._limit is not None and self.steps >= self._limit + extra

    def _begins_step(self, optimizer: OptimizerId | None, site: SiteId | None) -> bool:
        earlier = self._in_this_step.get(optimizer)
        if earlier is not None:
            return earlier.site == site or self.gradients_changed_at > earlier.id
        if optimizer is None or not self._in_this_step:
            return not self._in_this_step
        # An optimizer built after the last update replaces the one that made it.
        created_at = self._registry.record.optimizers[optimizer].created_at
        return all(created_at > update.id for update in self._in_this_step.values())
