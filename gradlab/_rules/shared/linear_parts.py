"""Reads a tensor as a sum of a network's outputs, as an advantage or a TD error is."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from gradlab._analysis.memo import once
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


class _Place(NamedTuple):
    """A node, and how the sum has treated it on the way there."""

    key: NodeId
    sign: int
    scaled: int


def parts_of(record: Record, starts: list[tuple[NodeId, int]], through_exp: bool = False) -> Parts:
    """`starts` are nodes with their signs."""
    known = _known_parts(record, through_exp)
    tops = [_Place(*start, PLAIN) for start in starts]
    pending = tops.copy()
    while pending:
        if (place := pending.pop()) not in known:
            own, below = _step_down(record, place, through_exp)
            if waiting := [other for other in below if other not in known]:
                pending += [place, *waiting]
            else:
                known[place] = _joined(own, place, below, known)
    return _joined(Parts(), None, tops, known)


@once
def _known_parts(record: Record, through_exp: bool) -> dict[_Place, Parts]:
    """Shared, as each return or advantage of an episode is a sum of all the later ones."""
    return {}


def _step_down(record: Record, place: _Place, through_exp: bool) -> tuple[Parts, list[_Place]]:
    """What the node itself adds, and the inputs that the sum goes on through."""
    (key, sign, scaled), node, parts = place, record.nodes[place.key], Parts()
    inputs, below = graph_inputs(record, node), []
    if LOG_PROB in node.evidence or node.op.startswith(_LOGARITHMS):
        parts.has_logarithm = True
    elif node.param is not None or node.op.startswith(PRODUCTS):
        head = {node.param} if node.param is not None else operand_params(record, key)
        parts.paths[Path(frozenset(head), sign, scaled)] = None
    elif node.weights is not None:
        parts.subtracts = key if node.op.startswith(("Sub", "Rsub", "Neg")) else None
        parts.has_constant = node.op.startswith(("AddB", "Sub", "Rsub")) and len(inputs) == 1
        for source, weight in zip(node.inputs, node.weights, strict=True):
            if record.nodes[source].kind in ("op", "leaf"):
                level = max(scaled, _scaling(node, weight))
                below.append(_Place(source, -sign if weight < 0 else sign, level))
    elif node.op.startswith((*_PASSING, *_HEAD_ACTIVATIONS, *["ExpB"] * through_exp)):
        below = [_Place(source, sign, scaled) for source in inputs]
    elif node.op.startswith("Div"):  # as an advantage is normalized
        below = [_Place(source, sign, scaled) for source in inputs[:1]]
    return parts, below


def _joined(
    parts: Parts, place: _Place | None, below: list[_Place], known: dict[_Place, Parts]
) -> Parts:
    for other in reversed(below):
        theirs = known[other]
        raised = place.key if place and other.scaled > place.scaled else None
        for path, scaling in theirs.paths.items():
            parts.paths.setdefault(path, raised if scaling is None else scaling)
        parts.subtracts = theirs.subtracts if parts.subtracts is None else parts.subtracts
        parts.has_constant |= theirs.has_constant
        parts.has_logarithm |= theirs.has_logarithm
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
