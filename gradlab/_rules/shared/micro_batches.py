"""How each micro-batch's loss is scaled, and whether that weighs their tokens alike."""

import math
from collections.abc import Iterator

from gradlab._rules.finding import Finding, related
from gradlab._rules.shared.described_run import DescribedRun
from gradlab._rules.shared.flow import RESHAPES
from gradlab._trace.events import Backward
from gradlab._trace.model import DIVISOR, Node

_UNEQUAL = 1.5  # the largest count over the smallest


def rescalings(run: DescribedRun, backward: Backward) -> tuple[list[tuple[Node, float]], Node]:
    """The scalar factors between the root and the loss proper, outermost first; and that loss."""
    chain, node = [], run.record.nodes[backward.roots[0]]
    while node.op.startswith(("Mul", "Div")) and node.weights and not math.isnan(node.weights[0]):
        chain.append((node, node.weights[0]))
        node = run.record.nodes[node.inputs[0]]
    return chain, node


def unequal_means(run: DescribedRun, windows: list[list[Backward]]) -> Iterator[Finding]:
    """The note for windows that give equal weights to means over unequal numbers of tokens."""
    traced = [w for w in windows if len(w) > 1 and all(len(b.roots) == 1 for b in w)]
    uneven = []
    for window in traced:
        means = [mean for backward in window if (mean := _mean(run, backward))]
        if len(means) == len(window) and any(_has_sequences(run, base) for base, _, _ in means):
            counts = [count for _, count, _ in means]
            alike = all(math.isclose(weight, means[0][2], rel_tol=1e-4) for _, _, weight in means)
            if alike and max(counts) >= _UNEQUAL * min(counts):
                uneven.append((window[0], means[0][0], counts))
    if len(uneven) < 2:
        return
    backward, base, counts = uneven[0]
    yield Finding(
        severity="note",
        message=f"{run.loss(backward)} is a mean of means over unequal numbers of tokens",
        help="to weigh every token alike, sum each micro-batch's loss, and divide by the number of"
        " tokens in the whole window",
        site=base.site,
        label="is a mean over this micro-batch alone",
        related=related((backward.site, "gives every micro-batch the same weight")),
        params=backward.reached,
        evidence=(
            f"in step {backward.step} they hold from {min(counts)} to {max(counts)} tokens, so one"
            f" token can count {max(counts) / min(counts):.3g} times as much as another",
        ),
        step=backward.step,
    )


def _mean(run: DescribedRun, backward: Backward) -> tuple[Node, int, float] | None:
    """The reduction, how many tokens it averages, and the weight of that mean."""
    chain, base = rescalings(run, backward)
    weight = math.prod(factor for _, factor in chain)
    if base.reduction == "mean" and base.loss is not None and base.loss.count:
        return base, base.loss.count, weight
    if (divisor := base.evidence.get(DIVISOR)) and isinstance(divisor, int):
        total = run.record.nodes[base.inputs[0]]
        return (total, divisor, weight) if total.reduction == "sum" else None
    if base.reduction == "sum" and chain and chain[-1][0].op.startswith("Div") and chain[-1][1] > 0:
        count = 1 / chain[-1][1]  # as in `(losses * mask).sum() / mask.sum()`
        if count >= 1 and math.isclose(count, round(count), rel_tol=1e-4):
            return base, round(count), weight * count
    return None


def _has_sequences(run: DescribedRun, base: Node) -> bool:
    """Whether it holds several. With one in each micro-batch, every sequence counts the same."""
    nodes = run.record.nodes
    source, axes = (base.loss.source, 3) if base.loss else (next(iter(base.inputs), None), 2)
    while source is not None:
        node = nodes[source]
        if len(shape := node.shape or ()) >= axes:
            return min(shape[: axes - 1]) > 1
        source = node.inputs[0] if node.op.startswith(RESHAPES) and node.inputs else None
    return False
