"""The latest step's gradients as flat numbers, for a dashboard."""

import math
from bisect import bisect_right
from collections import defaultdict

from gradlab._trace.events import Backward, Event, Gap
from gradlab._trace.model import Grads
from gradlab._trace.record import Record
from gradlab._views.history import replay


class Scalars:
    """Follows one growing record, so that a call reads only the events since the last one."""

    def __init__(self) -> None:
        self._grads: Grads = {}
        self._up_to = -1  # the id of the last event that `_grads` includes

    def latest(self, record: Record, depth: int) -> dict[str, float]:
        grads = self._check3(record.events)
        if grads is None:
            return {}
        kept = {key for key, info in record.params.items() if info.trainable and not info.transient}
        # An older namesake still has the gradient that it was dropped with.
        params = record.by_name(kept) | record.by_name(kept & grads.keys())
        present = [(name, stats) for name, key in params.items() if (stats := grads.get(key))]
        norms = defaultdict(list)
        for name, stats in present:
            path = name.split(".")[:-1] or [name]
            for length in range(1, min(depth, len(path)) + 1):
                norms[".".join(path[:length])].append(stats.norm)
        return {
            "grad/norm": math.hypot(*(stats.norm for _, stats in present)),
            "grad/parameters": float(len(params)),
            "grad/none": float(len(params) - len(present)),
            "grad/zero": float(sum(stats.zero for _, stats in present)),
            "grad/non_finite": float(sum(not stats.finite for _, stats in present)),
            **{f"grad_norm/{module}": math.hypot(*parts) for module, parts in norms.items()},
        }

    def _check3(self, events: list[Event]) -> Grads | None:
        start = bisect_right(events, self._up_to, key=lambda event: event.id)
        if start and isinstance(events[start - 1], Gap):
            start -= 1  # thinning may have folded unread events into it
        unread = events[start:]
        passes = (e for e in reversed(unread) if isinstance(e, Backward) and e.accumulates)
        if (last := next(passes, None)) is None:
            return None
        done = 0
        # One step stays unread, as a second optimizer can still add the last pass to it.
        while unread[done].step < last.step - 1:
            self._grads.update(unread[done].grads)
            self._up_to = unread[done].id
            done += 1
        return next(m.grads for m in replay(unread[done:], self._grads) if m.step == last.step)
