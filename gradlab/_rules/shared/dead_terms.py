"""Finds the parts of a loss that came from parameters and can send them no gradient."""

import functools
import operator
from dataclasses import dataclass

from gradlab._analysis.facts import Facts
from gradlab._analysis.graph import graph_of, ops
from gradlab._analysis.graph.linear_form import linear_form_of
from gradlab._analysis.graph.param_set import ParamSet
from gradlab._analysis.memo import once
from gradlab._rules.shared.stopped_values import stops_of
from gradlab._trace.events import Backward, Read
from gradlab._trace.model import NodeId, ParamId


@dataclass
class DeadTerm:
    """A part of a loss whose value came from parameters, but only through cuts."""

    backward: Backward
    node: NodeId
    cuts: list[NodeId]
    params: ParamSet  # what it would train
    whole: bool  # nothing else in the loss trains anything


def dead_terms(run: Facts, backward: Backward) -> list[DeadTerm]:
    """The values from behind a cut that are only added to this pass's loss.

    Such a constant changes no gradient, so its cut cannot be a stop gradient: those enter a loss
    through a product or a distance.
    """
    nodes, owners, read = run.record.nodes, run.owners, _read(run)
    graph = graph_of(run.record, backward)

    def is_constant(key: NodeId) -> bool:
        """Whether it has no graph, or only one that `requires_grad = True` began after a cut."""
        node = nodes[key]
        forced = node.param is not None and node.param not in owners and node.param not in read
        return node.kind == "value" or (forced and bool(node.inputs))

    if not stops_of(run, backward) and not any(map(is_constant, backward.roots)):
        return []
    summed = linear_form_of(run.record, backward).summed
    constants = [key for key in sorted(summed) if is_constant(key)]
    if not constants:
        return []
    added = summed.union(*(nodes[key].inputs for key in summed if nodes[key].weights))
    if any(_is_straight_through(run, cut, added) for key in constants for cut in nodes[key].inputs):
        return []
    not_summed = {source for key in graph for source in nodes[key].inputs} - summed
    used_otherwise = {cut for key in not_summed if is_constant(key) for cut in nodes[key].inputs}
    began = run.step_began(backward)
    whole = all(nodes[key].kind == "op" or is_constant(key) for key in graph)

    found = []
    for constant in constants:
        cuts = nodes[constant].inputs
        if not whole:
            cuts = tuple(cut for cut in cuts if cut > began and cut not in used_otherwise)
        behind = {cut: run.sources.behind(cut) & _meant_to_learn(run) for cut in cuts}
        if trains := {cut: params for cut, params in behind.items() if params}:
            # First the cut that leaves parameters with nothing. Another may guard a baseline.
            spares = {cut: run.starved.isdisjoint(params) for cut, params in trains.items()}
            ranked = sorted(trains, key=lambda cut: (nodes[cut].op == "integer", spares[cut], cut))
            params = functools.reduce(operator.or_, trains.values())
            found.append(DeadTerm(backward, constant, ranked, params, whole))
    return found


@once
def _read(run: Facts) -> set[ParamId]:
    return {param for event in run.events(Read) for param in event.params}


def _is_straight_through(run: Facts, cut: NodeId, added: set[NodeId]) -> bool:
    """Whether the cut is like that of `y + (x - y).detach()`, which sets a value on purpose.

    It is if what went into the cut is also among the nodes that the loss has `added`.
    """
    nodes = run.record.nodes
    if nodes[cut].op == "grad":
        return False  # its value is not that of its source
    sources = set(nodes[cut].inputs)
    sources |= {i for key in sources if ops.kind(nodes[key]) == "Sub" for i in nodes[key].inputs}
    return any(nodes[source].kind == "op" for source in sources & added)


@once
def _meant_to_learn(run: Facts) -> ParamSet:
    """What the optimizers hold. With none, any parameter but the inputs of a loop that updates."""
    params = run.record.params
    lasting = (key for key, info in params.items() if not (info.transient and run.updates))
    return run.sources.empty | (run.owners or lasting)
