from collections import defaultdict
from collections.abc import Iterator

from gradlab._analysis.graph import params_among, upstream
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._rules.shared.blocked_terms import blocked_finding, blocked_terms
from gradlab._trace.events import Backward
from gradlab._trace.model import Node, NodeId, ParamId
from gradlab._wording import counted

_STEPS_FROM_START = 4  # of nothing but zeros, for a parameter that never had anything else
_STEPS_AFTER_LEARNING = 16  # the same for a model that did learn
_RECENT_STEPS = 2  # if a layer's zeros ended this recently, the next layer's may yet end
_LABEL = "receives gradient, and passes on only zeros"
_ADVICE = {
    ("Round", "Floor", "Ceil", "Sign", "Trunc"): "pass the gradient straight through, as in"
    " `x + (x.round() - x).detach()`, or use a smooth function",
    ("LogSoftmax",): "over an axis of size one it is constant: check `dim`; for one output, use"
    " `binary_cross_entropy_with_logits`",
    ("NllLoss",): "every label is the ignored index: check how the labels are masked",
    ("Softmax",): "check `dim`: over an axis of size one, softmax is constant",
    ("Relu", "Threshold"): "every unit is inactive: check the initialization and the learning"
    " rate, or use a leaky activation",
    ("Clamp", "Hardtanh", "Sigmoid", "Tanh"): "every value is saturated: rescale the input, or"
    " widen the range",
    ("Mm", "Addmm", "Bmm", "Convolution"): "a factor of this product is all zero and cannot"
    " move: initialize at most one of the factors with zeros",
    ("Normal",): "a random draw has no slope: write `mean + std * torch.randn_like(mean)`, or use"
    " `Normal(mean, std).rsample()`",
    ("Bernoulli", "Poisson"): "a random draw has no slope: use a relaxed distribution's"
    " `rsample()`, or put the draw's `log_prob` in the loss",
    ("MulBackward",): "the other factor is always zero: check the mask or the weight",
}


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    for term in blocked_terms(run, by="op"):
        yield blocked_finding(run, term, _LABEL, _advice(run.record.nodes[term.stop]))
    zero = {
        p
        for p in run.stepped & run.passes.keys() & run.history.keys()
        if all(stats.zero for _, stats in run.history[p]) and 0 not in run.record.params[p].shape
    }
    if not zero:
        yield from _died(run)
        return
    # Zero-initialized layers get their first gradients in turn, a step each.
    first_nonzero = [next((n for n, s in grads if not s.zero), 0) for grads in run.history.values()]
    lasting = {p for p in zero if len({b.step for b in run.passes[p]}) >= _STEPS_FROM_START}
    if not lasting or max(first_nonzero) >= run.record.steps - _RECENT_STEPS:
        yield NotChecked(RULE.name, f"{run.names(zero)} has had only zeros, but for too few steps")
        return
    latest = defaultdict(set)
    for param in lasting:
        traced = [backward for backward in run.passes[param] if backward.roots]
        if traced:
            latest[traced[-1].id].add(param)
    groups: dict[object, tuple[NodeId, set[ParamId]]] = {}
    for backward in run.backwards:
        for node, params in _blockers(run, backward, latest[backward.id]):
            line = run.line(run.record.nodes[node].site)
            groups.setdefault(line, (node, set()))[1].update(params)
    for node, params in groups.values():
        yield _finding(run, node, params)


def _died(run: DescribedRun) -> Iterator[Finding]:
    """A model that did learn, and now gets only zeros although its loss is not zero."""
    dead = []
    for backward in reversed(run.backwards):
        zeros = [stats is not None and stats.zero for stats in backward.grads.values()]
        if not (backward.value and zeros and all(zeros)):
            break
        dead.append(backward)
    traced = next((backward for backward in dead if backward.roots), None)
    if traced is not None and len({backward.step for backward in dead}) >= _STEPS_AFTER_LEARNING:
        params = run.stepped.intersection(traced.reached)
        for node, _ in _blockers(run, traced, params)[:1]:
            yield _finding(run, node, params, since=dead[-1].step)


def _blockers(
    run: DescribedRun, backward: Backward, zero: set[ParamId]
) -> list[tuple[NodeId, set[ParamId]]]:
    """The nodes that received some gradient and sent these parameters none."""
    if not zero:
        return []
    record, nodes = run.record, run.record.nodes
    zero_edges = set(backward.zero_edges)
    fed = set(backward.roots)
    for key in sorted(upstream(record, backward.roots), reverse=True):
        if key in fed:
            fed.update(i for i in nodes[key].inputs if (key, i) not in zero_edges)
    # Gradients that cancel, like a critic's bias over real and fake, come by live edges.
    zero = zero - params_among(record, fed)
    paths, weights = [], []
    for key, source in sorted(zero_edges, reverse=True):
        behind = upstream(record, [source]) if key in fed else set()
        params = params_among(record, behind) & zero
        if not params:
            continue
        own_weight = all(nodes[n].kind == "leaf" or nodes[n].op == "TBackward0" for n in behind)
        passes_some = any((key, i) not in zero_edges for i in nodes[key].inputs)
        if not own_weight:
            paths.append((key, params))
        elif not (passes_some and _is_bias(run, key, source)):
            weights.append((key, params))
    # A weight whose input is zero follows from whatever silenced the layer before it.
    return paths + [(paths[-1][0] if paths else key, params) for key, params in weights]


def _is_bias(run: DescribedRun, consumer: NodeId, leaf: NodeId) -> bool:
    adds = run.record.nodes[consumer].op.startswith(("Addmm", "Convolution", "Native"))
    return adds and len(run.record.nodes[leaf].shape or ()) == 1


def _finding(run: DescribedRun, key: NodeId, params: set[ParamId], since: int = 0) -> Finding:
    record = run.record
    node = record.nodes[key]
    operation = f"`{(node.call or node.op).strip('_')}`"
    starts = [(record.params[p].initialized, "initialized here") for p in sorted(params)]
    product = node.op.startswith(("Mm", "Addmm", "Bmm", "Convolution"))
    # A factor that is the number zero keeps a branch in the graph, or switches it off, on purpose.
    switched_off = 0 in (node.weights or ())
    return Finding(
        severity="note" if switched_off else "warning",
        message=f"{operation} turns the gradient of {run.names(params)} into zeros",
        help=_advice(node),
        site=node.site,
        label=_LABEL,
        related=related(*starts)[:2] if product else (),
        params=tuple(sorted(params)),
        evidence=(
            f"`.grad` of {run.counted(params)} is all zero"
            + (f" from step {since} on" if since else f" in {counted(record.steps, 'step')}"),
        ),
        step=since,
    )


def _advice(node: Node) -> str:
    fitting = (advice for kinds, advice in _ADVICE.items() if node.op.startswith(kinds))
    return next(fitting, "its derivative is zero for these inputs: use a smooth function")


RULE = Rule(
    name="zero-gradient",
    summary="gradient arrives, but is always zero",
    severity="warning",
    cause="""\
The graph is whole, and one operation on it has a derivative of exactly zero: rounding, a sign, a \
softmax over a single entry, a clamp that always binds, a dead ReLU, or a product with an all-zero \
factor that cannot move either. `.grad` is a tensor rather than None, so a quick look finds \
nothing wrong.""",
    wrong_fixes=("A higher learning rate. Any multiple of zero is zero.",),
    quiet_on="Zeros that end, as behind one zero-initialized layer, and gradients that cancel. A "
    "factor that is the single number zero, as in `0 * loss` or a weight set to 0, is only a note. "
    "For tiny gradients see vanishing-gradient.",
    check=check,
    needs=("gradients", "edge_gradients"),
    consequence_of=("non-finite", "not-optimized", "gradient-discarded"),
)
