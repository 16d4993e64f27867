"""Walks over the recorded graph. None of them recurses: unrolled graphs are deep."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from gradlab._analysis.graph import ops
from gradlab._analysis.memo import once
from gradlab._trace.events import Backward
from gradlab._trace.model import Node, NodeId, ParamId
from gradlab._trace.record import Record

Key = TypeVar("Key")  # a node's id, or that with whatever else a walk keeps track of


def walk(roots: Iterable[Key], through: Callable[[Key], Iterable[Key]]) -> dict[Key, Key | None]:
    """Every node that can be reached from the roots, nearest first, with the node that led to it.

    `through` gives the nodes to go on to from one node, so it sets the direction and the stops:

        walk(roots, through=lambda key: record.nodes[key].inputs)
    """
    came_from: dict[Key, Key | None] = dict.fromkeys(roots)
    queue = list(came_from)
    for key in queue:
        for other in through(key):
            if other not in came_from:
                came_from[other] = key
                queue.append(other)
    return came_from


def graph_inputs(record: Record, key: NodeId) -> list[NodeId]:
    """The inputs that the node sends gradient to."""
    nodes = record.nodes
    inputs = nodes[key].inputs if nodes[key].kind == "op" else ()
    return [source for source in inputs if nodes[source].kind in ("op", "leaf")]


def upstream(record: Record, roots: Iterable[NodeId], *, across_cuts: bool = False) -> set[NodeId]:
    """The roots and every node that their gradient reaches, or that their value came from."""
    nodes, roots = record.nodes, set(roots)
    if across_cuts:
        return set(walk(roots, through=lambda key: nodes[key].inputs))
    found = walk(roots, through=lambda key: nodes[key].inputs if nodes[key].kind == "op" else ())
    return roots.union([key for key in found if nodes[key].kind in ("op", "leaf")])


@once
def graph_of(record: Record, backward: Backward) -> set[NodeId]:
    """The nodes that this pass's gradient reached."""
    return upstream(record, backward.roots)


@once
def users_in(record: Record, backward: Backward) -> dict[NodeId, list[NodeId]]:
    """For each node that this pass's operations take as an input, those operations, in order."""
    nodes, users = record.nodes, defaultdict(list)
    for key in sorted(graph_of(record, backward)):
        if nodes[key].kind == "op":
            for source in nodes[key].inputs:
                users[source].append(key)
    return dict(users)


def downstream(record: Record, graph: set[NodeId], sources: Iterable[NodeId]) -> set[NodeId]:
    """The sources, and the operations of the graph that were computed from them."""
    nodes, found = record.nodes, set(sources)
    for key in sorted(graph):  # a node's id is higher than those of its inputs
        if nodes[key].kind == "op" and not found.isdisjoint(nodes[key].inputs):
            found.add(key)
    return found


def computed_from(record: Record, graph: set[NodeId], params: set[ParamId]) -> set[NodeId]:
    """The part of the graph that depends on these parameters."""
    return downstream(record, graph, (key for key in graph if record.nodes[key].param in params))


def first_inputs(record: Record, key: NodeId, past: Callable[[Node], bool]) -> list[NodeId]:
    """The node, its first input, that one's, and so on, up to the first that is not to be passed.

    With `past=is_reshape`, the last of them is the tensor that the node is a view of.
    """
    nodes, chain = record.nodes, [key]
    while (node := nodes[chain[-1]]).inputs and past(node):
        chain.append(node.inputs[0])
    return chain


def is_reshape(node: Node) -> bool:
    return ops.kind(node) in ops.RESHAPES


def params_among(record: Record, nodes: Iterable[NodeId]) -> set[ParamId]:
    table = record.nodes
    return {param for node in nodes if (param := table[node].param) is not None}


def params_behind(record: Record, roots: Iterable[NodeId]) -> set[ParamId]:
    """The parameters that gradient from these nodes has a path to."""
    return params_among(record, upstream(record, roots))


def operand_params(record: Record, operation: NodeId) -> set[ParamId]:
    """The parameters that are its operands, as they are or transposed, reshaped or cast."""
    inputs = record.nodes[operation].inputs
    return params_among(record, (first_inputs(record, key, is_reshape)[-1] for key in inputs))


def tensor_name(record: Record, node: NodeId) -> str | None:
    """What the user calls this tensor."""
    info = record.nodes[node]
    if info.name is None and info.param is not None:
        return record.params[info.param].name
    return info.name


def describe(record: Record, node: NodeId) -> str:
    """The tensor's name, or else the expression that made it."""
    info = record.nodes[node]
    code = record.sites[info.site].code if info.site is not None else ""
    return tensor_name(record, node) or code or info.call or info.op or "loss"
