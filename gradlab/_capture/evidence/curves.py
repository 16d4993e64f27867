"""The loss, the learning rate and the clipping of every step, whether or not the step is kept."""

from functools import partial
from typing import Any

from gradlab._analysis.curves import Counting
from gradlab._capture.context import Evidence
from gradlab._capture.hooks import Output
from gradlab._trace.events import Backward, Clip, Event, Step
from gradlab._trace.model import Node
from gradlab._trace.progress import Tally


class Curves(Evidence):
    """Is the record's `tallies`, made from numbers that the events hold already.

    In traced steps it also stores the value of each scalar node, which gives a loss's terms.
    """

    name = "curves"
    events = (Backward, Clip, Step)

    def install(self, module: Any) -> None:
        self._counting: dict[int, Counting] = {}  # by loop

    def on_output(self, output: Output) -> None:
        if output.node is not None and output.node.shape is not None and output.tensor.numel() == 1:
            self.context.readings.number(output.tensor, partial(self._store, output.node))

    def _store(self, node: Node, value: float | None) -> None:
        if value is not None:
            node.evidence[self.name] = value

    def on_event(self, event: Event) -> None:
        """Add the event's loss, rate or clip factor to its curve, before thinning can drop it."""
        if (counting := self._counting.get(event.loop)) is None:
            tally = self.context.record.tallies[event.loop] = Tally()
            counting = self._counting[event.loop] = Counting(tally)
        counting.add(event)
