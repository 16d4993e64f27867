import math
from collections.abc import Iterator

from gradlab._analysis.graph import graph_of, params_among, upstream
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._trace.model import Broadcast

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "minimum", "maximum", "min", "max"}
_ELEMENTWISE_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"}
_TOTALS = {"sum", "mean", "nanmean", "norm", "linalg_norm", "linalg_vector_norm"}
_ADDITIVE = {"add", "radd", "sub", "rsub", "neg", "clone", "contiguous", "float", "double", "to"}
_BY_ROW = {"softmax", "log_softmax", "triu", "tril", "cumsum", "sort", "fill_diagonal"}


def check(run: DescribedRun) -> Iterator[Finding]:
    record = run.record
    totals = {
        key: crossed
        for key, node in record.nodes.items()
        if (crossed := _accident_among(run, node.broadcasts))
    }
    reported = set()
    for backward in run.backwards if totals else ():
        for total in sorted(key for key in graph_of(record, backward) if key in totals):
            crossed = totals[total]
            if run.line(crossed.site) in reported:
                continue
            reported.add(run.line(crossed.site))
            by_column = crossed.result == crossed.left
            yield Finding(
                message=f"shapes {crossed.left} and {crossed.right} broadcast to {crossed.result}"
                f" on the way to {run.loss(backward)}",
                help="give both the same shape first, with `squeeze`, `unsqueeze` or `view_as`",
                site=crossed.site,
                label="matches targets with columns, not with rows"
                if by_column
                else "pairs every item with every other item",
                related=related((backward.site, "trains on the mismatched pairs")),
                params=tuple(sorted(params_among(record, upstream(record, [total])))),
                evidence=(f"the result of `{crossed.op}` is reduced to one number as it is",),
                step=backward.step,
            )


def _accident_among(run: DescribedRun, broadcasts: tuple[Broadcast, ...]) -> Broadcast | None:
    """The first that nobody meant, unless it was combined with a table that somebody did."""
    accidents = [b for b in broadcasts if _is_accident(run, b) and not _used_as_table(b)]
    tables = {b.result for b in broadcasts if b not in accidents and not b.op.endswith("_loss")}
    return next((a for a in accidents if a.result not in tables and not _same_mean(a)), None)


def _same_mean(call: Broadcast) -> bool:
    """Whether it is a sum that is only averaged: mean(a + b) is the same however they pair up."""
    return _ADDITIVE.issuperset((call.op, *call.mapped_by)) and set(call.reduced_by) == {"mean"}


def _is_accident(run: DescribedRun, call: Broadcast) -> bool:
    """Whether it crosses two lists of the same items, and no axis was added for that purpose."""
    left, right = call.left, call.right
    same_items = [n for n in left if n != 1] == [n for n in right if n != 1]
    crossed = same_items and math.prod(call.result) > math.prod(left)
    if call.op in _ELEMENTWISE_LOSSES:
        # With as many items as outputs, one label an item is read as one label an output.
        return crossed or (len(right) == 1 and right[0] > 1 and left == right * 2)
    same_line = run.line(call.axis_added_at) in (None, run.line(call.site))
    meant = call.axis_added and (call.one_source or call.both_trained or same_line)
    return call.op in _ARITHMETIC and crossed and len(left) != len(right) and not meant


def _used_as_table(call: Broadcast) -> bool:
    """Whether the result was indexed, treated row by row, or met a true table of pairs."""
    only_summed = (_TOTALS | _ELEMENTWISE_LOSSES).issuperset(call.reduced_by)
    return call.met_table or not only_summed or not _BY_ROW.isdisjoint(call.mapped_by)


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
    quiet_on="Pairwise tables made on purpose: an axis added on the same line, a tensor crossed "
    "with itself, or a result that is indexed, reduced by row or combined with a true table. "
    "Also a sum or a difference that is only scaled and averaged, whose mean is right.",
    check=check,
    needs=("calls", "broadcasts"),
)
