import math
from collections.abc import Iterable, Iterator

from gradlab._analysis.graph import (
    cuts_feeding,
    graph_inputs,
    graph_of,
    ops,
    params_among,
    params_behind,
    walk,
)
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._trace.events import Backward, Edit
from gradlab._trace.model import NodeId


def check(run: DescribedRun) -> Iterator[Finding]:
    may_be_rescaled_by_hand = bool(run.events(Edit))
    if run.record.world_size < 2 or may_be_rescaled_by_hand:
        return
    passes = {(b.site, b.graph_size): b for b in reversed(run.backwards) if b.roots}
    yield from run.one_per_line(_judge(run, backward) for backward in passes.values())


def _judge(run: DescribedRun, backward: Backward) -> Finding | None:
    record, nodes, ranks = run.record, run.record.nodes, run.record.world_size
    joins = {
        key: site
        for key in sorted(graph_of(record, backward))
        if ops.kind(nodes[key]) in ops.JOINS
        for source in (*nodes[key].inputs, *cuts_feeding(record, [key]))
        if nodes[source].kind != "op"
        and (site := nodes[source].site) in record.observations.gathers
    }
    params = params_behind(record, joins)
    averaged = {param for param in params if record.params[param].wrapped}
    # What the gradient reaches without passing through one of the joins.
    after = walk(backward.roots, lambda key: set(graph_inputs(record, key)) - joins.keys())
    # With a loss over this rank's own rows, the error is more than a factor.
    uses_own_rows = not params.isdisjoint(params_among(record, after))
    if not averaged or uses_own_rows or _is_made_up_for(run, backward, after):
        return None
    join, gather = next(iter(joins.items()))
    return Finding(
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


def _is_made_up_for(run: DescribedRun, backward: Backward, after: Iterable[NodeId]) -> bool:
    """Whether a communication hook may rescale it, or a node multiplies by the number of ranks."""
    nodes = run.record.nodes
    factors = (
        weight / ((backward.scale or 1) if key in backward.roots else 1)
        for key in after
        if ops.kind(nodes[key]) in ("Mul", "Div") and nodes[key].shape == ()
        for weight in nodes[key].weights or ()
    )
    hooked = any(wrapper.hook is not None for wrapper in backward.wrappers)
    return hooked or any(math.isclose(factor, run.record.world_size) for factor in factors)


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
    needs=("calls", "ranks"),
    consequence_of=("graph-cut",),
)
