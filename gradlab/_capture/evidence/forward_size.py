"""Notices, at any depth, that a loop has settled on computing something else."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from gradlab._capture.context import Observer
from gradlab._trace.events import Backward, Step

_SETTLED = 3  # steps in a row, so that batches of varying length are no news


class ForwardSize(Observer):
    """Has the next steps traced when the count of autograd nodes in a step changes for good.

    An added softmax, a dropped `detach` or a loss that nothing uses leaves the top of the graph as
    it was, and changes only this count.
    """

    keys_from = (Backward, Step)

    def install(self, module: Any) -> None:
        self._operations: Counter[int] = Counter()  # by loop, since its last update
        self._streaks: dict[Hashable, tuple[int, int]] = {}  # a count, and for how many steps
        self._traced: set[Hashable] = set()

    def keys(self, event: Backward | Step) -> Iterator[Hashable]:
        if type(event) is Backward:
            self._operations[event.loop] += event.operations
        elif type(event) is Step and (count := self._operations.pop(event.loop, 0)):
            last, streak = self._streaks.get(place := (event.loop, event.site), (0, 0))
            self._streaks[place] = count, (streak := streak + 1 if count == last else 1)
            if self.context.traced:
                self._traced.add((event.site, count))
            elif streak == _SETTLED and (event.site, count) not in self._traced:
                event.resized = True
                yield "operations", event.site, count
