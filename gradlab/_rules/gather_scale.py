import math
from collections.abc import Iterator

from gradlab._analysis.graph import cuts_feeding, params_among, upstream
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._rules.shared.flow import graph_inputs
from gradlab._trace.events import Backward, Edit
from gradlab._trace.model import NodeId

_JOINS = ("Cat", "Stack")


def check(run: DescribedRun) -> Iterator[Finding]:
    if run.record.world_size < 2 or run.events(Edit):  # an edit may make up for it
        return
    passes = {(b.site, b.graph_size): b for b in reversed(run.backwards) if b.roots}
    found = (finding for backward in passes.values() for finding in _judge(run, backward))
    yield from {run.line(finding.site): finding for finding in found}.values()


def _judge(run: DescribedRun, backward: Backward) -> Iterator[Finding]:
    record, nodes, ranks = run.record, run.record.nodes, run.record.world_size
    joins = {
        key: site
        for key in sorted(upstream(record, backward.roots))
        if nodes[key].op.startswith(_JOINS)
        for source in (*nodes[key].inputs, *cuts_feeding(record, [key]))
        if nodes[source].kind != "op"
        and (site := nodes[source].site) in record.observations.gathers
    }
    params = params_among(record, upstream(record, joins))
    averaged = {param for param in params if record.params[param].wrapped}
    after = _after(run, backward, set(joins))
    # With a loss over this rank's own rows, the error is more than a factor.
    if not averaged or not params.isdisjoint(params_among(record, after)):
        return
    if any(wrapper.hook is not None for wrapper in backward.wrappers):
        return
    factors = (
        weight / ((backward.scale or 1) if key in backward.roots else 1)
        for key in after
        if nodes[key].op.startswith(("Mul", "Div")) and nodes[key].shape == ()
        for weight in nodes[key].weights or ()
    )
    if any(math.isclose(factor, ranks) for factor in factors):
        return
    join, gather = next(iter(joins.items()))
    yield Finding(
        severity="note",
        message=f"the gradient of {run.names(averaged)} is {ranks} times too small",
        help="multiply the loss by `dist.get_world_size()`, or gather with"
        " `torch.distributed.nn.all_gather`",
        site=gather,
        label="gathers the other ranks' rows without a graph",
        related=related(
            (nodes[join].site, "only this rank's rows have one"),
            (backward.site, f"DDP then averages the {ranks} parts, which should be added"),
        ),
        params=tuple(sorted(averaged)),
        evidence=(f"{run.loss(backward)} reaches them only through the gathered batch",),
        step=backward.step,
    )


def _after(run: DescribedRun, backward: Backward, joins: set[NodeId]) -> set[NodeId]:
    """What the gradient reaches without passing through one of the joins."""
    found, pending = set(backward.roots), list(backward.roots)
    while pending:
        new = set(graph_inputs(run.record, run.record.nodes[pending.pop()])) - found - joins
        found |= new
        pending += new
    return found


RULE = Rule(
    name="gather-scale",
    summary="a loss over gathered features has a gradient too small by the number of ranks",
    severity="note",
    cause="""\
`dist.all_gather` gives tensors with no graph, so contrastive losses put this rank's own features \
back in their place. Every rank then computes the whole batch's loss, and the gradient of its own \
rows only. Those parts add up to the whole gradient, but DDP averages them.

Adam hardly notices a constant factor. SGD, a clipping limit, and the balance with other losses or \
with a learned temperature do.""",
    wrong_fixes=("Retuning the learning rate. It is then wrong for every other number of ranks.",),
    quiet_on="A loss that is multiplied by the number of ranks, gradients that your code or a "
    "communication hook rescales, and a loss that also uses this rank's rows directly. A gather "
    "inside a custom Function, or into a tensor that is then written to, is not judged.",
    check=check,
    needs=("calls",),
    consequence_of=("graph-cut",),
)
