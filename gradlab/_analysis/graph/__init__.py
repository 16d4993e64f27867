"""The one toolkit for reading the recorded forward graph.

`walk` follows any kind of edge, `ops` says what an operation does, and the other functions answer
the common questions with those two.
"""

from gradlab._analysis.graph import ops
from gradlab._analysis.graph.cuts import SILENT_CUTS, behind, blocking_cuts, cuts_feeding, cuts_of
from gradlab._analysis.graph.walks import (
    computed_from,
    describe,
    downstream,
    first_inputs,
    graph_inputs,
    graph_of,
    is_reshape,
    operand_params,
    params_among,
    params_behind,
    tensor_name,
    upstream,
    walk,
)

__all__ = [
    "SILENT_CUTS",
    "behind",
    "blocking_cuts",
    "computed_from",
    "cuts_feeding",
    "cuts_of",
    "describe",
    "downstream",
    "first_inputs",
    "graph_inputs",
    "graph_of",
    "is_reshape",
    "operand_params",
    "ops",
    "params_among",
    "params_behind",
    "tensor_name",
    "upstream",
    "walk",
]
