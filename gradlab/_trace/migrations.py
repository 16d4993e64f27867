"""Brings the traces that earlier releases saved up to the present format."""

from typing import Any

import msgspec

from gradlab._trace.model import Broadcast, NodeId
from gradlab._trace.record import Record

_EVIDENCE_OF_FORMAT_1 = """broadcasts calls clipping edge_gradients gradients learning_rates
    non_finite order overwrites ranks resumes retention symmetry weight_changes"""


class _Node1(msgspec.Struct):
    """A node of format 1, which had at most one broadcast."""

    broadcast: Broadcast | None = None


class _Record1(msgspec.Struct):
    """The fields of format 1 that have since gone."""

    nodes: dict[NodeId, _Node1] = {}


def from_format_1(record: Record, saved: Any) -> None:
    """Complete a record that was decoded from `saved`, a trace of format 1."""
    record.evidence = _EVIDENCE_OF_FORMAT_1.split()
    record.missed = {"calls": [*record.unseen]} if record.unseen else {}
    # It kept only accidental broadcasts, which the new fields' defaults describe.
    for key, node in msgspec.json.decode(saved, type=_Record1, strict=False).nodes.items():
        record.nodes[key].broadcasts = (node.broadcast,) if node.broadcast else ()
    for module in record.modules.values():
        module.holder = module.parent
        module.collection = module.type in ("ModuleList", "ModuleDict")
    for optimizer in record.optimizers.values():
        optimizer.bases = (optimizer.type,)
