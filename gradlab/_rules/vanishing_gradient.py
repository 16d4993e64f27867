import math
from collections.abc import Iterator

from gradlab._analysis.graph import upstream
from gradlab._rules import DescribedRun, Finding, Rule
from gradlab._rules.shared.flow import computed_from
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


def _advice(run: DescribedRun, backward: Backward, faint: set[ParamId]) -> str:
    """Only remedies that the graph between these layers and the loss does not have already."""
    record = run.record
    graph = upstream(record, run.with_graph(backward).roots)
    after = computed_from(record, graph, faint)
    operations = {record.nodes[key].op for key in after}
    advice = ["check for weights, gates or factors near zero between there and the loss"]
    if any(op.startswith(("Sigmoid", "Tanh")) for op in operations):
        advice.append("use activations that do not saturate")
    if after and "calls" not in record.missed and not any(_is_skip(run, key) for key in after):
        normalized = any("Norm" in op for op in operations)
        advice.append("add residual connections" + " or normalization" * (not normalized))
    return "; or ".join(advice)


def _is_skip(run: DescribedRun, key: NodeId) -> bool:
    """Whether it adds two tensors of one shape that have a common source."""
    record, node = run.record, run.record.nodes[key]
    parts = [source for source in node.inputs if record.nodes[source].shape == node.shape]
    if not (node.op.startswith("AddBackward") and node.shape and len(parts) == 2):
        return False
    return bool(run.sources.of(parts[:1]).linked & run.sources.of(parts[1:]).linked)


def _layer_sizes(run: DescribedRun, backward: Backward) -> dict[ParamId, float]:
    """The root-mean-square gradient of each stepped weight matrix, in order of first use."""
    first_use = {node.param: key for key, node in reversed(run.record.nodes.items())}
    sizes = {}
    for param in sorted(backward.grads, key=lambda param: first_use.get(param, 0)):
        stats, shape = backward.grads[param], run.record.params[param].shape
        if (
            stats
            and math.isfinite(stats.norm)
            and not stats.zero
            and len(shape) > 1
            and param in run.stepped
        ):
            sizes[param] = stats.norm / math.sqrt(max(1, math.prod(shape)))
    return sizes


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
    needs=("gradients",),
    consequence_of=("non-finite", "zero-gradient", "exploding-gradient"),
)
