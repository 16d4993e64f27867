"""Finds optimizers that go on stepping with no gradient to apply."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradlab._analysis.graph import params_among, upstream
from gradlab._rules.run import Run
from gradlab._trace.events import Backward, Gap, Step
from gradlab._trace.model import ParamId

_ENOUGH_STEPS = 5


@dataclass
class FrozenTurn:
    """A loss that nothing applied, since the optimizer that stepped next held a frozen model."""

    backward: Backward
    step: Step
    params: set[ParamId]


def frozen_turns(run: Run) -> list[FrozenTurn]:
    turns = []
    frozen: dict[object, set[ParamId]] = {}
    for backward in run.backwards:
        step = run.next_update(backward.id)
        if step is None or step.id in run.ledger.fed or run.ledger.applied_by[backward.id]:
            continue
        if backward.accumulates and backward.id not in run.ledger.consumed:
            key = (backward.site, step.optimizer)
            if backward.roots:
                frozen[key] = _wholly_frozen(run, backward, step)
            if frozen.get(key):
                turns.append(FrozenTurn(backward, step, frozen[key]))
    return turns


def _wholly_frozen(run: Run, backward: Backward, step: Step) -> set[ParamId]:
    """Empty if any of the step's parameters required grad: something else starved those."""
    sources = upstream(run.record, backward.roots, across_cuts=True)
    if params_among(run.record, sources).union(backward.reached).isdisjoint(step.params):
        return _frozen_in(run, backward).intersection(step.params)
    return set()


def _frozen_in(run: Run, backward: Backward) -> set[ParamId]:
    """Parameters whose module is in the graph, while they are not."""
    record = run.record
    graph = upstream(record, backward.roots)
    ran = {record.nodes[node].module for node in graph} - {None}
    inside = {param for param, info in record.params.items() if info.module in ran}
    return inside - params_among(record, graph)


def frozen_since_last_pass(run: Run, crash: Backward) -> set[ParamId]:
    """What this loss used to train, and other losses have since passed through without training."""
    record = run.record
    earlier = [b for b in run.backwards if b.site == crash.site and b.id < crash.id]
    if not earlier:
        return set()
    between = (b for b in run.backwards if earlier[-1].id < b.id < crash.id)
    frozen = {p for b in between for p in _frozen_in(run, b)}.intersection(earlier[-1].reached)
    # Any that lie behind a cut require grad again.
    return frozen - params_among(record, upstream(record, crash.roots, across_cuts=True))


def steps_after_the_last_backward(run: Run) -> Iterator[list[Step]]:
    """For each optimizer that had a gradient at every step, until the backward passes stopped."""
    record, last = run.record, run.backwards[-1]
    if any(gap.backwards for gap in run.events(Gap) if gap.id > last.id):
        return
    for key in record.optimizers:
        steps = [step for step in run.updates if step.optimizer == key]
        fed = [index for index, step in enumerate(steps) if step.id in run.ledger.fed]
        # A loop that skipped a backward pass before, and came back, skips them on purpose.
        if not fed or fed[-1] - fed[0] >= len(fed):
            continue
        idle = [step for step in steps[fed[-1] + 1 :] if step.id > last.id]
        if len(idle) >= _ENOUGH_STEPS and _still_trains(run, idle[0]):
            yield idle


def _still_trains(run: Run, since: Step) -> bool:
    """Whether forward passes go on building graphs in training mode, unlike an evaluation."""
    nodes, params = run.record.nodes, set(since.params)
    recent = (node for key, node in nodes.items() if key > since.id and node.kind == "op")
    used = {nodes[source].param for node in recent for source in node.inputs}
    return not params.isdisjoint(used) and not run.in_eval(params)
