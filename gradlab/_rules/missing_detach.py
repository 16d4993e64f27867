"""missing-detach: finds advantages and TD errors by reading tensors as sums of layers' outputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

from gradlab._analysis.facts import grouped
from gradlab._analysis.graph import cuts_feeding, graph_inputs, graph_of, operand_params, ops, walk
from gradlab._analysis.memo import once
from gradlab._rules import DescribedRun, Finding, Rule, related
from gradlab._trace.events import Backward
from gradlab._trace.model import LOG_PROB, Node, NodeId, ParamId
from gradlab._trace.record import Record

_ENDS = 4  # of the repeats of one product in a loop, the first and last so many are judged
Head = frozenset[ParamId]  # the parameters of the layer that gives a value
# The sum goes on below these, with the same sign.
_PASSING = ops.RESHAPES.union(
    ops.PICKS, ops.JOINS, ops.INSERTS, ops.EXTREMES, ops.CLAMPS, ops.MASKS, ops.SATURATING, ["Flip"]
)
_SMALLEST_DISCOUNT = 0.5
_PLAIN, _MASKED, _DISCOUNTED = range(3)


class _Summand(NamedTuple):
    """One way by which a layer's output enters the sum."""

    head: Head
    sign: int
    scaled: int  # `_MASKED` by a tensor with no graph, or `_DISCOUNTED` by a number just under 1


@dataclass
class _Parts:
    """What a tensor is a sum of."""

    summands: dict[_Summand, NodeId | None] = field(default_factory=dict)  # and what scales each
    subtracts: NodeId | None = None  # a node that takes a difference, if there is one
    has_constant: bool = False  # a summand with no graph, such as a reward
    has_logarithm: bool = False

    def heads(self) -> set[Head]:
        return {summand.head for summand in self.summands}


class _SignedNode(NamedTuple):
    """A node, and how the sum has treated it on the way there."""

    key: NodeId
    sign: int
    scaled: int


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
            if parts := _residual(record, key):
                fitted |= dict.fromkeys(parts.heads() - fitted.keys(), key)
                found += _bootstrapped(run, backward, key, parts)
        found += _one_of_a_pair(run, backward, graph)
    for backward, graph in graphs if fitted else ():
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
        advantage = _parts_of(record, [(first, 1)])
        if advantage.subtracts is None or advantage.has_logarithm:
            continue
        heads = sorted(filter(None, advantage.heads() & fitted.keys()), key=sorted)
        policy = _parts_of(record, [(second, 1)], through_exp=True) if heads else _Parts()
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
    run: DescribedRun, backward: Backward, key: NodeId, parts: _Parts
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


def _one_of_a_pair(run: DescribedRun, backward: Backward, graph: list[NodeId]) -> Iterator[Finding]:
    """Two distances between the same two tensors, of which only one holds a side still."""
    record, nodes = run.record, run.record.nodes
    both_move: dict[frozenset[NodeId], NodeId] = {}
    one_moves: dict[frozenset[NodeId], NodeId] = {}
    for key in graph:
        if ops.kind(nodes[key]) in ops.DISTANCES or ops.kind(nodes[key]) == "Sub":
            moving, cuts = graph_inputs(record, key), cuts_feeding(record, [key])
            pair = frozenset(moving).union(*(nodes[cut].inputs for cut in cuts))
            if len(pair) == 2:
                (one_moves if len(moving) == 1 else both_move)[pair] = key
    for pair in both_move.keys() & one_moves.keys():
        site, other = nodes[both_move[pair]].site, one_moves[pair]
        params = run.sources.reached(*graph_inputs(record, other))
        yield Finding(
            severity="note",
            message=f"two terms compare the same tensors, and both train {run.names(params)}",
            help="if each is to move one side, detach here the side that the other term moves",
            site=site,
            label="moves both sides",
            related=related((nodes[other].site, "moves one side, and holds the other still")),
            params=tuple(sorted(params)),
            step=backward.step,
        )


def _parts_of(
    record: Record, starts: list[tuple[NodeId, int]], through_exp: bool = False
) -> _Parts:
    """What the `starts`, which are nodes with their signs, add up to."""
    known = _known_parts(record, through_exp)
    tops = [_SignedNode(*start, _PLAIN) for start in starts]
    new: dict[_SignedNode, tuple[_Parts, list[_SignedNode]]] = {}

    def below(place: _SignedNode) -> list[_SignedNode]:
        if place in known:
            return []
        new[place] = _step_down(record, place, through_exp)
        return new[place][1]

    walk(tops, through=below)
    for place, (own, inputs) in sorted(new.items()):  # inputs first
        known[place] = _joined(own, place, inputs, known)
    return _joined(_Parts(), None, tops, known)


@once
def _known_parts(record: Record, through_exp: bool) -> dict[_SignedNode, _Parts]:
    """Shared, as each return or advantage of an episode is a sum of all the later ones."""
    return {}


def _step_down(
    record: Record, place: _SignedNode, through_exp: bool
) -> tuple[_Parts, list[_SignedNode]]:
    """What the node itself adds, and the inputs that the sum goes on through."""
    (key, sign, scaled), node, parts = place, record.nodes[place.key], _Parts()
    kind, inputs, below = ops.kind(node), graph_inputs(record, key), []
    if LOG_PROB in node.evidence or kind in ops.LOGARITHMS:
        parts.has_logarithm = True
    elif node.param is not None or kind in ops.PRODUCTS:
        head = {node.param} if node.param is not None else operand_params(record, key)
        parts.summands[_Summand(frozenset(head), sign, scaled)] = None
    elif node.weights is not None:
        parts.subtracts = key if kind in ops.NEGATIONS else None
        parts.has_constant = kind in ops.SUMS and len(inputs) == 1
        for source, weight in zip(node.inputs, node.weights, strict=True):
            if record.nodes[source].kind in ("op", "leaf"):
                level = max(scaled, _scaling(node, weight))
                below.append(_SignedNode(source, -sign if weight < 0 else sign, level))
    elif kind in _PASSING or (through_exp and kind == "Exp"):
        below = [_SignedNode(source, sign, scaled) for source in inputs]
    elif kind == "Div":  # as an advantage is normalized
        below = [_SignedNode(source, sign, scaled) for source in inputs[:1]]
    return parts, below


def _joined(
    parts: _Parts,
    place: _SignedNode | None,
    below: list[_SignedNode],
    known: dict[_SignedNode, _Parts],
) -> _Parts:
    for other in reversed(below):
        theirs = known[other]
        raised = place.key if place and other.scaled > place.scaled else None
        for summand, scaling in theirs.summands.items():
            parts.summands.setdefault(summand, raised if scaling is None else scaling)
        parts.subtracts = theirs.subtracts if parts.subtracts is None else parts.subtracts
        parts.has_constant |= theirs.has_constant
        parts.has_logarithm |= theirs.has_logarithm
    return parts


def _scaling(node: Node, weight: float) -> int:
    if ops.kind(node) != "Mul":
        return _PLAIN
    if math.isnan(weight):
        return _MASKED
    return _DISCOUNTED if _SMALLEST_DISCOUNT < weight < 1 else _PLAIN


def _residual(record: Record, key: NodeId) -> _Parts | None:
    """What the node drives to zero, if it is a square, an absolute value or such a loss."""
    node = record.nodes[key]
    kind = ops.kind(node)
    squares = kind == "Mul" and len(node.inputs) == 2 and len({*node.inputs}) == 1
    if kind in ops.DISTANCES:
        starts = list(zip(graph_inputs(record, key), (1, -1), strict=False))
    elif squares or kind == "Abs" or node.op == ops.FIXED_POWER:
        starts = [(node.inputs[0], 1)]
    else:
        return None
    return None if LOG_PROB in node.evidence else _parts_of(record, starts)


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
wrong values. Residual-gradient methods do that on purpose, so it is a note. So is a pair of \
terms between the same two tensors, as in a VQ-VAE, of which only one detaches a side.""",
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
