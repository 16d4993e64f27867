"""The order of a loop's calls: `zero_grad`, backward, clipping and `step`."""

from collections.abc import Hashable, Iterator
from typing import Any

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import Individual
from gradlab._trace.events import Backward, Clip, Step, Unscale, ZeroGrad


class Order(Evidence):
    """Is the events themselves, at either depth.

    A call that is skipped or misplaced shows as two events that never met before, so each new pair
    of neighbours keeps its step.
    """

    name = "order"
    keys_from = (Backward, Clip, Step, Unscale, ZeroGrad)

    def install(self, module: Any) -> None:
        self._previous: dict[int, Hashable] = {}  # by loop

    def keys(self, event: Any) -> Iterator[Hashable]:
        call: Hashable
        if type(event) is Backward:
            call = (Backward, event.site, event.error, event.scale is None)
        elif type(event) is Step:
            call = (Step, event.site, event.optimizer, event.effective, event.scaled)
        elif type(event) is ZeroGrad:
            # A clearing by hand has a line only when it is traced.
            site = None if event.by == "hand" else (event.site, event.params[:1])
            call = (ZeroGrad, site, event.effective)
        else:
            call = (type(event).__name__, event.site, bool(event.params))
        yield Individual((self._previous.get(event.loop), call))
        self._previous[event.loop] = call
