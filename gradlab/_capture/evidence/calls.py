"""The forward pass's calls, and an outline of them that is cheap enough for every step."""

from collections.abc import Hashable, Iterator
from typing import Any

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.patches import Around
from gradlab._capture.state.graph import AutogradNode, output_shape
from gradlab._capture.torch_internals import sequence_number
from gradlab._trace.events import Backward
from gradlab._trace.model import ParamId, SiteId

_SUMMING = ("AddBack", "SubBack", "MulBack", "DivBack", "NegBack", "SumBack", "StackBack")
_OUTLINE = 16
_CHAIN = 6


class Calls(Evidence):
    """Is the record's nodes, in traced steps.

    Every pass also gets its `outline`, `reduced_axes` and count of `operations`. A loss that is
    built in a new way keeps its step, and has the next ones traced.
    """

    name = "calls"
    keys_from = (Backward,)

    def install(self, module: Any) -> None:
        self._reached: dict[SiteId | None, tuple[ParamId, ...]] = {}

    def on_backward(self, backward: BackwardPass) -> Around:
        event, loop = backward.event, self.context.thread.loop
        if backward.tops and (top := backward.tops[0]) is not None:
            event.outline, event.reduced_axes = _outline(top)
            count = sequence_number(top)
            event.operations, loop.node_count = max(0, count - loop.node_count), count
        yield
        if event.roots or self._reached.get(event.site) != event.reached:
            self._reached[event.site] = event.reached
            event.graph_size = len(backward.nodes)

    def keys(self, event: Backward) -> Iterator[Hashable]:
        yield event.site, event.outline, event.reduced_axes


def _outline(top: AutogradNode) -> tuple[tuple[str, ...], int]:
    """The kinds of node that sum up a loss, and the most axes that are reduced on the way."""
    nodes, kinds, axes = [top], [], 0
    for live in nodes:
        kinds.append(kind := type(live).__name__)
        edges = _inputs(live)
        if kind.startswith(_SUMMING) and len(nodes) < _OUTLINE:
            nodes += dict.fromkeys(edges)  # the results of one call share a node
        for _ in range(_CHAIN):  # as in `.mean(1).sqrt().mean()`
            shape = (output_shape(edges[0]) if edges else None) or ()
            axes = max(axes, len(shape) - shape.count(1))
            if axes > 1 or not edges or len(edges := _inputs(edges[0])) != 1:
                break
    return tuple(kinds[:_OUTLINE]), axes


def _inputs(live: AutogradNode) -> list[AutogradNode]:
    return [edge for edge, _ in live.next_functions if edge is not None]
