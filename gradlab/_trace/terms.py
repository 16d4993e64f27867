"""Recovers the named, weighted terms of a total loss from its graph."""

import math
from dataclasses import dataclass

from gradlab._trace.events import Backward
from gradlab._trace.graph import describe
from gradlab._trace.model import Node, NodeId
from gradlab._trace.record import Record


@dataclass(frozen=True)
class Term:
    name: str
    node: NodeId
    weight: float  # NaN where the weight is a tensor that was not recorded


def loss_name(record: Record, backward: Backward) -> str:
    """The user's name for what was differentiated, looking through plain rescaling."""
    if not backward.roots:
        site = backward.site
        return record.sites[site].code.removesuffix(".backward()") if site is not None else "loss"
    return " + ".join(_total_name(record, root) for root in backward.roots)


def terms(record: Record, backward: Backward) -> list[Term]:
    """The terms in source order. One that no gradient leaves has a node of kind "value"."""
    return [term for root in backward.roots for term in _split(record, root, backward.scale)]


def _total_name(record: Record, root: NodeId) -> str:
    node = root
    while record.nodes[node].name is None and _rescales(record.nodes[node]):
        node = record.nodes[node].inputs[0]
    return record.nodes[node].name or describe(record, root)


def _rescales(node: Node) -> bool:
    return node.weights is not None and len(node.inputs) == 1


def _parts(record: Record, node_id: NodeId) -> list[tuple[NodeId, float]]:
    """The scalars that this node adds up or rescales; none if it is a term itself."""
    node = record.nodes[node_id]
    if node.weights is None:
        return []
    parts = [
        (i, w)
        for i, w in zip(node.inputs, node.weights, strict=True)
        if w == w or len(node.inputs) == 1
    ]
    return parts if all(_lists_scalars(record, i) for i, _ in parts) else []


def _lists_scalars(record: Record, node_id: NodeId) -> bool:
    """Whether the tensor is one number, or a possibly rescaled stack of numbers."""
    node = record.nodes[node_id]
    while math.prod(node.shape or ()) > 1:
        if node.op.startswith(("Stack", "Cat")):
            return all(math.prod(record.nodes[i].shape or ()) == 1 for i in node.inputs)
        if not _rescales(node):
            return False
        node = record.nodes[node.inputs[0]]
    return True


def _split(record: Record, root: NodeId, scale: float | None) -> list[Term]:
    parts = {}
    pending = [root]
    while pending:
        node = pending.pop()
        if node not in parts:
            parts[node] = _parts(record, node)
            pending += [part for part, _ in parts[node]]

    # Split a sum only as far as the user's names go: `kl = a - b` stays one term, `kl`.
    total = _total_name(record, root)
    named_below: dict[NodeId, bool] = {}
    sums_below: dict[NodeId, bool] = {}
    for node in sorted(parts):
        named_below[node] = any(
            record.nodes[part].name not in (None, total, record.nodes[node].name)
            or named_below[part]
            for part, _ in parts[node]
        )
        sums_below[node] = len(parts[node]) > 1 or any(sums_below[p] for p, _ in parts[node])

    # Newest first, so that a node has its whole weight before it passes it on.
    weights = {root: 1 / (scale or 1.0)}
    found = []
    for node in sorted(parts, reverse=True):
        if node not in weights:
            continue
        name = record.nodes[node].name
        whole = name is not None and not named_below[node]
        scales = record.nodes[node].op.startswith(("Mul", "Div", "Neg"))
        plain = not (scales or named_below[node] or sums_below[node])
        if not parts[node] or plain or (whole and (name != total or not sums_below[node])):
            found.append(Term(describe(record, node), node, weights[node]))
            continue
        for part, weight in parts[node]:
            weights[part] = weights.get(part, 0.0) + weights[node] * weight
    if len(found) == 1:
        only = found[0]
        return [Term(record.nodes[only.node].name or total, only.node, only.weight)]
    return found[::-1]
