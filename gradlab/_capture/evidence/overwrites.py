"""After an in-place error: which saved tensor was spoiled, and by which write."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradlab._capture import torch_internals as internals
from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.patches import Around
from gradlab._capture.state.calls import Call
from gradlab._capture.state.graph import AutogradNode, live_nodes, raw_saved
from gradlab._capture.torch_internals import IN_PLACE_ERROR, SAVED_TENSORS, storage_of
from gradlab._trace.events import Overwrite
from gradlab._trace.model import SiteId

_REMEMBERED_WRITES = 4096


class _Write(NamedTuple):
    """One in-place call, by the memory that it changed."""

    storage: int | None
    time: int
    call: str
    site: SiteId | None


class Overwrites(Evidence):
    """Stores the `overwrite` of a traced pass that failed on a tensor changed in place."""

    name = "overwrites"
    traced_only = True

    def install(self, module: Any) -> None:
        self._writes: deque[_Write] = deque(maxlen=_REMEMBERED_WRITES)

    def on_write(self, call: Call, tensor: Tensor, site: SiteId | None) -> None:
        time = self.context.registry.clock.tick()
        self._writes.append(_Write(storage_of(tensor), time, call.name, site))

    def on_backward(self, backward: BackwardPass) -> Around:
        yield
        if IN_PLACE_ERROR in (backward.event.error or ""):
            if problem := internals.lacking(SAVED_TENSORS):
                self.context.miss(self.name, f"{SAVED_TENSORS} ({problem})")
            backward.event.overwrite = self._find(backward.tops)

    def _find(self, tops: Sequence[AutogradNode]) -> Overwrite | None:
        graph, nodes = self.context.graph, self.context.record.nodes
        # The engine runs the newest node first, so the newest spoiled one is the one that raised.
        for live in sorted(live_nodes(tops), key=internals.sequence_number, reverse=True):
            node = graph.id_of(live)
            for name, saved in raw_saved(live):
                if node is None or not _spoiled(live, name):
                    continue
                storage = storage_of(saved)
                found = Overwrite(node, name, tuple(saved.shape))
                for tensor, tracked in self.context.registry.params.items():
                    if storage_of(tensor) == storage:
                        found.param = tracked.id
                later = (w for w in self._writes if w.storage == storage and w.time > node)
                if (write := next(later, None)) is not None:
                    found.op, found.site = write.call, write.site
                inputs = [graph.id_of(e) for e, _ in live.next_functions if e is not None]
                alike = (i for i in inputs if i and nodes[i].shape == found.shape)
                found.source = node if name.startswith("result") else next(alike, None)
                return found
        return None


def _spoiled(live: AutogradNode, name: str) -> bool:
    try:
        getattr(live, "saved_tensors" if name == "tensors" else internals.SAVED + name, None)
    except RuntimeError as error:
        return IN_PLACE_ERROR in str(error)
    return False
