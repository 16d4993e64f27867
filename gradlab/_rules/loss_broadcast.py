import math
from collections.abc import Iterator

from gradlab._analysis.graph import graph_of, params_behind
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._trace.events import Backward
from gradlab._trace.model import Broadcast, NodeId

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "minimum", "maximum", "min", "max"}
_ELEMENTWISE_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"}
_TOTALS = {"sum", "mean", "nanmean", "norm", "linalg_norm", "linalg_vector_norm"}
_ADDITIVE = {"add", "radd", "sub", "rsub", "neg", "clone", "contiguous", "float", "double", "to"}
_POLYNOMIAL = _ADDITIVE | {"mul", "rmul", "div", "truediv", "pow", "square"}
_BY_ROW = {"softmax", "log_softmax", "triu", "tril", "cumsum", "sort", "fill_diagonal"}


def check(run: DescribedRun) -> Iterator[Finding]:
    summing = ((key, node.broadcasts) for key, node in run.record.nodes.items() if node.broadcasts)
    totals = {key: crossed for key, made in summing if (crossed := _accident_among(made))}
    if not totals:
        return
    first: dict[object, tuple[Backward, NodeId]] = {}
    for backward in run.backwards:
        for key in sorted(totals.keys() & graph_of(run.record, backward)):
            first.setdefault(run.line(totals[key].site), (backward, key))
    yield from (_finding(run, backward, key, totals[key]) for backward, key in first.values())


def _accident_among(broadcasts: tuple[Broadcast, ...]) -> Broadcast | None:
    """The first that nobody meant, unless it was combined with a table that somebody did."""
    accidents = [b for b in broadcasts if _crosses_items(b) and not _is_table(b)]
    tables = {b.result for b in broadcasts if b not in accidents and not b.op.endswith("_loss")}
    return next((a for a in accidents if a.result not in tables and not _same_mean(a)), None)


def _crosses_items(call: Broadcast) -> bool:
    """Whether it pairs every item of one list with every item of another of the same length."""
    left, right = call.left, call.right
    same_items = [n for n in left if n != 1] == [n for n in right if n != 1]
    crossed = same_items and math.prod(call.result) > math.prod(left)
    if call.op in _ELEMENTWISE_LOSSES:
        # With as many items as outputs, one label an item is read as one label an output.
        return crossed or (len(right) == 1 and right[0] > 1 and left == right * 2)
    return call.op in _ARITHMETIC and crossed and len(left) != len(right)


def _is_table(call: Broadcast) -> bool:
    """Whether the pairs are wanted: by how they were made, or by what was done with them."""
    of_predictions = call.axis_added and (call.one_source or call.both_trained)
    only_summed = (_TOTALS | _ELEMENTWISE_LOSSES).issuperset(call.reduced_by)
    by_row = not only_summed or not _BY_ROW.isdisjoint(call.mapped_by)
    return (of_predictions and call.op in _ARITHMETIC) or by_row or call.met_table


def _same_mean(call: Broadcast) -> bool:
    """Whether it is a sum that is only averaged: mean(a + b) is the same however they pair up."""
    return _ADDITIVE.issuperset((call.op, *call.mapped_by)) and set(call.reduced_by) == {"mean"}


def _may_compare_distributions(call: Broadcast) -> bool:
    """Whether an axis was added for a kernel over all pairs, as in an energy distance.

    The total of a polynomial follows from the totals of the two lists, and needs no pairs.
    """
    is_kernel = not _POLYNOMIAL.issuperset((call.op, *call.mapped_by))
    return call.op in _ARITHMETIC and call.axis_added and is_kernel


def _finding(run: DescribedRun, backward: Backward, total: NodeId, crossed: Broadcast) -> Finding:
    by_column = crossed.result == crossed.left
    return Finding(
        severity="note" if _may_compare_distributions(crossed) else "warning",
        message=f"shapes {crossed.left} and {crossed.right} broadcast to {crossed.result} on the"
        f" way to {run.loss(backward)}",
        help="give both the same shape first, with `squeeze`, `unsqueeze` or `view_as`",
        site=crossed.site,
        label="matches targets with columns, not with rows"
        if by_column
        else "pairs every item with every other item",
        related=related((backward.site, "trains on the mismatched pairs")),
        params=tuple(sorted(params_behind(run.record, [total]))),
        evidence=(f"the result of `{crossed.op}` is reduced to one number as it is",),
        step=backward.step,
    )


RULE = Rule(
    name="loss-broadcast",
    summary="shapes broadcast by accident on the way to a loss",
    severity="warning",
    cause="""\
A column of shape (N, 1) and a vector of shape (N,) do not line up item by item: they broadcast \
to (N, N). The mean hides the shape, and the loss now compares each prediction with every target. \
The model learns the batch's average.""",
    wrong_fixes=(
        "Silencing PyTorch's size warning.",
        "A bare `squeeze()`. On a batch of one it removes the batch axis too: name the axis.",
    ),
    quiet_on="Pairwise tables made on purpose: a tensor crossed with itself or with another "
    "prediction, or a result that is indexed, reduced by row or combined with a true table. Also a "
    "sum or a difference that is only scaled and averaged, whose mean is right. Where an axis was "
    "added and the pairs go through `abs`, `exp` or the like, they may compare two distributions: "
    "that is a note.",
    check=check,
    needs=("calls", "broadcasts"),
)
