from collections.abc import Iterator
from itertools import permutations

from gradlab._analysis.facts import grouped
from gradlab._analysis.graph import graph_inputs, graph_of, ops
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._rules.shared.linear_parts import Parts, parts_of, residual
from gradlab._trace.events import Backward
from gradlab._trace.model import LOG_PROB, NodeId, ParamId

_ENDS = 4  # of the repeats of one product in a loop, the first and last so many are judged
Head = frozenset[ParamId]  # the parameters of the layer that gives a value


def check(run: DescribedRun) -> Iterator[Finding]:
    record, nodes = run.record, run.record.nodes
    # One graph of each kind will do.
    passes = {
        (b.site, b.graph_size, b.outline): b
        for b in reversed(run.backwards)
        if b.roots and run.ledger.applied_by[b.id]
    }
    graphs = [(b, sorted(graph_of(record, b))) for b in reversed(passes.values())]
    fitted: dict[Head, NodeId] = {}
    found: list[Finding] = []
    for backward, graph in graphs:
        for key in graph:
            if parts := residual(record, key):
                fitted |= dict.fromkeys(parts.heads() - fitted.keys(), key)
                found += _bootstrapped(run, backward, key, parts)
    if not fitted:
        return
    for backward, graph in graphs:
        products = (key for key in graph if ops.kind(nodes[key]) == "Mul")
        for keys in grouped(products, lambda key: (nodes[key].site, nodes[key].op)).values():
            for key in dict.fromkeys((*keys[:_ENDS], *keys[-_ENDS:])):
                found += _baseline(run, backward, key, fitted)
    yield from {(run.line(f.site), f.severity): f for f in reversed(found)}.values()


def _is_trained(run: DescribedRun, backward: Backward, head: Head) -> bool:
    """Whether a step applied this very pass's gradient to it."""
    return not run.trained_by[backward.id].isdisjoint(head)


def _baseline(
    run: DescribedRun, backward: Backward, key: NodeId, fitted: dict[Head, NodeId]
) -> Iterator[Finding]:
    """A log-probability times a difference that holds the output of a regressed layer."""
    record, node = run.record, run.record.nodes[key]
    if LOG_PROB in node.evidence:
        return
    for first, second in permutations(graph_inputs(record, key), 2):
        advantage = parts_of(record, [(first, 1)])
        if advantage.subtracts is None or advantage.has_logarithm:
            continue
        heads = sorted(filter(None, advantage.heads() & fitted.keys()), key=sorted)
        policy = parts_of(record, [(second, 1)], through_exp=True) if heads else Parts()
        if not policy.has_logarithm:
            continue
        for head in heads:
            # In an entropy, the logarithm is of that same layer's output.
            own = head.issubset(run.sources.reached(second))
            if not own and head not in policy.heads() and _is_trained(run, backward, head):
                made, fit = record.nodes[advantage.subtracts].site, record.nodes[fitted[head]].site
                yield Finding(
                    message=f"the policy's loss also trains its baseline, {run.names(head)}",
                    help="detach the advantage here, as in `log_prob * advantage.detach()`",
                    site=node.site,
                    label="weights a log-probability by an advantage that has a graph",
                    related=related(
                        (made if run.line(made) != run.line(node.site) else None, "the advantage"),
                        (fit, "fits the baseline, which the policy's loss pushes away"),
                    ),
                    params=tuple(sorted(head)),
                    evidence=(f"the gradient of this product reaches {run.counted(head)}",),
                    step=backward.step,
                )
                return


def _bootstrapped(
    run: DescribedRun, backward: Backward, key: NodeId, parts: Parts
) -> Iterator[Finding]:
    """A reward plus a layer's discounted output, less another output of the same layer."""
    if not parts.has_constant:
        return
    for later, now in permutations(parts.summands, 2):
        opposed = later.head == now.head and later.sign != now.sign and later.scaled > now.scaled
        scaling = parts.summands[later]
        if opposed and scaling is not None and _is_trained(run, backward, later.head):
            site, fit = run.record.nodes[scaling].site, run.record.nodes[key].site
            yield Finding(
                severity="note",
                message=f"the target that {run.names(later.head)} is fitted to carries its graph",
                help="compute the target under `torch.no_grad()`, or detach it; keep it if you"
                " mean to minimize the residual through both sides",
                site=site,
                label="discounts a prediction that has a graph",
                related=related((fit, "moves the target as well as the prediction")),
                params=tuple(sorted(later.head)),
                evidence=("the layer's output is on both sides of the difference",),
                step=backward.step,
            )
            return


RULE = Rule(
    name="missing-detach",
    summary="a policy's loss trains its own baseline",
    severity="warning",
    cause="""\
In `-log_prob * (reward - value)` the advantage is only a weight. If `value` keeps its graph, the \
policy's loss also has a gradient for the critic, and it has nothing to do with the reward: it \
pushes every value one way, against the critic's own loss.

A bootstrapped target, `reward + gamma * next_value`, is a constant too. With its graph, the loss \
also moves the later value towards the earlier one, and with random transitions converges to the \
wrong values. Residual-gradient methods do that on purpose, so it is a note.""",
    wrong_fixes=(
        "Detaching `value` where it is computed. The critic's own loss then trains nothing.",
        "`retain_graph=True`, to quiet the error from a second backward pass through the critic.",
    ),
    quiet_on="A policy that is trained through its critic, as in DDPG and SAC; a gradient that "
    "reaches the critic and is never applied; consistency losses, which train both of two passes "
    "alike. A baseline that no squared, absolute or Huber loss fits is not recognized.",
    check=check,
    needs=("order", "gradients", "calls", "losses"),
    consequence_of=("stale-gradient", "graph-freed", "inplace-modified"),
)
