"""After an in-place error: which saved tensor was spoiled, and by which write."""

from collections.abc import Sequence

from gradlab._capture.graph import AutogradNode, live_nodes, raw_saved, storage_of
from gradlab._capture.probe import Probe
from gradlab._trace.events import Overwrite

IN_PLACE_ERROR = "modified by an inplace operation"


def find_overwrite(probe: Probe, tops: Sequence[AutogradNode]) -> Overwrite | None:
    # The engine runs the newest node first, so the newest spoiled one is the one that raised.
    for live in sorted(live_nodes(tops), key=lambda live: -live._sequence_nr()):
        node = probe.graph.id_of(live)
        for name, saved in raw_saved(live):
            if node is None or not _spoiled(live, name):
                continue
            storage = storage_of(saved)
            found = Overwrite(node, name, tuple(saved.shape))
            for tensor, tracked in probe.registry.params.items():
                if storage_of(tensor) == storage:
                    found.param = tracked.id
            writes = probe.tracer.handling.recent_writes
            write = next((w for w in writes if w.storage == storage and w.time > node), None)
            if write is not None:
                found.op, found.site = write.call, write.site
            inputs = [probe.graph.id_of(e) for e, _ in live.next_functions if e is not None]
            alike = (i for i in inputs if i and probe.record.nodes[i].shape == found.shape)
            found.source = node if name.startswith("result") else next(alike, None)
            return found
    return None


def _spoiled(live: AutogradNode, name: str) -> bool:
    try:
        getattr(live, "saved_tensors" if name == "tensors" else f"_saved_{name}", None)
    except RuntimeError as error:
        return IN_PLACE_ERROR in str(error)
    return False
