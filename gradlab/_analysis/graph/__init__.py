"""The one toolkit for reading the recorded forward graph.

`walk` follows any kind of edge, `ops` says what an operation does, `LinearForm` reads a loss as a
sum, and `ParamSet` is a cheap set of parameters. The other functions answer common questions.
"""

from gradlab._analysis.graph import ops
from gradlab._analysis.graph.cuts import SILENT_CUTS, behind, blocking_cuts, cuts_feeding, cuts_of
from gradlab._analysis.graph.linear_form import LinearForm, linear_form_of, size
from gradlab._analysis.graph.param_set import ParamSet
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
    users_in,
    walk,
)

__all__ = [
    "SILENT_CUTS",
    "LinearForm",
    "ParamSet",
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
    "linear_form_of",
    "operand_params",
    "ops",
    "params_among",
    "params_behind",
    "size",
    "tensor_name",
    "upstream",
    "users_in",
    "walk",
]
