"""Finds the terms of a loss in the live graph, and names them alike in every pass."""

from collections import Counter, defaultdict

from gradlab._analysis.terms import keyed_terms, stem
from gradlab._capture.context import Context
from gradlab._capture.state.graph import AutogradNode, is_leaf, live_nodes
from gradlab._experiments.attribution.replay import Incoming, ordered
from gradlab._trace.events import Backward
from gradlab._trace.model import TermKey

Leaves = frozenset[AutogradNode]


class LiveTerms:
    """The terms of one watch. `names` has a different name for each that was seen so far."""

    def __init__(self, context: Context) -> None:
        self.names: dict[TermKey, str] = {}
        self._context = context
        self._uses: Counter[str] = Counter()  # of each name that the user gave

    def of(self, event: Backward, start: Incoming) -> dict[str, list[AutogradNode]]:
        """The nodes of each term that has a graph. Those of a loop's time steps make one term."""
        live = {self._context.graph.id_of(node): node for node in live_nodes(start, leaves=True)}
        terms = keyed_terms(self._context.record, event)
        by_expression: dict[object, dict[TermKey, AutogradNode]] = defaultdict(dict)
        for key, term in terms.items():
            if term.node in live:
                name, site, _ = key
                by_expression[stem(name), site][key] = live[term.node]
        joined: dict[TermKey, list[AutogradNode]] = {}
        for repeats in by_expression.values():
            joined |= _join_repeats(repeats)
        for key, term in terms.items():
            has_graph = term.node in live
            if key not in self.names and (key in joined or not has_graph):
                self._add_name(key)
        return {self.names[key]: joined[key] for key in terms if key in joined}

    def _add_name(self, key: TermKey) -> None:
        name = key[0]
        self._uses[name] += 1
        self.names[key] = name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"


def _join_repeats(repeats: dict[TermKey, AutogradNode]) -> dict[TermKey, list[AutogradNode]]:
    """Join the results of one expression as the routes do, under the first one's key.

    A result joins earlier ones if it reaches all of their parameters, or none besides. So time
    steps are joined, and cost one extra pass in all. Heads with parameters of their own stay apart.
    """
    if len(repeats) == 1:
        return {key: [node] for key, node in repeats.items()}
    leaves = _leaves_behind_each(list(repeats.values()))
    joined: dict[TermKey, list[AutogradNode]] = defaultdict(list)
    reach: dict[TermKey, Leaves] = {}
    for key, node in repeats.items():
        own = leaves[node]
        nested = (first for first, theirs in reach.items() if own <= theirs or theirs <= own)
        first = next(nested, key)
        joined[first].append(node)
        reach[first] = own | reach.get(first, own)
    return joined


def _leaves_behind_each(tops: list[AutogradNode]) -> dict[AutogradNode, Leaves]:
    """For these nodes and all behind them, from one walk of the graph."""
    leaves: dict[AutogradNode, Leaves] = {}
    distinct: dict[Leaves, Leaves] = {}  # so that equal sets are stored once
    for node in ordered(tops):
        behind = (leaves[edge] for edge, _ in node.next_functions if edge is not None)
        found = frozenset([node]) if is_leaf(node) else frozenset().union(*behind)
        leaves[node] = distinct.setdefault(found, found)
    return leaves
