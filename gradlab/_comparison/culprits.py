"""Finds the operation between two taps at which the runs part."""

from collections import Counter, defaultdict
from collections.abc import Container

from gradlab._analysis.graph import is_reshape, ops, walk
from gradlab._trace.model import Node, NodeId, SiteId
from gradlab._trace.record import Record
from gradlab._trace.sketches import Tap

_MOST_NODES = 400


def site_of(record: Record, node: Node) -> SiteId | None:
    """A custom Function's node has the last line of its `forward`, and is shown at its call."""
    stack = [record.sites[site] for site in record.stack(node.site)]
    if node.call is None and ops.kind(node) == ops.CUSTOM:
        calls = (site.caller for site in stack if site.function == "forward")
        return next(calls, None) or node.site
    return node.site


def first_stray(
    record: Record, end: Tap, strays: list[Tap], agreeing: Container[int | None]
) -> SiteId | None:
    """Of the results that A has none like, the first that `end` was computed from.

    The search stops at the `agreeing` nodes, so a rewrite that came out the same is passed over.
    """
    nodes = record.nodes
    if end.node not in nodes:
        return strays[0].site if strays else None

    def inputs(key: NodeId) -> list[NodeId]:
        return [i for i in nodes[key].inputs if nodes[i].kind == "op" and i not in agreeing]

    sites = {tap.node: tap.site for tap in strays}
    for key in sorted(walk([NodeId(end.node or 0)], inputs)):
        if key in sites:
            return sites[key]
        if ops.kind(nodes[key]) == ops.CUSTOM:
            return site_of(record, nodes[key])
    return None


def least_alike(ours: list[Node], theirs: list[Node]) -> Node | None:
    """Of B's nodes, a cut that A lacks, a custom Function, or an operation that A has fewer of."""
    surplus = Counter(n.op for n in theirs) - Counter(n.op for n in ours)
    if cut := next((n for n in theirs if n.kind == "cut" and surplus[n.op]), None):
        return cut
    operations = (node for node in theirs if node.kind == "op" and not is_reshape(node))
    return max(operations, key=lambda n: (ops.kind(n) == ops.CUSTOM, n.op in surplus), default=None)


def cut_only_in(ours: list[Node], theirs: list[Node]) -> SiteId | None:
    lacking = Counter(n.op for n in ours) - Counter(n.op for n in theirs)
    return next((node.site for node in ours if node.kind == "cut" and lacking[node.op]), None)


def downstream_of(record: Record, starts: list[int | None], taps: set[int | None]) -> list[Node]:
    """The nodes from some taps to the next ones, nearest first. A node makes its tap's tensor."""
    nodes = record.nodes
    roots = [NodeId(key) for key in starts if key is not None and key in nodes]
    consumers = defaultdict(list)
    for key, node in nodes.items():
        for source in node.inputs:
            consumers[source].append(key)

    def onward(key: NodeId) -> list[NodeId]:
        if key not in roots and (key in taps or nodes[key].kind != "op"):
            return []
        return consumers[key]

    def counts(key: NodeId) -> bool:
        if nodes[key].kind != "cut":
            return key not in roots
        # A Function's forward runs without grad, and leaves what looks like a cut.
        is_used = any(nodes[consumer].kind != "cut" for consumer in consumers[key])
        return is_used and nodes[key].op != "checkpoint"

    # A tap without a graph follows a cut.
    cuts = [cut for key in roots if nodes[key].kind == "value" for cut in nodes[key].inputs]
    found = dict.fromkeys([*cuts, *walk(roots, through=onward)])
    return [nodes[key] for key in found if counts(key)][:_MOST_NODES]
