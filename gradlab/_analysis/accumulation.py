"""How a step's loss is shared out among the backward passes of its micro-batches."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from gradlab._analysis.graph import first_inputs, ops
from gradlab._trace.events import Backward
from gradlab._trace.model import DIVISOR, Node, NodeId
from gradlab._trace.record import Record

_STEPS_TRIED = 3  # the first window may be shorter than the rest


@dataclass(frozen=True)
class Accumulation:
    """The passes on one line that add up to a step's loss."""

    passes: int
    divisor: int | None  # of each; None if it is a count of labels, which differs between steps


def rescalings(record: Record, top: NodeId) -> tuple[list[tuple[Node, float]], Node]:
    """The scalar factors between this node and the loss proper, outermost first; and that loss."""

    def scales(node: Node) -> bool:
        return ops.kind(node) in ("Mul", "Div") and not math.isnan((node.weights or [math.nan])[0])

    *chain, base = (record.nodes[key] for key in first_inputs(record, top, past=scales))
    return [(node, node.weights[0]) for node in chain if node.weights], base


def divisions(record: Record, top: NodeId, count: int) -> list[Node]:
    """Those of its `rescalings` that divide by the count."""
    chain, _ = rescalings(record, top)
    return [node for node, weight in chain if math.isclose(weight * count, 1, rel_tol=1e-6)]


def _window_of(record: Record, backward: Backward) -> list[Backward]:
    """The passes that its line made in its step, except those for another model."""
    events = record.events
    at = bisect_left(events, backward.id, key=lambda event: event.id)
    found: list[Backward] = []
    for places in (range(at - 1, -1, -1), range(at, len(events))):
        own = (events[place] for place in places if events[place].loop == backward.loop)
        near = takewhile(lambda event: event.step == backward.step, own)
        found += (e for e in near if type(e) is Backward and e.site == backward.site)
    reached = set(backward.reached)
    same = (b for b in found if not (reached and b.reached and reached.isdisjoint(b.reached)))
    return sorted((b for b in same if b.accumulates), key=lambda b: b.id)


def accumulation(record: Record, traced: Iterable[Backward]) -> Accumulation | None:
    """None unless these passes of one line were seen to be parts of a step's loss."""
    by_step = [*{backward.step: backward for backward in traced}.values()]
    for backward in by_step[:_STEPS_TRIED] + by_step[_STEPS_TRIED:][-1:]:
        if (count := len(window := _window_of(record, backward))) > 1:
            if divisions(record, backward.roots[0], count):
                return Accumulation(count, count)
            if _share_a_divisor(record, window):
                return Accumulation(count, None)
    return None


def _share_a_divisor(record: Record, window: list[Backward]) -> bool:
    """Whether each pass sums its labels' losses, and divides by the count of the whole window."""
    divisors, labels = set(), 0
    for backward in window:
        if len(backward.roots) != 1:
            return False
        chain, total = rescalings(record, backward.roots[0])
        if divisor := total.evidence.get(DIVISOR):
            total = record.nodes[total.inputs[0]]
        elif chain and chain[-1][1] > 0:
            divisor = round(1 / chain[-1][1])
        if not (divisor and total.reduction == "sum" and total.loss and total.loss.count):
            return False
        divisors.add(divisor)
        labels += total.loss.count
    # The count may take in more, such as the labels of other ranks.
    return len(divisors) == 1 and labels <= min(divisors)
