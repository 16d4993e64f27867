"""Finds the parts of a loss that came from parameters and can send them no gradient."""

import functools
import math
import operator
from collections import defaultdict
from dataclasses import dataclass

from gradlab._analysis.facts import Facts
from gradlab._analysis.graph import graph_of
from gradlab._analysis.memo import once
from gradlab._trace.events import Backward, Read
from gradlab._trace.model import NodeId, ParamId


@dataclass
class DeadTerm:
    """A part of a loss whose value came from parameters, but only through cuts."""

    backward: Backward
    node: NodeId
    cuts: list[NodeId]
    params: set[ParamId]  # what it would train
    whole: bool  # nothing else in the loss trains anything


def dead_terms(run: Facts, backward: Backward) -> list[DeadTerm]:
    """The values from behind a cut that are only added to this pass's loss.

    Such a constant changes no gradient, so its cut cannot be a stop gradient: those enter a loss
    through a product or a distance.
    """
    record = run.record
    graph, summed, read = graph_of(record, backward), summed_nodes(run, backward), _read(run)

    def is_constant(key: NodeId) -> bool:
        node = record.nodes[key]
        forced = node.param is not None and node.param not in run.owners and node.param not in read
        return node.kind == "value" or (forced and bool(node.inputs))

    constants = [node for node in sorted(summed) if is_constant(node)]
    if not constants:
        return []
    others = {i for node in graph for i in record.nodes[node].inputs} - summed
    used_live = {c for node in others if is_constant(node) for c in record.nodes[node].inputs}
    last_step = run.step_began(backward)
    whole = all(record.nodes[n].kind == "op" or is_constant(n) for n in graph)
    beside = summed | {i for k in summed if record.nodes[k].weights for i in record.nodes[k].inputs}

    @functools.cache
    def learning(mask: int) -> set[ParamId]:
        return _meant_to_learn(run, set(run.sources.params(mask)))

    found = []
    for constant in constants:
        cuts = list(record.nodes[constant].inputs)
        if any(_straight_through(run, constant, cut, summed, beside) for cut in cuts):
            return []
        trains = {
            cut: mask
            for cut in cuts
            if whole or (cut > last_step and cut not in used_live)
            if learning(mask := run.sources.behind(cut))
        }
        if trains:
            # First the cut that leaves parameters with nothing. Another may guard a baseline.
            spare = {cut: run.starved.isdisjoint(learning(mask)) for cut, mask in trains.items()}
            cuts = sorted(trains, key=lambda c: (record.nodes[c].op == "integer", spare[c], c))
            params = learning(functools.reduce(operator.or_, trains.values()))
            found.append(DeadTerm(backward, constant, cuts, params, whole))
    return found


@once
def _read(run: Facts) -> set[ParamId]:
    return {param for event in run.events(Read) for param in event.params}


@once
def summed_nodes(run: Facts, backward: Backward) -> set[NodeId]:
    """The nodes that reach the loss through sums and scalar factors alone."""
    nodes = run.record.nodes
    uses = defaultdict(list)
    for key in graph_of(run.record, backward):
        node = nodes[key]
        for position, source in enumerate(node.inputs if node.kind == "op" else ()):
            linear = node.weights is not None and not math.isnan(node.weights[position])
            # A vector of weights on stacked losses is a sum too.
            stacked = node.weights is not None and nodes[source].op.startswith("Stack")
            uses[source].append((key, linear or stacked))
    summed = set(backward.roots)
    for key in sorted(uses, reverse=True):
        if all(linear and user in summed for user, linear in uses[key]):
            summed.add(key)
    return summed


def _straight_through(
    run: Facts, value: NodeId, cut: NodeId, summed: set[NodeId], beside: set[NodeId]
) -> bool:
    """Whether the cut is like that of `y + (x - y).detach()`, which sets a value on purpose.

    `beside` has the `summed` nodes and all that they add up.
    """
    nodes = run.record.nodes
    if nodes[cut].op == "grad":
        return False  # its value is not that of its source
    sources = set(nodes[cut].inputs)
    sources |= {i for s in sources if nodes[s].op.startswith("Sub") for i in nodes[s].inputs}
    if nodes[value].site == nodes[cut].site:  # `hard + x - x.detach()`, whatever else uses `x`
        summed = beside
    return any(nodes[source].kind == "op" for source in sources & summed)


def _meant_to_learn(run: Facts, params: set[ParamId]) -> set[ParamId]:
    if run.owners:
        return {param for param in params if param in run.owners}
    return {param for param in params if not run.record.params[param].transient or not run.updates}
