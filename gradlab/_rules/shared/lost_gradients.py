"""Finds parameters that a loss had trained, and then stopped reaching."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

from gradlab._analysis.facts import Facts, grouped
from gradlab._analysis.graph import cuts_of
from gradlab._rules.finding import ENOUGH_STEPS
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId, ParamId

_STOP_GRADIENTS = ("detach", "data", "no_grad")
_LASTING = 3  # passes in a row
_SETTLED = 20  # passes, after which a change is a surprise rather than a pattern


@dataclass
class LostGradient:
    """Parameters that a loss stopped reaching, from the pass `first` on."""

    params: set[ParamId]
    first: Backward
    traced: Backward  # the pass that shows the cut; `first` if none does
    cut: NodeId | None
    early: bool = False  # before the loss had settled
    scheduled: bool = False  # the user's code asks for the cut anew in each step from then on


def lost_gradients(run: Facts) -> Iterator[LostGradient]:
    finished = (b for b in run.backwards if b.accumulates and not b.error)
    for passes in grouped(finished, lambda backward: backward.site).values():
        settled = _passes_until_settled(run, passes)
        yield from _lost_for_good(run, passes, settled)
        always = run.stepped.intersection(*(b.reached for b in passes[:settled]))
        for index in range(settled, len(passes)):
            first = passes[index]
            missed = always.difference(first.reached)
            always -= missed
            missed -= {p for p in missed if any(b.step == first.step for b in run.passes[p])}
            if missed:
                yield from _explain(run, missed, passes[:index], passes[index:])


def _passes_until_settled(run: Facts, passes: list[Backward]) -> int:
    """How many of these came among the first `_SETTLED`. A long run has dropped some of those."""
    if not run.thinned:
        return _SETTLED
    early = sum(backward.step < passes[0].step + _SETTLED for backward in passes[:_SETTLED])
    return max(early, ENOUGH_STEPS)


def _lost_for_good(run: Facts, passes: list[Backward], settled: int) -> Iterator[LostGradient]:
    """An early change counts only if no gradient ever comes again, for longer than it had."""
    always = run.stepped.intersection(passes[0].reached)
    for index, first in enumerate(passes[:settled]):
        missed = always.difference(first.reached)
        always -= missed
        missed = {param for param in missed if run.passes[param][-1].id < first.id}
        if missed and len(passes) - index >= max(index, ENOUGH_STEPS):
            for lost in _explain(run, missed, passes[:index], passes[index:]):
                if lost.cut is not None:
                    yield replace(lost, early=True)


def _unused(backward: Backward) -> int | None:
    """How many of the nodes that autograd made for this pass are not in its graph."""
    return None if backward.graph_size is None else backward.operations - backward.graph_size


def _explain(
    run: Facts, missed: set[ParamId], earlier: list[Backward], later: list[Backward]
) -> Iterator[LostGradient]:
    first, nodes = later[0], run.record.nodes
    traced = next((b for b in later if b.traced and missed.isdisjoint(b.reached)), None)
    if traced is None:
        # A branch that was skipped or frozen builds no nodes; one that was cut leaves them unused.
        usual = [count for backward in earlier if (count := _unused(backward)) is not None]
        if usual and (_unused(first) or 0) > statistics.median(usual):
            yield LostGradient(missed, first, first, None)
        return
    blocked = cuts_of(run.record, traced)
    by_cut = defaultdict(set)
    for param in missed & blocked.keys():
        if nodes[blocked[param]].op != "integer":
            by_cut[blocked[param]].add(param)
    for cut, params in by_cut.items():
        yield LostGradient(params, first, traced, cut, scheduled=_is_scheduled(run, params, later))


def _is_scheduled(run: Facts, params: set[ParamId], later: list[Backward]) -> bool:
    """Whether a stop gradient begins and stays, while the loss goes on training the rest.

    That rules out a branch that a rare batch takes, and a value cached during an evaluation.
    """
    stretch = [*takewhile(lambda backward: params.isdisjoint(backward.reached), later)]
    last = next((backward for backward in reversed(stretch) if backward.traced), None)
    if last is None or len(stretch) < min(len(later), _LASTING):
        return False
    cut = cuts_of(run.record, last).get(min(params))
    is_asked_for = cut is not None and run.record.nodes[cut].op in _STOP_GRADIENTS
    is_fresh = cut is not None and cut > run.step_began(last)
    return is_asked_for and is_fresh and any(run.ledger.applied_by[b.id] for b in stretch)
