"""Reads the top of a graph, where a loss only adds up and rescales what was computed below.

Capture gives each such node its `weights`, the coefficients of its inputs. One is NaN where the
coefficient is a tensor.
"""

import math
from collections.abc import Container, Sequence
from functools import cached_property

from gradlab._analysis.graph import first_inputs, ops, size, upstream, walk
from gradlab._analysis.memo import once
from gradlab._trace.events import Backward
from gradlab._trace.model import Node, NodeId
from gradlab._trace.record import Record

_PICKING = ops.EXTREMES | {"Select", "Slice"}


class LinearForm:
    """What some roots are a weighted sum of. For `loss = mse + 0.1 * out.mean()`:

    - `tree` splits it into numbers: `mse`, the product, and the mean in that.
    - `pushed` goes on into tensors, so it also has `out`.
    - `summed` has `out` only if nothing else in the loss, such as `mse`, was computed from it.
    """

    def __init__(self, record: Record, roots: Sequence[NodeId]) -> None:
        self._record, self._nodes, self._roots = record, record.nodes, roots

    def tree(self, ends: Container[NodeId] = ()) -> dict[NodeId, list[NodeId]]:
        """The `parts` of the roots, and of each of those, down to the `ends` at most."""
        tree: dict[NodeId, list[NodeId]] = {}
        walk(self._roots, lambda key: tree.setdefault(key, [] if key in ends else self.parts(key)))
        return tree

    def parts(self, key: NodeId) -> list[NodeId]:
        """The numbers, or stacks of numbers, that this node adds up or rescales."""
        node = self._nodes[key]
        if node.weights is None:
            return []
        parts = node.inputs[:1] if rescales(node) else node.inputs
        return list(parts) if all(map(self._lists_numbers, parts)) else []

    @cached_property
    def summed(self) -> set[NodeId]:
        """The nodes that reach the roots through sums and scalar factors, and in no other way."""
        nodes = self._nodes
        linear = walk(self._roots, through=self._linear_inputs).keys()
        others = upstream(self._record, self._roots) - linear
        used_otherwise = {i for key in others if nodes[key].kind == "op" for i in nodes[key].inputs}
        summed = set()
        for key in sorted(linear, reverse=True):  # users first
            passed_on = []
            if key in self._roots or key not in used_otherwise:
                summed.add(key)
                passed_on = self._linear_inputs(key)
            if nodes[key].kind == "op":
                used_otherwise.update(set(nodes[key].inputs).difference(passed_on))
        return summed

    @cached_property
    def pushed(self) -> set[NodeId]:
        """The operations that the roots add up, scale or pick from, with no target to stop at."""

        def through(key: NodeId) -> list[NodeId]:
            node = self._nodes[key]
            inputs = node.inputs if ops.kind(node) in _PICKING else self._linear_inputs(key)
            return [source for source in inputs if self._nodes[source].kind == "op"]

        return set(walk(self._roots, through))

    def _linear_inputs(self, key: NodeId) -> list[NodeId]:
        """Those with a number for a coefficient. A vector of weights on stacked losses counts."""
        node = self._nodes[key]
        return [
            source
            for source, weight in zip(node.inputs, node.weights or (), strict=False)
            if not math.isnan(weight) or ops.kind(self._nodes[source]) == "Stack"
        ]

    def _lists_numbers(self, key: NodeId) -> bool:
        """Whether the tensor is one number, or a possibly rescaled stack of numbers."""
        last = self._nodes[first_inputs(self._record, key, _rescales_a_tensor)[-1]]
        if size(last) <= 1:
            return True
        return ops.kind(last) in ops.JOINS and all(size(self._nodes[i]) == 1 for i in last.inputs)


@once
def linear_form_of(record: Record, backward: Backward) -> LinearForm:
    return LinearForm(record, backward.roots)


def rescales(node: Node) -> bool:
    """Whether the node only rescales its first input; any other is a factor with no graph."""
    return node.weights is not None and (len(node.inputs) == 1 or ops.kind(node) in ops.SCALINGS)


def _rescales_a_tensor(node: Node) -> bool:
    return size(node) > 1 and rescales(node) and ops.kind(node) not in ops.JOINS


def weights_of_parts(node: Node, weights: list[float], sizes: list[int]) -> list[list[float]]:
    """The weight of each element of each of a node's `parts`, which have these `sizes`.

    `weights` are those of the node's own elements.
    """
    common = weights[0] if len(set(weights)) == 1 else math.nan
    if ops.kind(node) in ops.JOINS:
        return [[weight] for weight in _unstacked(node, weights, common)]
    found = []
    for count, coefficient in zip(sizes, node.weights or (), strict=False):
        if count == 1:
            spread = [sum(weights)]
        else:
            spread = weights if len(weights) == count else [common] * count
        factors = node.factors if len(node.factors) == count else [coefficient] * count
        found.append([weight * factor for weight, factor in zip(spread, factors, strict=True)])
    return found


def _unstacked(node: Node, weights: list[float], common: float) -> list[float]:
    """The weight of each input of a stack. It is the `common` one where its place is unknown."""
    # Operands with a graph come first among the inputs; a plain constant is not among them.
    gaps = set(node.gaps)
    placed = [weight for place, weight in enumerate(weights) if place not in gaps]
    if len(node.inputs) == len(weights):
        return placed + [weights[gap] for gap in node.gaps[: len(weights) - len(placed)]]
    return placed + [common] * (len(node.inputs) - len(placed))
