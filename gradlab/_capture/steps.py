"""Numbers the training steps, and ends a run that has had enough of them."""

from gradlab._capture.probe import Probe
from gradlab._trace.events import Backward, Edit, Step
from gradlab._trace.model import OptimizerId, SiteId


class StepLimitReached(BaseException):
    """Not an Exception, so that a training loop's `except Exception` lets it out."""


class StepCounter:
    """With `resumable`, the run ends before its next backward pass, and not inside a step.

    A notebook goes on afterwards, with a scaler and a scheduler that must have finished theirs.
    """

    def __init__(self, probe: Probe, limit: int | None, resumable: bool = False) -> None:
        self._resumable = resumable
        self._probe = probe
        self._record = probe.record
        self.limit = limit
        self._nodes = 0
        self._in_this_step: dict[OptimizerId | None, Step] = {}
        self._in_last_step: set[OptimizerId | None] | None = None

    def count(self, update: Step) -> None:
        """Give the update, and the events that led to it, their step number."""
        record = self._record
        if self._begins_step(update.optimizer, update.site):
            self._in_last_step = set(self._in_this_step) if record.steps else None
            self._in_this_step = {}
            record.steps += 1
        self._in_this_step[update.optimizer] = update
        for event in reversed(record.events):
            if event.step < record.steps:
                break
            event.step = record.steps - 1

    def nodes_since(self, count: int) -> int:
        """How many nodes autograd has made since the last pass, given its running count."""
        made, self._nodes = max(0, count - self._nodes), count
        return made

    def stop_before(self, optimizer: OptimizerId, site: SiteId | None) -> None:
        if self._at_limit(extra=self._resumable) and self._begins_step(optimizer, site):
            raise StepLimitReached

    def stop_after_step(self) -> None:
        if not self._resumable and self._is_done():
            raise StepLimitReached

    def stop_before_backward(self, just_stepped: bool) -> None:
        if (just_stepped or self._resumable) and self._is_done():
            raise StepLimitReached

    def step_is_complete(self) -> bool:
        """Whether as many optimizers have stepped as did the last time."""
        expected = self._in_last_step
        if expected is None:
            expected = {key for _, key in self._probe.registry.optimizers.items()}
        return len(self._in_this_step) >= len(expected)

    def _is_done(self) -> bool:
        """Whether every optimizer that takes part in a step has made the last one."""
        return self._at_limit(extra=1) or (self._at_limit() and self.step_is_complete())

    def _at_limit(self, extra: int = 0) -> bool:
        return self.limit is not None and self._record.steps >= self.limit + extra

    def _begins_step(self, optimizer: OptimizerId | None, site: SiteId | None) -> bool:
        earlier = self._in_this_step.get(optimizer)
        if earlier is None:
            if optimizer is None or not self._in_this_step:
                return not self._in_this_step
            # An optimizer built after the last update replaces the one that made it.
            created_at = self._record.optimizers[optimizer].created_at
            return all(created_at > update.id for update in self._in_this_step.values())
        if earlier.site == site:
            return True
        for event in reversed(self._record.events):
            if event.id <= earlier.id:
                break
            if isinstance(event, Backward | Edit):
                return True
        return False
