from collections.abc import Iterator

from gradlab._analysis.graph import params_among, upstream
from gradlab._rules import DescribedRun, Finding, Rule, related


def check(run: DescribedRun) -> Iterator[Finding]:
    record = run.record
    totals = {
        key for key, node in record.nodes.items() if node.broadcast and node.shape in ((), (1,))
    }
    reported = set()
    for backward in run.backwards if totals else ():
        for total in sorted(totals & upstream(record, backward.roots)):
            crossed = record.nodes[total].broadcast
            if crossed is None or run.line(crossed.site) in reported:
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
    "with itself, or a result that is indexed, reduced by row or combined with a true table.",
    check=check,
    needs_calls=True,
)
