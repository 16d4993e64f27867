"""Says why an operation passes on only zeros, as far as the record shows."""

import math
from collections.abc import Collection

from msgspec.structs import replace

from gradlab._analysis.graph import downstream, graph_of, operand_params, ops
from gradlab._rules import DescribedRun, Finding, related
from gradlab._trace.events import Backward
from gradlab._trace.model import Node, NodeId, ParamId

LABEL = "receives gradient, and passes on only zeros"
_SATURATED = "every value is saturated: rescale the input, or widen the range"
_ADVICE: dict[Collection[str], str] = {
    ops.ROUNDINGS: "pass the gradient straight through, as in"
    " `x + (x.round() - x).detach()`, or use a smooth function",
    ("NllLoss", "NllLoss2D"): "check how the labels are masked, and the weights of their classes",
    ops.RECTIFIERS: "every unit is inactive: check the initialization and the learning"
    " rate, or use a leaky activation",
    (*ops.CLAMPS, *ops.SATURATING, "Hardtanh"): _SATURATED,
    ("Softmax", "LogSoftmax"): "its output does not respond to its input: check the scale of the"
    " logits, and any mask on them",
    ops.PRODUCTS: "a factor of this product is zero and stays so. If it is a weight, let it learn,"
    " and initialize at most one of the factors with zeros; if it is the data, check that",
    ("Normal",): "a random draw has no slope: write `mean + std * torch.randn_like(mean)`, or use"
    " `Normal(mean, std).rsample()`",
    ("Bernoulli", "Poisson"): "a random draw has no slope: use a relaxed distribution's"
    " `rsample()`, or put the draw's `log_prob` in the loss",
    ("Mul",): "the other factor is always zero: check the mask or the weight",
    ops.JOINS: "only the other parts of its result affect the loss: check the slices, masks and"
    " weights that come after it",
    ops.SELECTIONS: "it never selects these values: check the mask or the index",
}
_OVER_AN_AXIS_OF_ONE = {
    "LogSoftmax": "over an axis of size one it is constant: check `dim`; for one output, use"
    " `binary_cross_entropy_with_logits`",
    "Softmax": "check `dim`: over an axis of size one, softmax is constant",
}


def explain(run: DescribedRun, backward: Backward, key: NodeId, params: set[ParamId]) -> Finding:
    """The finding for a node that sends these parameters zeros, without the facts all share."""
    record, node = run.record, run.record.nodes[key]
    graph = graph_of(record, backward)
    finding = Finding(
        # A factor that is the number zero keeps a branch in the graph, or switches it off.
        severity="note" if 0 in (node.weights or ()) else "warning",
        message=f"`{(node.call or node.op).strip('_')}` turns the gradient of {run.names(params)}"
        " into zeros",
        help=advice(node),
        site=node.site,
        label=LABEL,
    )
    later = [record.nodes[other] for other in sorted(downstream(record, graph, [key]))]
    # One call can make several nodes, of which only the last knows its arguments.
    if loss := next((n for n in later if n.site == node.site and n.ignored_labels), None):
        return _all_ignored(run, finding, loss, params)
    others_learn = any(
        stats is not None and not stats.zero and param in run.stepped
        for param, stats in backward.grads.items()
    )
    if others_learn and (selection := _selection(backward, key, later)):
        return Finding(
            severity="note",
            message=f"no sample is selected for {run.names(params)}, so it gets only zeros",
            help="nothing is wrong if this data has none for it; otherwise check how samples are"
            " assigned",
            site=selection.site,
            label="is given no samples" if _is_empty(selection) else "selects among the samples",
            related=related((node.site if node is not selection else None, finding.label)),
        )
    if ops.kind(node) in (*ops.PRODUCTS, "Mul"):
        return _with_factors(run, finding, operand_params(record, key), params)
    return finding


def advice(node: Node) -> str:
    """What to do about an operation that passes on only zeros."""
    if _is_empty(node):
        return "it works on an empty selection: check the mask or the index"
    if 1 in (node.shape or ()) and ops.kind(node) in _OVER_AN_AXIS_OF_ONE:
        return _OVER_AN_AXIS_OF_ONE[ops.kind(node)]
    found = (text for kinds, text in _ADVICE.items() if ops.kind(node) in kinds)
    return next(
        found, "its derivative is zero for these inputs: check them, or use another function"
    )


def _is_empty(node: Node) -> bool:
    return 0 in (node.shape or ())


def _all_ignored(run: DescribedRun, finding: Finding, loss: Node, params: set[ParamId]) -> Finding:
    assert loss.ignored_labels is not None
    index, source = loss.ignored_labels
    elsewhere = source is not None and run.line(source) != run.line(loss.site)
    return replace(
        finding,
        message=f"every label is masked, so the gradient of {run.names(params)} is all zeros",
        help="check how the labels are masked, padded and truncated: some must be left",
        site=source if elsewhere else loss.site,
        label=f"gives labels that are all {index}" if elsewhere else f"every label is {index}",
        related=related((loss.site if elsewhere else None, "the loss ignores them all")),
        evidence=(f"`{loss.call}` got no label but its `ignore_index`, {index}",),
    )


def _selection(backward: Backward, key: NodeId, later: list[Node]) -> Node | None:
    """Where the data chose samples, and none of this branch's. `later` starts with the node."""
    node = later[0]
    if _is_empty(node):
        return node
    if all((key, source) in backward.zero_edges for source in node.inputs):
        return None
    if ops.kind(node) == "Where":
        return node
    selections = (n for n in later if ops.kind(n) in ops.SELECTIONS or _is_masking(n))
    return next(selections, None) if ops.kind(node) in ops.JOINS else None


def _is_masking(node: Node) -> bool:
    """Whether it is a product with a tensor that needs no gradient."""
    return ops.kind(node) == "Mul" and all(map(math.isnan, node.weights or (0,)))


def _with_factors(
    run: DescribedRun, finding: Finding, factors: set[ParamId], params: set[ParamId]
) -> Finding:
    """A zero factor that does get gradients would end the zeros, if only it moved."""
    record = run.record
    moved = {param for step in run.updates for param in step.moved}
    stuck = {
        p
        for p in factors - params - moved
        if any(not stats.zero for _, stats in run.history.get(p, ()))
    }
    infos = [record.params[param] for param in sorted(factors | params)]
    starts = [
        (info.initialized, "initialized here")
        for info in infos
        if run.line(info.initialized) != run.line(info.created)
    ]
    finding = replace(finding, related=related(*starts)[:2], hinges_on=tuple(sorted(stuck)))
    steps = [step for step in run.updates if step.measured and stuck.intersection(step.params)]
    if not steps or not all(stuck.intersection(step.paused) for step in steps):
        return finding
    names, optimizer = run.names(stuck.intersection(steps[0].paused)), steps[0].optimizer
    built = None if optimizer is None else record.optimizers[optimizer].created
    return replace(
        finding,
        message=f"{names} has a learning rate of 0, and passes only zeros to {run.names(params)}",
        help=f"give {names} a rate above 0, here and in any scheduler",
        site=steps[0].site if built is None else built,
        label=f"never moves {names}",
        related=related((finding.site, finding.label)),
    )
