"""Recovers the named, weighted terms of a total loss from its graph."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass

from gradlab._analysis.graph import describe
from gradlab._analysis.memo import once
from gradlab._trace.events import Backward
from gradlab._trace.model import Node, NodeId, SiteId, TermKey
from gradlab._trace.record import Record

_SCALES = ("Mul", "Div", "Neg", "Dot")
_STACKS = ("Stack", "Cat")
_DICT_ENTRY = re.compile(r".+\['([^'\\]+)'\]")
_LIST_ENTRY = re.compile(r"([\w.]+)\[\d+\]")


@dataclass(frozen=True)
class Term:
    """One summand of a loss, with its weight in the total."""

    name: str  # several terms may have the same
    node: NodeId
    # As the user wrote it: without a scaler's factor, or Accelerate's division by its window.
    weight: float  # NaN where the weight is a tensor that was not recorded


def loss_name(record: Record, backward: Backward) -> str:
    """The user's name for what was differentiated, looking through plain rescaling."""
    if not backward.roots:
        site = backward.site
        return record.sites[site].code.removesuffix(".backward()") if site is not None else "loss"
    return " + ".join(_total_name(record, root) for root in backward.roots)


def named_total(record: Record, backward: Backward) -> NodeId:
    """The node that `loss_name` names. The pass must have one root."""
    name, node = loss_name(record, backward), backward.roots[0]
    chain = [node]
    while _rescales(record.nodes[chain[-1]]):
        chain.append(record.nodes[chain[-1]].inputs[0])
    held = (key for key in chain if record.nodes[key].name == name)
    return next(held, next((key for key in chain if given_name(record, key) == name), node))


@once
def terms(record: Record, backward: Backward) -> list[Term]:
    """The terms in source order. One that no gradient leaves has a node of kind "value"."""
    return [term for root in backward.roots for term in _split(record, root, backward)]


@once
def keyed_terms(record: Record, backward: Backward) -> dict[TermKey, Term]:
    keyed: dict[TermKey, Term] = {}
    repeats: Counter[tuple[str, SiteId | None]] = Counter()
    for term in terms(record, backward):
        made = (term.name, record.nodes[term.node].site)
        repeats[made] += 1
        keyed[*made, repeats[made]] = term
    return keyed


def subtotals(record: Record, backward: Backward) -> dict[str, list[NodeId]]:
    """The named sums and products on the way from the terms to the total."""
    found = defaultdict(list)
    ends = {term.node for term in terms(record, backward)}
    for root in backward.roots:
        for node in sorted(_sum_tree(record, root, ends).keys() - ends):
            if name := given_name(record, node):
                found[stem(name)].append(node)
    return dict(found)


def stem(name: str) -> str:
    """`losses`, for `losses[3]`."""
    return entry[1] if (entry := _LIST_ENTRY.fullmatch(name)) else name


def given_name(record: Record, node_id: NodeId, key_first: bool = False) -> str | None:
    """The user's variable or dict key for this tensor, even in a function that has returned."""
    node, (key, target) = record.nodes[node_id], _key_and_target(record, node_id)
    if node.name is not None and (entry := _DICT_ENTRY.fullmatch(node.name)):
        return entry[1]
    return (key if key_first else None) or node.name or key or target


def naming_stack(record: Record, node: NodeId, name: str) -> list[SiteId]:
    """The calls that led to the node, from the line that gave it this name outwards."""
    stack = record.stack(record.nodes[node].site)
    sites = [record.sites[site] for site in stack]
    naming = (i for i, site in enumerate(sites) if name in (site.target, site.key))
    return stack[next(naming, 0) :]


def _key_and_target(record: Record, node: NodeId) -> tuple[str | None, str | None]:
    """What the source stores the tensor as, in the outermost function that it is returned to."""
    key = target = None
    for site in (record.sites[site] for site in record.stack(record.nodes[node].site)):
        key, target = site.key or key, site.target or target
        if not site.returned:
            break
    return key, target


def _total_name(record: Record, root: NodeId) -> str:
    chain = [root]
    while (last := record.nodes[chain[-1]]).name is None and _rescales(last):
        chain.append(last.inputs[0])
    # Once a `training_step` has returned, only its source names the loss that a trainer rescales.
    numbers = [node for node in reversed(chain) if _size(record.nodes[node]) == 1]
    written = filter(None, (given_name(record, node) for node in (*numbers, chain[-1])))
    return last.name or next(written, None) or describe(record, root)


def _running_totals(record: Record, root: NodeId, total: str) -> set[str]:
    """What a helper called the sum while it was adding it up."""
    node = record.nodes[root]
    while _rescales(node) and record.nodes[node.inputs[0]].name in (None, total):
        node = record.nodes[node.inputs[0]]
    target = None if node.site is None else record.sites[node.site].target
    return {target} if target and node.op.startswith(("Add", "Sub")) else set()


def _rescales(node: Node) -> bool:
    """Whether the node only rescales its first input; any other is a factor with no graph."""
    return node.weights is not None and (len(node.inputs) == 1 or node.op.startswith(_SCALES))


def _size(node: Node) -> int:
    return math.prod(node.shape or ())


def _parts(record: Record, node_id: NodeId) -> list[NodeId]:
    """The scalars that this node adds up or rescales; none if it is a term itself."""
    node = record.nodes[node_id]
    if node.weights is None:
        return []
    parts = node.inputs[:1] if _rescales(node) else node.inputs
    return list(parts) if all(_lists_scalars(record, part) for part in parts) else []


def _lists_scalars(record: Record, node_id: NodeId) -> bool:
    """Whether the tensor is one number, or a possibly rescaled stack of numbers."""
    node = record.nodes[node_id]
    while _size(node) > 1:
        if node.op.startswith(_STACKS):
            return all(_size(record.nodes[i]) == 1 for i in node.inputs)
        if not _rescales(node):
            return False
        node = record.nodes[node.inputs[0]]
    return True


def _unstacked(node: Node, weights: list[float]) -> list[float]:
    """The weight of each input of a stack, given the weights of its elements."""
    # Operands with a graph come first among the inputs; a plain constant is not among them.
    gaps = set(node.gaps)
    placed = [weight for place, weight in enumerate(weights) if place not in gaps]
    if len(node.inputs) == len(weights):
        return placed + [weights[gap] for gap in node.gaps[: len(weights) - len(placed)]]
    common = weights[0] if len(set(weights)) == 1 else math.nan
    return placed + [common] * (len(node.inputs) - len(placed))


def _passed_on(node: Node, weights: list[float], position: int, size: int) -> list[float]:
    """The weight of each element of an input, given the weights of the node's own elements."""
    if size == 1:
        weights = [sum(weights)]
    elif len(weights) != size:
        weights = [weights[0] if len(set(weights)) == 1 else math.nan] * size
    assert node.weights is not None
    factors = node.factors if len(node.factors) == size else [node.weights[position]] * size
    return [weight * factor for weight, factor in zip(weights, factors, strict=True)]


def _sum_tree(
    record: Record, root: NodeId, ends: Container[NodeId] = ()
) -> dict[NodeId, list[NodeId]]:
    """The parts of the root, and of each of those."""
    parts: dict[NodeId, list[NodeId]] = {}
    pending = [root]
    while pending:
        node = pending.pop()
        if node not in parts:
            parts[node] = [] if node in ends else _parts(record, node)
            pending += parts[node]
    return parts


def _name_repeats(record: Record, names: dict[NodeId, str | None]) -> set[NodeId]:
    """Call the results of one expression in a loop alike, and return those that now are.

    Only the ends of a long list have names, and a loop's variable holds only the last result.
    """
    by_site = defaultdict(list)
    for node in names:
        by_site[record.nodes[node].site, record.nodes[node].op].append(node)
    alike = set()
    for (site, _), group in by_site.items():
        held = [name for node in group if (name := record.nodes[node].name)]
        if site is None or len(group) == 1 or any(map(_DICT_ENTRY.fullmatch, held)):
            continue
        lists = {stem(name) for name in held if stem(name) != name}
        written = _written_name(record, group[0])
        if len(lists) == 1 and not written:
            (name,) = lists
            names.update({node: name for node in group if stem(names[node] or "") != name})
        elif len(held) <= 1 or len(lists) == 1:
            names.update(dict.fromkeys(group, written))
        if len({stem(names[node] or "") for node in group}) == 1:
            alike.update(group)
    return alike


def _written_name(record: Record, node: NodeId) -> str | None:
    key, target = _key_and_target(record, node)
    return key or target


def _only_term(record: Record, root: NodeId, only: Term, weights: dict[NodeId, float]) -> Term:
    """A loss with one term and no other name is the total itself, with whatever it divides by."""
    total = _total_name(record, root)
    if (name := record.nodes[only.node].name) and name != total:
        return only
    # Pass what a scaler or Accelerate added, and what the user applied to a named total.
    chain = [root]
    while (node := chain[-1]) != only.node and (parts := _parts(record, node)):
        chain.append(next(part for part in parts if part in weights))
    added = weights[root] != 1
    start = next((i for i, n in enumerate(chain) if added and math.isclose(weights[n], 1)), 0)
    named = [n for n in chain[start:] if record.nodes[n].name]
    named = named or [n for n in chain[start:] if given_name(record, n) == total]
    node = named[0] if named else only.node if added and not start else chain[start]
    return Term(total, node, weights[node])


def _split(record: Record, root: NodeId, backward: Backward) -> list[Term]:
    nodes, parts = record.nodes, _sum_tree(record, root)

    # Split a sum only as far as the user's names go: `kl = a - b` stays one term, `kl`.
    total = _total_name(record, root)
    totals = {total} | _running_totals(record, root, total)
    # After `for name, value in losses.items()`, the last entry is also held by `value`.
    in_dict = any(_DICT_ENTRY.fullmatch(nodes[node].name or "") for node in parts)
    names = {node: given_name(record, node, key_first=in_dict) for node in parts}
    repeats = _name_repeats(record, names)
    named_below: dict[NodeId, bool] = {}
    held_below: dict[NodeId, bool] = {}  # by a variable that was still there at the backward pass
    sums_below: dict[NodeId, bool] = {}
    one_call: dict[NodeId, bool] = {}  # all of it was computed inside one call, out of sight
    for node in sorted(parts):
        one_call[node] = all(one_call[p] and nodes[p].site == nodes[node].site for p in parts[node])
        named = [part for part in parts[node] if names[part] not in (None, names[node], *totals)]
        named_below[node] = bool(named) or any(named_below[part] for part in parts[node])
        held_below[node] = any(nodes[p].name and p not in repeats for p in named) or any(
            held_below[part] for part in parts[node]
        )
        sums_below[node] = len(parts[node]) > 1 or any(sums_below[part] for part in parts[node])

    summands = {part for listed in parts.values() if len(listed) > 1 for part in listed}
    # The name of the nearest sum above that was split. Its partial sums went by that name too.
    part_of: dict[NodeId, str | None] = {}

    def is_running_total(node: NodeId) -> bool:
        return names[node] in totals or (bool(names[node]) and names[node] == part_of.get(node))

    def averages(node: NodeId) -> bool:
        """A library's division by its count of tokens is no weight that the user gave."""
        site = nodes[node].site
        if site is None or not nodes[node].op.startswith("Div"):
            return False
        return record.sites[site].library or site == nodes[parts[node][0]].site

    def is_term(node: NodeId) -> bool:
        if not parts[node]:
            return True
        if _size(nodes[node]) > 1 and node != root:
            return False
        if one_call[node] and nodes[node].site is not None and not named_below[node]:
            return True
        if node in summands and not (sums_below[node] or held_below[node]) and averages(node):
            return True
        if names[node] is None:  # look through arithmetic, but not through a cast or a view
            arithmetic = nodes[node].op.startswith((*_SCALES, *_STACKS, "Add", "Sub", "Rsub"))
            return not (arithmetic or named_below[node] or sums_below[node])
        if is_running_total(node) and sums_below[root]:
            return False
        # A helper's `return error / count` is no weight on its local `error`.
        return not (named_below[node] if sums_below[node] else held_below[node])

    # Newest first, so that a node has its whole weight before it passes it on.
    weights = {root: [(backward.window or 1) / (backward.scale or 1.0)]}
    if parts[root]:
        weights[root] *= _size(nodes[root])
    found = []
    for node in sorted(parts, reverse=True):
        if node not in weights:
            continue
        if node in summands and len(parts[node]) == 1:
            summands.update(parts[node])
        if is_term(node):
            # `loss = f(x); loss += ...` does not make the first term `loss`.
            name = None if is_running_total(node) else names[node]
            found.append(Term(name or describe(record, node), node, (weights[node] or [0.0])[0]))
            continue
        stack = nodes[node].op.startswith(_STACKS) and _unstacked(nodes[node], weights[node])
        for position, part in enumerate(parts[node]):
            part_of[part] = (names[node] if sums_below[node] else None) or part_of.get(node)
            passed = (
                [stack[position]]
                if stack
                else _passed_on(nodes[node], weights[node], position, _size(nodes[part]))
            )
            before = weights.get(part, [0.0] * len(passed))
            weights[part] = [a + b for a, b in zip(before, passed, strict=True)]
    if len(found) == 1:
        firsts = {node: (listed or [0.0])[0] for node, listed in weights.items()}
        return [_only_term(record, root, found[0], firsts)]
    return found[::-1]
