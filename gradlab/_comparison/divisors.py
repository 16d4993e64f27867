"""Reads from the graphs what each run divides its loss by, and names a difference in that."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from gradlab._analysis.graph import ops, size
from gradlab._comparison.result import Parting
from gradlab._comparison.runs import Pair
from gradlab._support.wording import listing
from gradlab._trace.events import Backward
from gradlab._trace.model import DIVISOR, Node, NodeId, SiteId
from gradlab._trace.record import Record

_MOST_NODES = 1000


class Total(NamedTuple):
    """A sum over samples or tokens that enters a loss."""

    divisor: float  # in all, with the averaging over ranks
    site: SiteId | None  # the user's outermost line that has a say in it, or else a library's
    value: float | None = None  # before it is divided, if the pass has no other


def name_divisor(parting: Parting, pair: Pair, limit: float) -> bool:
    """Complete the parting, if a term of the loss has another divisor in B."""
    rank = parting.rank if len(pair.a.records) == len(pair.b.records) else None
    ours, theirs = (
        _terms(run.records if rank is None else [run.of_rank(rank)], step)
        for run, step in ((pair.a, parting.step), (pair.b, parting.step - pair.first_step))
    )
    if not ours or len(ours) != len(theirs):
        return False
    limit = max(limit / 3, 1e-6)
    for number, (first, second) in enumerate(zip(ours, theirs, strict=True), 1):
        divisors = [[total.divisor for total in totals] for totals in (first, second)]
        if not _differ(divisors[0], divisors[1], limit):
            continue
        sums = [_sum_of(first), _sum_of(second)]
        if None not in sums and not math.isclose(*sums, rel_tol=limit):  # type: ignore[arg-type]
            return False  # so more than the divisor differs
        what = "the loss" if len(ours) == 1 else f"term {number} of the loss"
        is_count = len(ours) == 1 and all(abs(x - round(x, 0)) < 1e-6 * x for x in chain(*divisors))
        parting.stage, parting.cause, parting.beyond_doubt = "forward", True, True
        parting.message = f"{what} has another divisor" + " or weight" * (not is_count)
        if parting.rank == rank:
            parting.site, parting.label = second[0].site, "B's divisor comes from here"
        parting.seen.append(
            f"its sum is divided by {_in_words(divisors[0])} in A, and by"
            f" {_in_words(divisors[1])} in B"
        )
        parting.agrees += ["the loss before it is divided"] * (None not in sums)
        parting.help = "compare what each run counts, and the weight of the term"
        if max(len({*own}) for own in divisors) > 1 and min(chain(*divisors)) > 0:
            parting.help = (
                "a mean of the means of unequal parts is not the batch's mean: sum each part's"
                " losses, and divide by the count of the whole batch"
            )
        return True
    return False


def _differ(ours: list[float], theirs: list[float], limit: float) -> bool:
    if len(ours) != len(theirs):
        ours, theirs = [min(ours), max(ours)], [min(theirs), max(theirs)]
    pairs = zip(sorted(ours), sorted(theirs), strict=True)
    return not all(math.isclose(*pair, rel_tol=limit) for pair in pairs)


def _sum_of(totals: list[Total]) -> float | None:
    values = [total.value for total in totals if total.value is not None]
    return sum(values) if len(values) == len(totals) else None


def _in_words(divisors: list[float]) -> str:
    words = [f"{divisor:.6g}" for divisor in divisors]
    return words[0] if len({*words}) == 1 else f"{listing(words, 4)} in its parts"


def _terms(records: Sequence[Record], step: int) -> list[list[Total]]:
    """For each line that reduces a batch to a number, its totals in all passes and ranks."""
    terms: dict[tuple[str, int, int] | None, list[Total]] = {}
    for record in records:
        for event in record.events:
            if not (isinstance(event, Backward) and event.step == step and event.accumulates):
                continue
            share = 1 / (event.scale or 1) / len(records)
            if len(event.roots) != 1 or not (found := _totals(record, event.roots[0], share)):
                return []
            for node, total in found:
                if len(found) == 1 and event.value is not None:
                    total = total._replace(value=event.value * total.divisor / len(records))
                site = None if node.site is None else record.sites[node.site]
                place = None if site is None else (site.file, site.line, site.column)
                terms.setdefault(place, []).append(total)
    return [*terms.values()]


def _totals(record: Record, root: NodeId, share: float) -> list[tuple[Node, Total]]:
    """Nothing, unless the root is a weighted sum of them."""
    nodes = record.nodes
    found: list[tuple[Node, Total]] = []
    pending: list[tuple[NodeId, float, SiteId | None]] = [(root, share, None)]
    for _ in range(_MOST_NODES):
        if not pending:
            return found
        key, weight, site = pending.pop()
        node = nodes[key]
        if math.isnan(weight):
            return []
        if (count := _count(record, node)) is not None:
            divisor = count / weight if weight else math.inf
            says = site is None or (record.sites[site].library and count != 1)
            found.append((node, Total(divisor, node.site if says else site)))
        elif node.weights is None:
            return []
        else:
            for source, factor in reversed([*zip(node.inputs, node.weights, strict=True)]):
                if nodes[source].kind == "op":
                    factor = 1 / counted if (counted := node.evidence.get(DIVISOR)) else factor
                    says = abs(factor) != 1 and (site is None or record.sites[site].library)
                    pending.append((source, weight * factor, node.site if says else site))
    return []


def _count(record: Record, node: Node) -> float | None:
    """What a node that reduces a batch divides its sum by."""
    given = record.nodes[node.inputs[0]] if node.inputs else node
    is_stack = (
        ops.kind(given) == "Stack" and given.weights is not None and len(given.shape or ()) == 1
    )
    if node.reduction is None or size(node) != 1 or is_stack:
        return None
    if node.reduction == "sum":
        return 1.0
    if node.loss is not None and "weight" in node.loss.options:
        return None
    if node.loss is not None and node.loss.count is not None:
        return node.loss.count
    is_elementwise = ops.kind(node) in (*ops.DISTANCES, "Mean") or "Binary" in node.op
    return size(given) if is_elementwise else None
