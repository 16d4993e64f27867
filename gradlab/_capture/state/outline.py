"""The top of a loss's graph, which is cheap enough to read in every step."""

from gradlab._capture.state.graph import AutogradNode, output_shape

_SUMMING = ("AddBack", "SubBack", "MulBack", "DivBack", "NegBack", "SumBack", "StackBack")
_MOST_NODES = 16
_CHAIN = 6


def outline(top: AutogradNode) -> tuple[tuple[str, ...], int]:
    """The kinds of node that sum up a loss, and how many axes its terms reduce in all."""
    nodes, kinds, axes = [top], [], 0
    for live in nodes:
        kinds.append(kind := type(live).__name__)
        edges = [edge for edge, _ in live.next_functions if edge is not None]
        if kind.startswith(_SUMMING) and len(nodes) < _MOST_NODES:
            nodes += dict.fromkeys(edges)  # the results of one call share a node
            if not kind.startswith("Sum"):  # it reduces nothing, and its inputs have their turn
                continue
        most = 0
        for _ in range(_CHAIN):  # as in `.mean(1).sqrt().mean()`
            shape = (output_shape(edges[0]) if edges else None) or ()
            most = max(most, len(shape) - shape.count(1))
            if most > 1 or not edges:
                break
            edges = [edge for edge, _ in edges[0].next_functions if edge is not None]
            if len(edges) != 1:
                break
        axes += most
    return tuple(kinds[:_MOST_NODES]), axes
