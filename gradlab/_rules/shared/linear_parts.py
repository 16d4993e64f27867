"""Reads a tensor as a sum of a network's outputs, as an advantage or a TD error is."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gradlab._rules.shared.flow import PICKS, PRODUCTS, RESHAPES, graph_inputs, operand_params
from gradlab._trace.model import LOG_PROB, Node, NodeId, ParamId
from gradlab._trace.record import Record

_CHOICES = ("MaxBack", "MinBack", "Minimum", "Amax", "Where", "MaskedFill", "Clamp")
_PASSING = (*RESHAPES, *PICKS, *_CHOICES, "Cat", "Stack", "CopySlices", "IndexPut", "Flip")
_HEAD_ACTIVATIONS = ("Tanh", "Sigmoid")
_LOGARITHMS = ("LogBack", "LogSoftmax", "Logsumexp", "LogSigmoid")
_DIFFERENCES = ("MseLoss", "SmoothL1", "HuberLoss")
_PENALTIES = ("PowBackward0", "AbsBack")
_SMALLEST_DISCOUNT = 0.5
PLAIN, MASKED, DISCOUNTED = range(3)


class Path(NamedTuple):
    """One way by which a layer's output enters the sum."""

    head: frozenset[ParamId]  # the layer's parameters
    sign: int
    scaled: int  # `MASKED` by a tensor with no graph, or `DISCOUNTED` by a number just under 1


@dataclass
class Parts:
    """What a tensor is a sum of."""

    paths: dict[Path, NodeId | None] = field(default_factory=dict)  # each with its scaling
    subtracts: NodeId | None = None
    has_constant: bool = False  # a summand with no graph, such as a reward
    has_logarithm: bool = False

    def heads(self) -> set[frozenset[ParamId]]:
        return {path.head for path in self.paths}


def parts_of(record: Record, starts: list[tuple[NodeId, int]], through_exp: bool = False) -> Parts:
    """`starts` are nodes with their signs."""
    parts, seen = Parts(), set()
    pending: list[tuple[NodeId, int, int, NodeId | None]] = [(*s, PLAIN, None) for s in starts]
    while pending:
        key, sign, scaled, scaling = pending.pop()
        if (key, sign, scaled) in seen:
            continue
        seen.add((key, sign, scaled))
        node = record.nodes[key]
        inputs = graph_inputs(record, node)
        if LOG_PROB in node.evidence or node.op.startswith(_LOGARITHMS):
            parts.has_logarithm = True
        elif node.param is not None or node.op.startswith(PRODUCTS):
            head = {node.param} if node.param is not None else operand_params(record, key)
            parts.paths.setdefault(Path(frozenset(head), sign, scaled), scaling)
        elif node.weights is not None:
            if node.op.startswith(("Sub", "Rsub", "Neg")) and parts.subtracts is None:
                parts.subtracts = key
            parts.has_constant |= node.op.startswith(("AddB", "Sub", "Rsub")) and len(inputs) == 1
            for source, weight in zip(node.inputs, node.weights, strict=True):
                if source in inputs:
                    level = max(scaled, _scaling(node, weight))
                    place = key if level > scaled else scaling
                    pending.append((source, -sign if weight < 0 else sign, level, place))
        elif node.op.startswith((*_PASSING, *_HEAD_ACTIVATIONS, *["ExpB"] * through_exp)):
            pending += [(source, sign, scaled, scaling) for source in inputs]
        elif node.op.startswith("Div"):  # as an advantage is normalized
            pending += [(source, sign, scaled, scaling) for source in inputs[:1]]
    return parts


def _scaling(node: Node, weight: float) -> int:
    if not node.op.startswith("Mul"):
        return PLAIN
    return MASKED if math.isnan(weight) else DISCOUNTED * (_SMALLEST_DISCOUNT < weight < 1)


def residual(record: Record, key: NodeId) -> Parts | None:
    """What the node drives to zero, if it is a square, an absolute value or such a loss."""
    node = record.nodes[key]
    if node.kind != "op" or LOG_PROB in node.evidence:
        return None
    if node.op.startswith(_DIFFERENCES):
        return parts_of(record, list(zip(graph_inputs(record, node), (1, -1), strict=False)))
    squares = node.op.startswith("Mul") and len(node.inputs) == 2 and len({*node.inputs}) == 1
    if squares or node.op.startswith(_PENALTIES):
        return parts_of(record, [(node.inputs[0], 1)])
    return None
