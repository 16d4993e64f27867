"""Walks over the recorded forward graph, and the cuts that its values came through.

`walk` follows any kind of edge, and the other functions answer common questions with it. None of
them recurses, since unrolled graphs are deep. Beside them, `ops` says what an operation does,
`linear_form` reads a loss as a sum, and `param_set` has a cheap set of parameters.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import TypeVar

from gradlab._analysis.graph import ops
from gradlab._analysis.memo import once
from gradlab._trace.events import Backward
from gradlab._trace.model import Node, NodeId, ParamId
from gradlab._trace.record import Record

Key = TypeVar("Key")  # a node's id, or that with whatever else a walk keeps track of
# The kinds of cut that a call makes without being asked to.
SILENT_CUTS = frozenset({"sample", "draw", "integer", "grad", "gather", "deepcopy"})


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


def size(node: Node) -> int:
    """How many elements it has."""
    return math.prod(node.shape or ())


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


def cuts_feeding(record: Record, keys: Iterable[NodeId]) -> set[NodeId]:
    """The cuts whose values enter these nodes."""
    nodes, cuts = record.nodes, set()
    for key in keys:
        for source in nodes[key].inputs:
            if nodes[source].kind == "cut":
                cuts.add(source)
            elif nodes[source].kind == "value":
                cuts.update(nodes[source].inputs)
    return cuts


def behind(record: Record, cut: NodeId, known: Container[NodeId] = ()) -> set[NodeId]:
    """The nodes that gradient would reach if the cut let it through, short of the `known` ones."""

    def inputs(key: NodeId) -> list[NodeId]:
        node = record.nodes[key]
        sources = node.inputs if node.kind == "cut" else graph_inputs(record, key)
        return [source for source in sources if source not in known]

    return walk([cut], through=inputs).keys() - {cut}


def blocking_cuts(record: Record, nodes: Iterable[NodeId]) -> dict[ParamId, NodeId]:
    """For each parameter that lies behind a cut into these nodes, the nearest such cut."""
    blocked: dict[ParamId, NodeId] = {}
    seen: set[NodeId] = set()
    frontier = cuts_feeding(record, nodes)
    while frontier:
        further: set[NodeId] = set()
        # A mask or an index is rarely the path that was meant to carry gradient.
        for cut in sorted(frontier, key=lambda c: (record.nodes[c].op == "integer", -c)):
            hidden = behind(record, cut, seen)
            seen.update(hidden, [cut])
            for param in params_among(record, hidden):
                blocked.setdefault(param, cut)
            further |= cuts_feeding(record, hidden)
        frontier = further - seen
    return blocked


@once
def cuts_of(record: Record, backward: Backward) -> dict[ParamId, NodeId]:
    """The `blocking_cuts` of one pass."""
    return blocking_cuts(record, graph_of(record, backward))
