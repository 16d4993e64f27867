"""Layers are built anew for each pass, so that none lives to be updated."""

from collections import defaultdict
from collections.abc import Iterator

from gradlab._analysis.graph import upstream
from gradlab._analysis.memo import once
from gradlab._rules import DescribedRun, Finding
from gradlab._rules.not_optimized.common import ENOUGH_PASSES
from gradlab._trace.model import ParamId, SiteId


def made_anew(run: DescribedRun, candidates: set[ParamId]) -> Iterator[Finding]:
    """A finding for each line that keeps building `candidates`, each for a single pass."""
    record = run.record
    rewrapped = {
        node.param for node in record.nodes.values() if node.kind == "leaf" and node.inputs
    }
    by_line = defaultdict(list)
    for param in sorted(candidates - rewrapped):
        if _serves_one_training_pass(run, param):
            by_line[run.line(record.params[param].created)].append(param)
    for params in by_line.values():
        steps = {run.passes[param][0].step for param in params}
        if len(steps) >= ENOUGH_PASSES:
            yield Finding(
                severity="warning" if _is_model_part(run, params[0]) else "note",
                message="new parameters are made in every forward pass, and never updated",
                help="build the layer once, in `__init__`, before the optimizer",
                site=record.params[params[0]].created,
                label="starts afresh at each call",
                params=tuple(p for p in params if run.passes[p][0].step == min(steps)),
                evidence=(f"a new set got gradients in each of {len(steps)} traced steps",),
                step=min(steps),
            )


def _serves_one_training_pass(run: DescribedRun, param: ParamId) -> bool:
    """Whether its only pass was applied by a step, and it was made since that call last ran."""
    info, (backward, *later) = run.record.params[param], run.passes[param]
    if later or info.plain or info.created is None or not run.ledger.applied_by[backward.id]:
        return False
    return _previous_calls(run).get(backward.id, 0) <= info.created_at


@once
def _previous_calls(run: DescribedRun) -> dict[int, int]:
    """For each pass, when the same call last ran."""
    latest: dict[SiteId | None, int] = {}
    previous = {}
    for backward in run.backwards:
        previous[backward.id], latest[backward.site] = latest.get(backward.site, 0), backward.id
    return previous


def _is_model_part(run: DescribedRun, param: ParamId) -> bool:
    """Whether it is no input, no rewrapped frozen weight, nor in a network drawn at random."""
    record, backward = run.record, run.passes[param][0]
    info, trained = record.params[param], run.stepped.intersection(backward.reached)
    operations = (n for n in upstream(record, backward.roots) if record.nodes[n].kind == "op")
    in_layer = info.module is not None or any(node <= info.created_at for node in operations)
    trains_a_model = any(record.params[other].module is not None for other in trained)
    return in_layer and trains_a_model and not info.from_frozen
