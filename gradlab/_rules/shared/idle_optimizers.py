"""Finds optimizers that go on stepping with no gradient to apply."""

from collections.abc import Iterator

from gradlab._analysis.facts import Facts
from gradlab._rules.finding import ENOUGH_STEPS
from gradlab._trace.events import Backward, Gap, Step
from gradlab._trace.model import ParamId


def frozen_since_last_pass(run: Facts, crash: Backward) -> set[ParamId]:
    """What this loss used to train, and other losses have since passed through without training."""
    earlier = [b for b in run.backwards if b.site == crash.site and b.id < crash.id]
    if not earlier:
        return set()
    between = (b for b in run.backwards if earlier[-1].id < b.id < crash.id)
    frozen = {p for b in between for p in run.frozen_in(b)}.intersection(earlier[-1].reached)
    # Any that lie behind a cut require grad again.
    return frozen - run.shaping(crash)


def steps_after_the_last_backward(run: Facts) -> Iterator[list[Step]]:
    """The steps of each optimizer after the last backward pass, having missed none before."""
    record, last = run.record, run.backwards[-1]
    if any(gap.backwards for gap in run.events(Gap) if gap.id > last.id):
        return
    for key in record.optimizers:
        steps = run.updates_by.get(key, [])
        fed = [index for index, step in enumerate(steps) if step.id in run.ledger.fed]
        # A loop that skipped a backward pass before, and came back, skips them on purpose.
        if not fed or fed[-1] - fed[0] >= len(fed):
            continue
        idle = [step for step in steps[fed[-1] + 1 :] if step.id > last.id]
        if len(idle) >= ENOUGH_STEPS and _still_trains(run, idle[0]):
            yield idle


def _still_trains(run: Facts, since: Step) -> bool:
    """Whether forward passes go on building graphs in training mode, unlike an evaluation."""
    nodes, params = run.record.nodes, set(since.params)
    recent = (node for key, node in nodes.items() if key > since.id and node.kind == "op")
    used = {nodes[source].param for node in recent for source in node.inputs}
    return not params.isdisjoint(used) and not run.in_eval(params)
