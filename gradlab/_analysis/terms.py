"""Recovers the named, weighted terms of a total loss from its graph."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from gradlab._analysis.facts import grouped
from gradlab._analysis.graph import describe, first_inputs, ops, size
from gradlab._analysis.graph.linear_form import LinearForm, rescales, weights_of_parts
from gradlab._analysis.memo import once
from gradlab._analysis.written_names import call_depth, call_of, shared_depth, written
from gradlab._trace.events import Backward
from gradlab._trace.model import Node, NodeId, SiteId, TermKey
from gradlab._trace.record import Record

_ARITHMETIC = ops.SCALINGS | ops.JOINS | ops.SUMS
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
    chain = first_inputs(record, node, past=rescales)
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
    """The named parts of the total that are no terms: sums of those, and the parts inside one."""
    found = defaultdict(list)
    ends = {term.node for term in terms(record, backward)}
    for root in backward.roots:
        for node in sorted(LinearForm(record, [root]).tree().keys() - ends):
            if name := given_name(record, node):
                found[stem(name)].append(node)
    return dict(found)


def stem(name: str) -> str:
    """`losses`, for `losses[3]`."""
    return entry[1] if (entry := _LIST_ENTRY.fullmatch(name)) else name


def given_name(record: Record, node_id: NodeId, key_first: bool = False) -> str | None:
    """The user's variable or dict key for this tensor, even in a function that has returned."""
    node, source = record.nodes[node_id], written(record, node_id)
    if node.name is not None and (entry := _DICT_ENTRY.fullmatch(node.name)):
        return entry[1]
    return (source.key if key_first else None) or node.name or source.key or source.target


def naming_stack(record: Record, node: NodeId, name: str) -> list[SiteId]:
    """The calls that led to the node, from the line that gave it this name outwards."""
    stack = record.stack(record.nodes[node].site)
    sites = [record.sites[site] for site in stack]
    naming = (i for i, s in enumerate(sites) if name in (s.target, s.key, s.code, *s.targets))
    return stack[next(naming, 0) :]


def _total_name(record: Record, root: NodeId) -> str:
    chain = first_inputs(record, root, past=lambda node: node.name is None and rescales(node))
    # Once a `training_step` has returned, only its source names the loss that a trainer rescales.
    numbers = [node for node in reversed(chain) if size(record.nodes[node]) == 1]
    given = filter(None, (given_name(record, node) for node in (*numbers, chain[-1])))
    return record.nodes[chain[-1]].name or next(given, None) or describe(record, root)


def _names_of_total(record: Record, root: NodeId) -> set[str]:
    """The total's name, and what a helper called it while it was adding it up."""
    nodes, total = record.nodes, _total_name(record, root)

    def rescales_the_total(node: Node) -> bool:
        return rescales(node) and nodes[node.inputs[0]].name in (None, total)

    node = nodes[first_inputs(record, root, past=rescales_the_total)[-1]]
    target = None if node.site is None else record.sites[node.site].target
    return {total, target} if target and ops.kind(node) in ("Add", "Sub") else {total}


def _name_repeats(
    record: Record, names: dict[NodeId, str | None], backward: Backward
) -> set[NodeId]:
    """Give the results of one expression in a loop the same name, and return those that have it.

    Only the ends of a long list have names, and a loop's variable holds only the last result.
    """
    by_site = grouped(names, lambda node: (record.nodes[node].site, record.nodes[node].op))
    alike = set()
    for (site, _), group in by_site.items():
        held = [name for node in group if (name := record.nodes[node].name)]
        if site is None or len(group) == 1 or any(map(_DICT_ENTRY.fullmatch, held)):
            continue
        lists = {stem(name) for name in held if stem(name) != name}
        source = written(record, group[0])
        own = source.key or source.target
        is_helpers = source.depth > shared_depth(record, site, backward.site)
        if len(lists) == 1 and (is_helpers or not own):
            (name,) = lists
            names.update({node: name for node in group if stem(names[node] or "") != name})
        elif len(held) <= 1 or len(lists) == 1:
            names.update(dict.fromkeys(group, own))
        if len({stem(names[node] or "") for node in group}) == 1:
            alike.update(group)
    return alike


def _locals_of_loops(
    record: Record, parts: dict[NodeId, list[NodeId]], repeats: set[NodeId]
) -> set[NodeId]:
    """The repeats whose name means nothing outside their loop: no running sum, and in no list."""
    nodes = record.nodes
    running = {
        nodes[key].site
        for key in repeats
        for part in parts[key]
        if any(nodes[earlier].site == nodes[key].site for earlier in (part, *parts[part]))
    }
    listed = {nodes[key].site for key in repeats if _LIST_ENTRY.fullmatch(nodes[key].name or "")}
    lasting = running | listed
    return {key for key in repeats if nodes[key].site not in lasting}


def _name_stacked(record: Record, names: dict[NodeId, str | None], totals: set[str]) -> None:
    """After `losses = torch.stack(...)`, an operand that has no name is `losses[2]`."""
    for key, name in [*names.items()]:
        node = record.nodes[key]
        if ops.kind(node) == "Stack" and name and name not in totals:
            places = (place for place in itertools.count() if place not in node.gaps)
            for part, place in zip(node.inputs, places, strict=False):
                if names.get(part, "") is None and record.nodes[part].kind == "op":
                    names[part] = f"{name}[{place}]"


@dataclass
class _SumNode:
    """One node of a loss's tree of sums. The fields say what is above and below it there."""

    key: NodeId
    node: Node
    name: str | None
    parts: list["_SumNode"]
    depth: float  # how many calls deep the code is that names it; a loop's body counts as half
    # The two outermost names below it, after their depths. One of them may be its own.
    names_below: list[tuple[float, str]] = field(default_factory=list)
    call: SiteId | None = None  # of the helper that returned it to the sum above it
    is_whole_call: bool = False  # no name in that call counts
    in_one_call: bool = False  # all of it was computed by one call that the user wrote
    has_named_part: bool = False  # at any depth, with a name that is not its own or the total's
    has_held_part: bool = False  # such a part, whose variable still existed at the backward pass
    has_sum: bool = False  # it, or a part at any depth, adds up several
    is_summand: bool = False  # of a sum, perhaps after a rescaling
    sum_name: str | None = None  # of the nearest sum above it, which its partial sums go by too
    weights: list[float] = field(default_factory=list)  # of its elements, in the total

    @property
    def weight(self) -> float:
        return self.weights[0] if self.weights else 0.0


def _tree(
    record: Record, root: NodeId, totals: set[str], backward: Backward
) -> dict[NodeId, _SumNode]:
    """The root's tree of sums, with each node after its parts. `totals` are the root's names."""
    nodes, keys = record.nodes, LinearForm(record, [root]).tree()
    # After `for name, value in losses.items()`, the last entry is also held by `value`.
    in_dict = any(_DICT_ENTRY.fullmatch(nodes[key].name or "") for key in keys)
    names = {key: given_name(record, key, key_first=in_dict) for key in keys}
    repeats = _name_repeats(record, names, backward)
    _name_stacked(record, names, totals)
    in_loops = _locals_of_loops(record, keys, repeats)
    tree: dict[NodeId, _SumNode] = {}
    for key in sorted(keys):
        node, parts = nodes[key], [tree[part] for part in keys[key]]
        depth: float = written(record, key).depth
        if node.name and key not in repeats:  # its variable is in a function that still runs
            depth = min(depth, shared_depth(record, node.site, backward.site))
        depth += 0.5 * (key in in_loops)
        whole = tree[key] = _SumNode(key, node, names[key], parts, depth)
        whole.in_one_call = all(p.in_one_call and p.node.site == node.site for p in parts)
        below = {(p.depth, p.name) for p in parts if p.name and p.name not in totals}
        whole.names_below = sorted(below.union(*(part.names_below for part in parts)))[:2]
        for part in parts:
            is_named = part.name not in (None, whole.name, *totals)
            is_held = is_named and bool(part.node.name) and part.key not in repeats
            whole.has_named_part |= is_named or part.has_named_part
            whole.has_held_part |= is_held or part.has_held_part
            whole.has_sum |= len(parts) > 1 or part.has_sum
            part.is_summand |= len(parts) > 1
            part.call = call_of(record, part.key, user=key)
    _mark_whole_calls(record, tree)
    return tree


def _mark_whole_calls(record: Record, tree: dict[NodeId, _SumNode]) -> None:
    """In `judge(a) + judge(b)`, the helper's own names would stand for the parts of both calls."""

    def place(part: _SumNode) -> Hashable:
        site = None if part.node.site is None else record.sites[part.node.site]
        return site and (site.file, site.line, site.column)

    for group in grouped((p for p in tree.values() if p.call is not None), place).values():
        if len({part.call for part in group}) == 1:
            continue
        for part in group:
            outside = call_depth(record, record.stack(part.call))
            source = written(record, part.key)
            is_helpers = source.depth > outside and part.name in (source.key, source.target)
            has_outer_part = part.has_held_part or any(d <= outside for d, _ in part.names_below)
            part.is_whole_call = (part.name is None or is_helpers) and not has_outer_part


def _split(record: Record, root: NodeId, backward: Backward) -> list[Term]:
    """Pass the root's weight down its tree of sums, as far as the terms."""
    totals = _names_of_total(record, root)
    tree = _tree(record, root, totals, backward)
    top, reached, found = tree[root], {root}, []
    elements = size(top.node) if top.parts else 1
    top.weights = [(backward.window or 1) / (backward.scale or 1.0)] * elements
    for whole in reversed(tree.values()):  # so that each has all its weight before it passes it on
        if whole.key not in reached:
            continue
        if whole.is_summand and len(whole.parts) == 1:
            whole.parts[0].is_summand = True
        # `loss = f(x); loss += ...` does not make the first term `loss`.
        is_running_total = whole.name is not None and whole.name in (*totals, whole.sum_name)
        if _is_term(record, whole, top, is_running_total):
            name = None if is_running_total or whole.is_whole_call else whole.name
            code = None if whole.call is None else record.sites[whole.call].code
            found.append(Term(name or code or describe(record, whole.key), whole.key, whole.weight))
            continue
        shares = weights_of_parts(whole.node, whole.weights, [size(p.node) for p in whole.parts])
        for part, share in zip(whole.parts, shares, strict=False):
            reached.add(part.key)
            part.sum_name = whole.name if whole.has_sum and whole.name else whole.sum_name
            before = part.weights or [0.0] * len(share)
            part.weights = [a + b for a, b in zip(before, share, strict=True)]
    if len(found) == 1:
        return [_only_term(record, top, found[0])]
    return found[::-1]


def _is_term(record: Record, part: _SumNode, top: _SumNode, is_running_total: bool) -> bool:
    """A sum is split only as far as the user's names go: `kl = a - b` stays one term, `kl`."""
    if not part.parts:
        return True
    if size(part.node) > 1 and part is not top:
        return False
    if part.in_one_call and part.node.site is not None and not part.has_named_part:
        return True
    if part.is_summand and not (part.has_sum or part.has_held_part) and _is_average(record, part):
        return True
    if part.is_summand and _has_no_outer_parts(part, is_running_total):
        return True
    if part.name is None:  # look through arithmetic, but not through a cast or a view
        return not (ops.kind(part.node) in _ARITHMETIC or part.has_named_part or part.has_sum)
    if is_running_total and top.has_sum:
        return False
    # A helper's `return error / count` is no weight on its local `error`.
    return not (part.has_named_part if part.has_sum else part.has_held_part)


def _has_no_outer_parts(part: _SumNode, is_running_total: bool) -> bool:
    """Whether it is one thing to the code that adds it to others, whatever a helper does inside."""
    if part.is_whole_call:
        return True
    if part.name is None or is_running_total:
        return part.call is not None and not part.has_named_part
    depths = (depth for depth, name in part.names_below if name != part.name)
    return not part.has_held_part and all(depth > part.depth for depth in depths)


def _is_average(record: Record, part: _SumNode) -> bool:
    """Whether it is a library's division by its count of tokens, and no weight of the user's."""
    site = part.node.site
    if site is None or ops.kind(part.node) != "Div":
        return False
    return record.sites[site].library or site == part.parts[0].node.site


def _only_term(record: Record, top: _SumNode, only: Term) -> Term:
    """A loss with one term and no other name is the total itself, with whatever it divides by."""
    total = _total_name(record, top.key)
    if (name := record.nodes[only.node].name) and name != total:
        return only
    chain = [top]
    while chain[-1].key != only.node:
        chain.append(chain[-1].parts[0])
    # Leave out the factor that a scaler or Accelerate added: below it, the weight is 1.
    if top.weight != 1:
        unit = next((i for i, part in enumerate(chain) if math.isclose(part.weight, 1)), 0)
        chain = chain[unit:]
        unnamed = chain[0] if unit else chain[-1]
    else:
        unnamed = top
    held = [part for part in chain if part.node.name]
    named = [part for part in chain if given_name(record, part.key) == total]
    chosen = (held or named or [unnamed])[0]
    return Term(total, chosen.key, chosen.weight)
