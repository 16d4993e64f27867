"""Finds a loss that one model is judged by, and that also trains the judge, such as a critic."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

from gradlab._analysis.facts import Facts
from gradlab._analysis.graph import params_among, upstream
from gradlab._analysis.ledger import Application
from gradlab._rules.shared.flow import computed_from, operand_params
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import NodeId

_PICKING = ("Min", "Max", "Select", "Slice")


@dataclass
class TrainedJudge:
    """A step of the judge that applied both its `own` loss and the `foreign` one."""

    use: Application
    own: Backward
    foreign: Backward
    other: Step  # that of the model which is judged


def trained_judges(run: Facts) -> Iterator[TrainedJudge]:
    verdicts: dict[object, bool] = {}
    for use in run.ledger.applications:
        # Micro-batches of one loss reach the same parameters, and one of them will do.
        passes = {b.reached: b for b in use.fresh if b} if len(use.fresh) > 1 else {}
        for own, foreign in permutations(passes.values(), 2):
            fed = {step.optimizer for step in run.ledger.applied_by[own.id]}
            other = next(
                (s for s in run.ledger.applied_by[foreign.id] if s.optimizer not in fed), None
            )
            if other is None:
                continue
            key = (own.site, foreign.site, use.step.optimizer, other.optimizer)
            if key not in verdicts:
                verdicts[key] = _judges(
                    run, run.with_graph(own), run.with_graph(foreign), use.step, other
                )
            if verdicts[key]:
                yield TrainedJudge(use, own, foreign, other)
                break


def _judges(run: Facts, own: Backward, foreign: Backward, step: Step, other: Step) -> bool:
    """Whether the step's model scores the other's output, unlike a head that two losses share.

    A shared head fits a target in both. A judge either learns from the other's output through a
    cut, or has a loss of its own while the foreign one only pushes its score up or down.
    """
    record = run.record
    ours = set(step.params).intersection(own.reached)
    theirs = set(other.params).intersection(foreign.reached).difference(own.reached)
    graph = upstream(record, foreign.roots)
    after_theirs = computed_from(record, graph, theirs)
    scoring = {key for key in after_theirs if ours & operand_params(record, key)}
    if not scoring or _may_reverse(run, upstream(record, scoring) & after_theirs):
        return False
    if theirs & params_among(record, upstream(record, own.roots, across_cuts=True)):
        return True
    fitted = not any(ours & operand_params(record, key) for key in _pushed(run, own))
    return fitted and not scoring.isdisjoint(_pushed(run, foreign))


def _may_reverse(run: Facts, between: set[NodeId]) -> bool:
    """Whether a custom Function is among them: by reversing, it lets one loss serve both sides."""
    return any(run.record.nodes[key].op.endswith("Backward") for key in between)


def _pushed(run: Facts, backward: Backward) -> set[NodeId]:
    """The tensors that the loss only adds up, scales or picks from, with no target to stop at."""
    nodes = run.record.nodes
    found, pending = set(backward.roots), list(backward.roots)
    while pending:
        node = nodes[pending.pop()]
        weights = node.weights or [1.0 if node.op.startswith(_PICKING) else math.nan] * len(
            node.inputs
        )
        for source, weight in zip(node.inputs, weights, strict=True):
            if source not in found and nodes[source].kind == "op" and not math.isnan(weight):
                found.add(source)
                pending.append(source)
    return found
