"""Brings the traces that earlier releases saved up to the present format."""

from typing import Any

import msgspec

from gradlab._support.secrets import masked, masked_source
from gradlab._trace.events import Attribution, Backward, Gap
from gradlab._trace.model import Broadcast, NodeId
from gradlab._trace.progress import Tally
from gradlab._trace.record import MAX_ERROR, Job, Record

_EVIDENCE_OF_FORMAT_1 = """broadcasts calls clipping edge_gradients gradients learning_rates
    non_finite order overwrites ranks resumes retention symmetry weight_changes"""


class _Node1(msgspec.Struct):
    """A node of format 1, which had at most one broadcast."""

    broadcast: Broadcast | None = None


class _Record1(msgspec.Struct):
    """The fields of format 1 that have since gone."""

    nodes: dict[NodeId, _Node1] = {}


def mask_secrets(job: Job) -> None:
    """Formats 1 and 2 hold the script's arguments, and the text of errors as it was."""
    for record in job.records.values():
        words = record.command[2:] if record.command[:1] == ("--processes",) else record.command
        end = 2 if words[:1] in (("-m",), ("--",)) else 1
        record.command, arguments = words[:end], words[end:]
        job.traceback = masked(job.traceback, arguments)
        if record.error and len(record.error) == MAX_ERROR:  # perhaps cut inside a secret
            record.error = record.error.rpartition(" ")[0]
        record.error = record.error and masked(record.error, arguments)
        record.failure = record.failure and masked(record.failure, arguments)
        for dump in record.dumps:
            dump.error = dump.error and masked(dump.error, arguments)
        for event in record.events:
            if isinstance(event, Backward) and event.error:
                event.error = masked(event.error, arguments)
            elif isinstance(event, Attribution) and event.declined:
                event.declined = masked(event.declined, arguments)
        for lines in record.sources.values():
            lines.update({number: masked_source(line) for number, line in lines.items()})
        for site in record.sites.values():
            site.code = masked_source(site.code)


def from_format_1(record: Record, saved: Any) -> None:
    """Complete a record that was decoded from `saved`, a trace of format 1."""
    record.evidence = _EVIDENCE_OF_FORMAT_1.split()
    record.missed = {"fingerprint": ["its precision and the steps that it dropped, in format 1"]}
    if record.unseen:
        record.missed["calls"] = [*record.unseen]
    # It has no curves, and any that were counted from the steps that are left would be wrong.
    for loop in {event.loop for event in record.events if isinstance(event, Gap)}:
        record.tallies[loop] = Tally(up_to=max(event.id for event in record.events))
    # A distribution's `sample()` was recorded as the `no_grad` block inside it.
    for cut in record.nodes.values():
        if (cut.op, cut.call) == ("no_grad", "sample"):
            cut.op, cut.asked = "sample", True
    # It kept only accidental broadcasts, which the new fields' defaults describe.
    for key, node in msgspec.json.decode(saved, type=_Record1, strict=False).nodes.items():
        record.nodes[key].broadcasts = (node.broadcast,) if node.broadcast else ()
    for module in record.modules.values():
        module.holder = module.parent
        module.collection = module.type in ("ModuleList", "ModuleDict")
    for optimizer in record.optimizers.values():
        optimizer.bases = (optimizer.type,)
