"""zero-gradient: finds the operation at which a gradient turns into zeros."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from gradlab._analysis.coverage import how_to_trace
from gradlab._analysis.evidence import wording
from gradlab._analysis.graph import downstream, first_inputs, graph_of, ops, params_among, walk
from gradlab._rules import DescribedRun, Finding, NotChecked, Rule
from gradlab._rules.shared.blocked_terms import blocked_finding, blocked_terms
from gradlab._rules.zero_gradient.reasons import LABEL, advice, explain
from gradlab._support.wording import counted
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId, ParamId

_STEPS_FROM_START = 4  # of nothing but zeros, for a parameter that never had anything else
_STEPS_AFTER_LEARNING = 16  # the same for a model that did learn
_ACTIVATIONS = ops.RECTIFIERS | ops.SATURATING | {"Hardtanh"}
_MULTIPLYING = ops.PRODUCTS | {"Mul", "Div", "Dot", "Addcmul", "Baddbmm"}
_RECENT_STEPS = 2  # if a layer's zeros ended this recently, the next layer's may yet end


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    for term in blocked_terms(run, by="op"):
        yield blocked_finding(run, term, LABEL, advice(run.record.nodes[term.stop]))
    fed = run.stepped & run.passes.keys() & run.history.keys()
    zero = {param for param in fed - run.nonzero if 0 not in run.record.params[param].shape}
    if not zero:
        yield from [*_died(run)] or _layer_died(run)
        return
    # The term that would have moved them is cut, which is graph-cut's to report.
    cut = (term.behind for term in blocked_terms(run, by="cut") if term.severity != "note")
    if not (zero := zero.difference(*cut)):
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
    groups: dict[object, tuple[Backward, NodeId, set[ParamId]]] = {}
    for backward in run.backwards:
        for node, params in _blockers(run, backward, latest[backward.id]):
            line = run.line(run.record.nodes[node].site)
            groups.setdefault(line, (backward, node, set()))[2].update(params)
    for backward, node, params in groups.values():
        yield _finding(run, backward, node, params)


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
            yield _finding(run, traced, node, params, since=dead[-1].step)


def _layer_died(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    """Most of a model did learn, and now gets only zeros, from an activation inside it.

    The biases after it go on learning. A head or a hinge that is done with its work is neither.
    """
    since = {p: step for p in run.stepped if (step := _only_zeros_since(run, p)) is not None}
    fed_zeros = (b for b in reversed(run.backwards) if b.roots and since.keys() & b.reached)
    if (traced := next(fed_zeros, None)) is None:
        return
    record, trained = run.record, run.stepped.intersection(traced.reached)
    dead = {param for param in trained if since.get(param, math.inf) <= traced.step}
    sizes = {param: math.prod(record.params[param].shape) for param in trained}
    # Zeros that a traced pass has shown were judged there, even if they then came and went.
    later = {p for p in trained & since.keys() if not _gave_zeros(traced, p)}
    if 2 * sum(sizes[param] for param in later) > sum(sizes.values()):
        step = max(since[param] for param in later)
        reason = f"{run.names(later)} gets only zeros from step {step} on, which was not traced"
        yield NotChecked(RULE.name, f"{reason}; {how_to_trace(step)}")
    silenced: dict[object, tuple[NodeId, set[ParamId]]] = {}
    for node, params in _blockers(run, traced, dead):
        if ops.kind(record.nodes[node]) in _ACTIVATIONS:
            silenced.setdefault(record.nodes[node].site, (node, set()))[1].update(params)
    for node, params in silenced.values():
        if 2 * sum(sizes[param] for param in params) > sum(sizes.values()):
            after = downstream(record, graph_of(record, traced), [node])
            if any(ops.kind(record.nodes[key]) in ops.PRODUCTS for key in after):
                yield _finding(run, traced, node, params, max(since[param] for param in params))
                return


def _gave_zeros(backward: Backward, param: ParamId) -> bool:
    stats = backward.grads.get(param)  # None if it left the gradient as it was
    return stats is None or stats.zero


def _only_zeros_since(run: DescribedRun, param: ParamId) -> int | None:
    """The step from which it has had nothing else, if that was long enough ago."""
    passes = run.passes.get(param, [])[::-1]
    last = [*itertools.takewhile(lambda backward: _gave_zeros(backward, param), passes)]
    steps = sorted({backward.step for backward in last})
    if len(steps) < _STEPS_AFTER_LEARNING:
        return None
    # Only a parameter's first few recoveries are sure to be kept, and the last steps.
    flickers = any(_gave_zeros(backward, param) for backward in passes[len(last) :])
    return steps[-_STEPS_AFTER_LEARNING if flickers else 0]


def _blockers(
    run: DescribedRun, backward: Backward, zero: set[ParamId]
) -> list[tuple[NodeId, set[ParamId]]]:
    """The nodes that received some gradient and sent these parameters none."""
    if not zero:
        return []
    record, nodes = run.record, run.record.nodes
    zero_edges = set(backward.zero_edges)

    def fed_inputs(key: NodeId) -> list[NodeId]:
        inputs = nodes[key].inputs if nodes[key].kind == "op" else ()
        return [source for source in inputs if (key, source) not in zero_edges]

    fed = walk(backward.roots, through=fed_inputs)
    # Gradients that cancel, like a critic's bias over real and fake, come by live edges.
    blocked = run.sources.empty | (zero - params_among(record, fed))
    paths, weights = [], []
    for key, source in sorted(zero_edges, reverse=True):
        if key not in fed or source in fed:
            continue
        if not (params := set(run.sources.reached(source) & blocked)):
            continue
        operand = first_inputs(record, source, past=lambda node: ops.kind(node) == "T")[-1]
        if nodes[operand].kind != "leaf":
            paths.append((key, params))
        elif not (_is_bias(run, key, source) and fed_inputs(key)):
            weights.append((key, params))
    paths = _at_their_causes(run, backward, paths)
    # A weight whose input is zero follows from whatever silenced the layer before it.
    return paths + [(paths[-1][0] if paths else key, params) for key, params in weights]


def _at_their_causes(
    run: DescribedRun, backward: Backward, blockers: list[tuple[NodeId, set[ParamId]]]
) -> list[tuple[NodeId, set[ParamId]]]:
    """Put the zeros of a product down to the earlier blocker that its other factor came from.

    A dead ReLU gives zeros forward too, and so silences all that its result is multiplied with.
    """
    if len(keys := {key for key, _ in blockers}) < 2:
        return blockers
    nodes, zero_edges = run.record.nodes, set(backward.zero_edges)
    nearest: dict[NodeId, NodeId] = {}  # the last cause that each node was computed from
    for key in sorted(downstream(run.record, graph_of(run.record, backward), keys)):
        fed = (source for source in nodes[key].inputs if (key, source) not in zero_edges)
        earlier = [nearest[source] for source in fed if source in nearest]
        if key in keys and not (earlier and ops.kind(nodes[key]) in _MULTIPLYING):
            nearest[key] = key
        elif earlier:
            nearest[key] = max(earlier)
    return sorted(((nearest[key], params) for key, params in blockers), key=lambda b: -b[0])


def _is_bias(run: DescribedRun, consumer: NodeId, leaf: NodeId) -> bool:
    adds = ops.kind(run.record.nodes[consumer]) in ops.BIASED
    return adds and len(run.record.nodes[leaf].shape or ()) == 1


@wording
def _finding(
    run: DescribedRun, backward: Backward, key: NodeId, params: set[ParamId], since: int = 0
) -> Finding:
    reason = explain(run, backward, key, params)
    when = f"from step {since} on" if since else f"in {counted(run.record.steps, 'step')}"
    zeros = f"`.grad` of {run.counted(params)} is all zero {when}"
    return replace(
        reason, params=tuple(sorted(params)), evidence=(zeros, *reason.evidence), step=since
    )


RULE = Rule(
    name="zero-gradient",
    summary="gradient arrives, but is always zero",
    severity="warning",
    cause="""\
The graph is whole, and one operation on it has a derivative of exactly zero: rounding, a sign, a \
softmax over a single entry, a clamp that always binds, a dead ReLU, a loss whose labels are all \
masked, or a product with an all-zero factor that cannot move either. `.grad` is a tensor rather \
than None, so a quick look finds nothing wrong. Each term is judged by itself: a random draw \
such as `torch.normal` stops the reconstruction's gradient even while a KL term still trains the \
encoder.""",
    wrong_fixes=("A higher learning rate. Any multiple of zero is zero.",),
    quiet_on="Zeros that end, as behind one zero-initialized layer, and gradients that cancel. A "
    "factor that is the single number zero, as in `0 * loss` or a weight set to 0, is only a note. "
    "So is a branch for which no sample was selected while the rest learns, such as a detector's "
    "level with no objects. Zeros that begin later are reported after 16 steps, if the whole loss "
    "gives nothing else, or an activation silences most of the weights. A term whose path through "
    "`torch.normal` or the like is dead is missed if it reaches all the same parameters another "
    "way. For tiny gradients see vanishing-gradient.",
    check=check,
    needs=("order", "gradients", "edge_gradients", "calls"),
    consequence_of=("non-finite", "not-optimized", "gradient-discarded"),
)
