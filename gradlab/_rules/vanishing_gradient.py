import math
from collections.abc import Iterator

from gradlab._analysis.evidence import wording
from gradlab._analysis.graph import computed_from, graph_of, ops
from gradlab._rules import DescribedRun, Finding, Rule
from gradlab._trace.events import Backward
from gradlab._trace.model import NodeId, ParamId

_RATIO = 1e-5


def check(run: DescribedRun) -> Iterator[Finding]:
    passes = [backward for backward in run.backwards if backward.reached]
    if not passes:
        return
    # At both ends of the run, since a layer behind a small gate starts faint and recovers.
    first, last = (_layer_sizes(run, backward) for backward in (passes[0], passes[-1]))
    limits = [(sizes, _RATIO * max(sizes.values(), default=0)) for sizes in (first, last)]
    faint = [p for p in first if all(0 < sizes.get(p, 0) < limit for sizes, limit in limits)]
    if faint:
        faint = _in_order_of_use(run, faint)
        strongest = max(first, key=first.__getitem__)
        created = run.record.params[faint[0]].created
        yield Finding(
            severity="note",
            message=f"almost no gradient is left when it reaches {run.names(faint)}",
            help=_advice(run, passes[0], set(faint)),
            site=passes[0].site if created is None else created,
            params=tuple(faint),
            evidence=(
                f"{first[faint[0]]:.1e} an element there, against {first[strongest]:.1e} in"
                f" {run.names([strongest])}",
            ),
        )


@wording
def _advice(run: DescribedRun, backward: Backward, faint: set[ParamId]) -> str:
    """Only remedies that the graph between these layers and the loss does not have already."""
    record = run.record
    graph = graph_of(record, run.with_graph(backward))
    after = computed_from(record, graph, faint)
    operations = {ops.kind(record.nodes[key]) for key in after}
    advice = ["check for weights, gates or factors near zero between there and the loss"]
    if operations & ops.SATURATING:
        advice.append("use activations that do not saturate")
    if after and "calls" not in record.missed and not any(_is_skip(run, key) for key in after):
        other = "" if operations & ops.NORMALIZATIONS else " or normalization"
        advice.append(f"add residual connections{other}")
    return "; or ".join(advice)


def _is_skip(run: DescribedRun, key: NodeId) -> bool:
    """Whether it adds two tensors of one shape that have a common source."""
    record, node = run.record, run.record.nodes[key]
    parts = [source for source in node.inputs if record.nodes[source].shape == node.shape]
    if not (ops.kind(node) == "Add" and node.shape and len(parts) == 2):
        return False
    return bool(run.sources.reached(parts[0]) & run.sources.reached(parts[1]))


def _layer_sizes(run: DescribedRun, backward: Backward) -> dict[ParamId, float]:
    """The root-mean-square gradient of each stepped weight matrix."""
    sizes, stepped = {}, run.stepped
    for param, stats in backward.grads.items():
        shape = run.record.params[param].shape
        if param in stepped and len(shape) > 1 and stats and 0 < stats.norm < math.inf:
            sizes[param] = stats.norm / math.sqrt(max(1, math.prod(shape)))
    return sizes


@wording
def _in_order_of_use(run: DescribedRun, params: list[ParamId]) -> list[ParamId]:
    first_use = {node.param: key for key, node in reversed(run.record.nodes.items())}
    return sorted(params, key=lambda param: first_use.get(param, 0))


RULE = Rule(
    name="vanishing-gradient",
    summary="some layers get 100,000 times less gradient than others",
    severity="note",
    cause="""\
Each layer multiplies the gradient by its own derivative. A long chain of factors below one, such \
as sigmoids or small weights, leaves the first layers almost nothing. In a residual \
branch, one scale near zero does the same to the layers before it, and may be meant.""",
    wrong_fixes=("A higher learning rate for all. The last layers diverge before the first move.",),
    quiet_on="Layers that start faint and recover.",
    check=check,
    needs=("order", "gradients"),
    consequence_of=("non-finite", "zero-gradient", "exploding-gradient"),
)
