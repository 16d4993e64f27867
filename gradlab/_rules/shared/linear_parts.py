"""Reads a tensor as a sum of a network's outputs, as an advantage or a TD error is."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gradlab._analysis.graph import graph_inputs, operand_params, ops, walk
from gradlab._analysis.memo import once
from gradlab._trace.model import LOG_PROB, Node, NodeId, ParamId
from gradlab._trace.record import Record

# The sum goes on below these, with the same sign.
_PASSING = ops.RESHAPES.union(
    ops.PICKS, ops.JOINS, ops.INSERTS, ops.EXTREMES, ops.CLAMPS, ops.MASKS, ops.SATURATING, ["Flip"]
)
_SMALLEST_DISCOUNT = 0.5
PLAIN, MASKED, DISCOUNTED = range(3)


class Summand(NamedTuple):
    """One way by which a layer's output enters the sum."""

    head: frozenset[ParamId]  # the layer's parameters
    sign: int
    scaled: int  # `MASKED` by a tensor with no graph, or `DISCOUNTED` by a number just under 1


@dataclass
class Parts:
    """What a tensor is a sum of."""

    summands: dict[Summand, NodeId | None] = field(default_factory=dict)  # and what scales each
    subtracts: NodeId | None = None  # a node that takes a difference, if there is one
    has_constant: bool = False  # a summand with no graph, such as a reward
    has_logarithm: bool = False

    def heads(self) -> set[frozenset[ParamId]]:
        return {summand.head for summand in self.summands}


class _SignedNode(NamedTuple):
    """A node, and how the sum has treated it on the way there."""

    key: NodeId
    sign: int
    scaled: int


def parts_of(record: Record, starts: list[tuple[NodeId, int]], through_exp: bool = False) -> Parts:
    """What the `starts`, which are nodes with their signs, add up to."""
    known = _known_parts(record, through_exp)
    tops = [_SignedNode(*start, PLAIN) for start in starts]
    new: dict[_SignedNode, tuple[Parts, list[_SignedNode]]] = {}

    def below(place: _SignedNode) -> list[_SignedNode]:
        if place in known:
            return []
        new[place] = _step_down(record, place, through_exp)
        return new[place][1]

    walk(tops, through=below)
    for place, (own, inputs) in sorted(new.items()):  # inputs first
        known[place] = _joined(own, place, inputs, known)
    return _joined(Parts(), None, tops, known)


@once
def _known_parts(record: Record, through_exp: bool) -> dict[_SignedNode, Parts]:
    """Shared, as each return or advantage of an episode is a sum of all the later ones."""
    return {}


def _step_down(
    record: Record, place: _SignedNode, through_exp: bool
) -> tuple[Parts, list[_SignedNode]]:
    """What the node itself adds, and the inputs that the sum goes on through."""
    (key, sign, scaled), node, parts = place, record.nodes[place.key], Parts()
    kind, inputs, below = ops.kind(node), graph_inputs(record, key), []
    if LOG_PROB in node.evidence or kind in ops.LOGARITHMS:
        parts.has_logarithm = True
    elif node.param is not None or kind in ops.PRODUCTS:
        head = {node.param} if node.param is not None else operand_params(record, key)
        parts.summands[Summand(frozenset(head), sign, scaled)] = None
    elif node.weights is not None:
        parts.subtracts = key if kind in ops.NEGATIONS else None
        parts.has_constant = kind in ops.SUMS and len(inputs) == 1
        for source, weight in zip(node.inputs, node.weights, strict=True):
            if record.nodes[source].kind in ("op", "leaf"):
                level = max(scaled, _scaling(node, weight))
                below.append(_SignedNode(source, -sign if weight < 0 else sign, level))
    elif kind in _PASSING or (through_exp and kind == "Exp"):
        below = [_SignedNode(source, sign, scaled) for source in inputs]
    elif kind == "Div":  # as an advantage is normalized
        below = [_SignedNode(source, sign, scaled) for source in inputs[:1]]
    return parts, below


def _joined(
    parts: Parts,
    place: _SignedNode | None,
    below: list[_SignedNode],
    known: dict[_SignedNode, Parts],
) -> Parts:
    for other in reversed(below):
        theirs = known[other]
        raised = place.key if place and other.scaled > place.scaled else None
        for summand, scaling in theirs.summands.items():
            parts.summands.setdefault(summand, raised if scaling is None else scaling)
        parts.subtracts = theirs.subtracts if parts.subtracts is None else parts.subtracts
        parts.has_constant |= theirs.has_constant
        parts.has_logarithm |= theirs.has_logarithm
    return parts


def _scaling(node: Node, weight: float) -> int:
    if ops.kind(node) != "Mul":
        return PLAIN
    if math.isnan(weight):
        return MASKED
    return DISCOUNTED if _SMALLEST_DISCOUNT < weight < 1 else PLAIN


def residual(record: Record, key: NodeId) -> Parts | None:
    """What the node drives to zero, if it is a square, an absolute value or such a loss."""
    node = record.nodes[key]
    kind = ops.kind(node)
    squares = kind == "Mul" and len(node.inputs) == 2 and len({*node.inputs}) == 1
    if kind in ops.DISTANCES:
        starts = list(zip(graph_inputs(record, key), (1, -1), strict=False))
    elif squares or kind == "Abs" or node.op == ops.FIXED_POWER:
        starts = [(node.inputs[0], 1)]
    else:
        return None
    return None if LOG_PROB in node.evidence else parts_of(record, starts)
