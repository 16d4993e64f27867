"""Decides which module each node of a graph is drawn in."""

from collections.abc import Iterable

from gradlab._analysis.graph import is_reshape
from gradlab._trace.model import ModuleId, NodeId
from gradlab._trace.record import Record

_Path = tuple[ModuleId, ...]


def modules_of(record: Record, inputs: dict[NodeId, list[NodeId]]) -> dict[NodeId, ModuleId | None]:
    """The module of each node. `inputs` lists a node after those that it consumes.

    A node made outside `watch` has no recorded module. It goes with the parameters that it
    consumes, or else in the smallest module that holds the layers on both sides of it.
    """
    known = _known_modules(record, inputs)
    before: dict[NodeId, _Path] = {}
    for node, sources in inputs.items():
        before[node] = known[node] if node in known else _shared(before[s] for s in sources)
    after: dict[NodeId, list[_Path]] = {node: [] for node in inputs}
    homes: dict[NodeId, ModuleId | None] = {}
    for node, sources in reversed(inputs.items()):
        onward = known[node] if node in known else _shared(after[node])
        for source in sources:
            after[source].append(onward)
        path = _shared([before[node], onward])
        homes[node] = path[-1] if path else None
    return homes


def _known_modules(record: Record, inputs: dict[NodeId, list[NodeId]]) -> dict[NodeId, _Path]:
    known: dict[NodeId, _Path] = {}
    weights: set[NodeId] = set()
    for node, sources in inputs.items():
        info = record.nodes[node]
        consumed = [known[source] for source in sources if source in weights]
        if info.param is not None:
            known[node] = record.lineage(record.params[info.param].module)
            if known[node]:
                weights.add(node)
        elif info.module is not None or info.site is not None or info.kind != "op":
            known[node] = record.lineage(info.module)
        elif consumed:
            known[node] = _shared(consumed)
            if is_reshape(info):  # it is still that weight: Linear transposes, autocast casts
                weights.add(node)
    return known


def _shared(paths: Iterable[_Path]) -> _Path:
    """The modules that contain all of these."""
    # Lineages that have parted never meet again, so the levels that agree are a prefix.
    return tuple(level[0] for level in zip(*paths, strict=False) if len(set(level)) == 1)
