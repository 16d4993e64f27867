"""Notices graphs that outlive their step, and finds the variable that holds them."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradlab._capture.context import Evidence
from gradlab._capture.hooks import BackwardPass
from gradlab._capture.source.namespace import Variable, is_a, variables
from gradlab._capture.source.running import RunningSource, syntax_nodes
from gradlab._capture.state.calls import Call
from gradlab._capture.state.graph import Generation, grad_fn, live_nodes
from gradlab._capture.state.weak import WeakTable
from gradlab._trace.events import Retention
from gradlab._trace.model import SiteId

_FIRST_SEARCH = 4  # finished graphs alive; a search of the variables is too slow for every step
_ROOT = "gradlab.generation"
_SEARCH_DEPTH = 4
_STORING_METHODS = ("append", "appendleft", "extend", "insert", "setdefault", "update", "add")


@dataclass
class _Pile:
    """One loop's graphs that are still alive, and when to search for what holds them."""

    alive: WeakTable[bool] = field(default_factory=WeakTable)  # by generation
    size_to_search: int = _FIRST_SEARCH
    search_from: int = 0  # the step by which enough of them will have been traced


class RetainedGraphs(Evidence):
    """Emits a `Retention` event for each variable that holds the graphs of several finished steps.

    It counts live graphs at either depth. When they pile up, it has a few steps traced, which are
    kept, and then searches the user's variables.
    """

    name = "retention"
    may_be_skipped = True

    def install(self, module: Any) -> None:
        self._piles: dict[int, _Pile] = defaultdict(_Pile)
        self._marked = 0  # the log's `updates_left` at the last pass that was marked

    def before_logged_pass(self, top: Any) -> None:
        """The steps that wait in the log are not yet counted, so each gets a generation here."""
        loop, log = self.context.thread.loop, self.context.log
        if log.updates_left == self._marked:
            return
        pile, self._marked = self._piles[loop.number], log.updates_left
        generation = top.metadata[_ROOT] = Generation(self.context, loop.counter.steps)
        pile.alive.set(generation, True)
        if len(pile.alive) > pile.size_to_search and loop.counter.steps > 2 * pile.search_from:
            log.forget()  # so that `on_backward` sees this pass

    def on_glance(self, call: Call) -> None:
        """An evaluation that builds graphs has no backward pass at which to mark them."""
        if type(call.result) is Tensor and (live := grad_fn(call.result)) is not None:
            live.metadata[_ROOT] = self.context.thread.loop.generation

    def on_backward(self, backward: BackwardPass) -> None:
        loop = self.context.thread.loop
        pile, steps = self._piles[loop.number], loop.counter.steps
        if backward.tops and backward.tops[0] is not None:
            backward.tops[0].metadata[_ROOT] = loop.generation  # all that a steady step marks
        pile.alive.set(loop.generation, True)
        if len(pile.alive) <= pile.size_to_search:
            return
        if not loop.sampling.traced and steps > 2 * pile.search_from:
            loop.sampling.follow_up(steps, 2 * _FIRST_SEARCH)
            pile.search_from = steps + _FIRST_SEARCH + 2
        elif loop.sampling.traced and steps >= pile.search_from:
            finished = {generation for generation, _ in pile.alive.items()} - {loop.generation}
            # Searching again as the pile grows shows that it does grow.
            pile.size_to_search = len(finished) * 3 // 2
            self._search(finished)

    def _search(self, finished: set[Generation]) -> None:
        def count(held: list[Variable]) -> int:
            nodes = live_nodes(grad_fn(variable.value) for variable in held)
            return len({*map(self._generation_of, nodes)} & finished)

        holders: dict[str, list[Variable]] = defaultdict(list)
        for variable in variables(self.context.sites.user_frames(), _SEARCH_DEPTH):
            if is_a(variable.value, Tensor) and grad_fn(variable.value) is not None:
                holders[variable.path.partition("[")[0]].append(variable)
        for name, held in holders.items():
            if (graphs := count(held)) > 1:
                chain = next((v for v in held if count([v]) == graphs), None)
                event = Retention(graphs=graphs, holder=name, chained=chain is not None)
                event.site = self._made_at((chain or held[0]).value, event.chained)
                event.stores = () if chain else tuple(self._statements_storing(name, held[0]))
                self.context.emit(event)

    def _generation_of(self, live: Any) -> Generation | None:
        """A steady step's node gets its stamp only when a later step uses it."""
        stamp = self.context.graph.stamp_of(live)
        return live.metadata.get(_ROOT, stamp and stamp.generation)

    def _made_at(self, tensor: Tensor, chained: bool) -> SiteId | None:
        """The line that made the tensor or, in a chain, that joins two steps' graphs."""
        graph = self.context.graph
        for live in live_nodes([grad_fn(tensor)]):
            stamp = graph.stamp_of(live)
            earlier = (graph.stamp_of(e) for e, _ in live.next_functions if e is not None)
            if stamp and (
                not chained or any(s and s.generation is not stamp.generation for s in earlier)
            ):
                node = self.context.record.nodes.get(stamp.node)
                return node.site if node is not None else None
        return None

    def _statements_storing(self, holder: str, item: Variable) -> Iterator[SiteId]:
        """Those that put items into this container, the nearest first. No torch call marks them."""
        found = {}
        for frame in (item.frame, *self.context.sites.user_frames()):
            for node in syntax_nodes(RunningSource.for_frame(frame)):
                if isinstance(node, ast.Call | ast.Assign | ast.AugAssign):
                    box = _stored_into(node)
                    if box is not None and _base_name(box) == holder.rpartition(".")[2]:
                        found[abs(node.lineno - frame.f_lineno), id(node)] = frame, node
        return (self.context.sites.add_syntax(*found[key]) for key in sorted(found))


def _stored_into(node: ast.AST) -> ast.expr | None:
    match node:
        case ast.Call(func=ast.Attribute(value=box, attr=method)) if method in _STORING_METHODS:
            return box
        case ast.Assign(targets=[ast.Subscript(value=box)]) | ast.AugAssign(target=box):
            return box
    return None


def _base_name(box: ast.expr) -> str | None:
    while isinstance(box, ast.Subscript):
        box = box.value
    return getattr(box, "attr", None) or getattr(box, "id", None)
