"""Layers are built anew for each pass, so that none lives to be updated."""

from collections import defaultdict
from collections.abc import Iterator

from gradlab._rules import DescribedRun, Finding
from gradlab._rules.not_optimized.common import ENOUGH_PASSES
from gradlab._trace.model import ParamId


def made_anew(run: DescribedRun, candidates: set[ParamId]) -> Iterator[Finding]:
    """A finding for each line that keeps building `candidates`, each for a single pass."""
    record = run.record
    rewrapped = {
        node.param for node in record.nodes.values() if node.kind == "leaf" and node.inputs
    }
    by_line = defaultdict(list)
    for param in sorted(candidates - rewrapped):
        info = record.params[param]
        in_forward = any(record.sites[s].function == "forward" for s in record.stack(info.created))
        if in_forward and not info.plain and len(run.passes[param]) == 1:
            by_line[run.line(info.created)].append(param)
    for params in by_line.values():
        steps = {run.passes[param][0].step for param in params}
        if len(steps) >= ENOUGH_PASSES:
            yield Finding(
                message="new parameters are made in every forward pass, and never updated",
                help="build the layer once, in `__init__`, before the optimizer",
                site=record.params[params[0]].created,
                label="starts afresh at each call",
                params=tuple(p for p in params if run.passes[p][0].step == min(steps)),
                evidence=(f"a new set got gradients in each of {len(steps)} traced steps",),
                step=min(steps),
            )
