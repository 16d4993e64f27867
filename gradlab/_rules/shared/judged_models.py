"""Finds a loss that one model is judged by, and that also trains the judge, such as a critic."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

from gradlab._analysis.facts import Facts
from gradlab._analysis.graph import computed_from, graph_of, operand_params, ops, upstream
from gradlab._analysis.graph.linear_form import linear_form_of
from gradlab._analysis.ledger import Application
from gradlab._trace.events import Backward, Step
from gradlab._trace.model import NodeId


@dataclass
class TrainedJudge:
    """A step of the judge that applied both its `own` loss and the `foreign` one."""

    use: Application
    own: Backward
    foreign: Backward
    other: Step  # that of the model which is judged


def trained_judges(run: Facts) -> Iterator[TrainedJudge]:
    verdicts: dict[object, bool] = {}
    found: dict[object, tuple[Backward, Backward, Step] | None] = {}
    for use in run.ledger.applications:
        if len(use.fresh) > 1:
            # The parameters of one model are in the same passes.
            passes = [backward for backward in use.fresh if backward]
            key = use.step.id, *(backward.id for backward in passes)
            if key not in found:
                found[key] = _first_pair(run, passes, use.step, verdicts)
            if pair := found[key]:
                yield TrainedJudge(use, *pair)


def _first_pair(
    run: Facts, passes: list[Backward], step: Step, verdicts: dict[object, bool]
) -> tuple[Backward, Backward, Step] | None:
    """The judge's own pass, the foreign one, and the step that the foreign one is for."""
    appliers = run.ledger.applied_by
    fed = {b.id: frozenset(s.optimizer for s in appliers[b.id]) for b in passes}
    if len(set(fed.values())) < 2:
        return None
    # Micro-batches of one loss reach the same parameters, and one of them will do.
    for own, foreign in permutations({b.reached: b for b in passes}.values(), 2):
        other = next((s for s in appliers[foreign.id] if s.optimizer not in fed[own.id]), None)
        if other is None:
            continue
        key = (own.site, foreign.site, step.optimizer, other.optimizer)
        if key not in verdicts:
            verdicts[key] = _judges(run, run.with_graph(own), run.with_graph(foreign), step, other)
        if verdicts[key]:
            return own, foreign, other
    return None


def _judges(run: Facts, own: Backward, foreign: Backward, step: Step, other: Step) -> bool:
    """Whether the step's model scores the other's output, unlike a head that two losses share.

    A shared head fits a target in both. A judge either learns from the other's output through a
    cut, or has a loss of its own while the foreign one only pushes its score up or down.
    """
    record = run.record
    ours = set(step.params).intersection(own.reached)
    theirs = set(other.params).intersection(foreign.reached).difference(own.reached)
    graph = graph_of(record, foreign)
    after_theirs = computed_from(record, graph, theirs)
    scoring = {key for key in after_theirs if ours & operand_params(record, key)}
    if not scoring or _may_reverse(run, upstream(record, scoring) & after_theirs):
        return False
    if run.shaping(own) & theirs:
        return True
    fitted = not any(ours & operand_params(record, k) for k in linear_form_of(record, own).pushed)
    return fitted and not scoring.isdisjoint(linear_form_of(record, foreign).pushed)


def _may_reverse(run: Facts, between: set[NodeId]) -> bool:
    """Whether a custom Function is among them: by reversing, it lets one loss serve both sides."""
    return any(ops.kind(run.record.nodes[key]) == ops.CUSTOM for key in between)
