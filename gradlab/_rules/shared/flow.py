"""Questions about what lies after a node in the graph of one pass."""

from collections.abc import Iterable

from gradlab._analysis.graph import params_among
from gradlab._trace.model import Node, NodeId, ParamId
from gradlab._trace.record import Record

PRODUCTS = ("Mm", "Addmm", "Bmm", "Mv", "Addmv", "Linear", "Convolution")
# These rearrange or cast their one input, and the others also leave parts of it out.
RESHAPES = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "TBackward", "Transpose"),
    *("Permute", "Expand", "Clone", "ToCopy", "Alias"),
)
PICKS = ("Select", "Slice", "IndexBack", "IndexSelect", "Gather", "Split", "Unbind", "MaskedSelect")
_SAME_VALUES = ("TBackward", "ToCopy", "Transpose", "Permute", "View", "Expand")


def downstream(record: Record, graph: set[NodeId], sources: Iterable[NodeId]) -> set[NodeId]:
    """The sources, and the operations of the graph that were computed from them."""
    found = set(sources)
    for key in sorted(graph):
        if record.nodes[key].kind == "op" and not found.isdisjoint(record.nodes[key].inputs):
            found.add(key)
    return found


def computed_from(record: Record, graph: set[NodeId], params: set[ParamId]) -> set[NodeId]:
    """The part of the graph that depends on these parameters."""
    return downstream(record, graph, (key for key in graph if record.nodes[key].param in params))


def graph_inputs(record: Record, node: Node) -> list[NodeId]:
    """The inputs that it sends gradient to."""
    return [key for key in node.inputs if record.nodes[key].kind in ("op", "leaf")]


def operand_params(record: Record, operation: NodeId) -> set[ParamId]:
    """The parameters that are its operands, as they are or transposed, reshaped or cast."""
    operands = []
    for key in record.nodes[operation].inputs:
        while record.nodes[key].op.startswith(_SAME_VALUES) and record.nodes[key].inputs:
            key = record.nodes[key].inputs[0]
        operands.append(key)
    return params_among(record, operands)
