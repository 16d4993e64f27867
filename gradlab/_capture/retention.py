"""Notices graphs that outlive their step, and finds the variable that holds them."""

import ast
import re
import weakref
from collections import defaultdict

import executing
from torch import Tensor

from gradlab._capture.depth import Depth
from gradlab._capture.graph import AutogradNode, Generation, grad_fn, live_nodes
from gradlab._capture.namespace import Variable, is_a, variables
from gradlab._capture.probe import Probe
from gradlab._trace.events import Retention
from gradlab._trace.model import SiteId

# `loss` holds the last step's graph, and a script may well keep a best or a first one too.
_PILE = 4
_MOST_REPORTS = 8
_ROOT = "gradlab.generation"
_SEARCH_DEPTH = 4
_INDEX = re.compile(r"\[[^\]]*\]")
_STORING_METHODS = ("append", "appendleft", "extend", "insert", "setdefault", "update", "add")


class RetentionWatch:
    def __init__(self, probe: Probe, depth: Depth) -> None:
        self._probe = probe
        self._depth = depth
        self._search_from = 0  # the step by which enough graphs will have been traced
        self._reports = 0
        self._finished: weakref.WeakSet[Generation] = weakref.WeakSet()
        self._next_search = _PILE

    def next_step(self) -> None:
        graph, step = self._probe.graph, self._probe.record.steps
        if graph.generation.step != step:
            self._finished.add(graph.generation)
            graph.generation = Generation(self._probe, step)

    def check(self, tops: list[AutogradNode]) -> None:
        probe = self._probe
        if tops and tops[0] is not None:
            tops[0].metadata[_ROOT] = probe.graph.generation  # all that an untraced step marks
        if len(self._finished) < self._next_search or self._reports >= _MOST_REPORTS:
            return
        if not probe.deep:
            if probe.record.steps > 2 * self._search_from:
                self._depth.follow_up(_PILE + 4)
                self._search_from = probe.record.steps + _PILE + 2
            return
        if probe.record.steps < self._search_from:
            return
        # Searching again as the pile grows shows that it does grow.
        self._next_search = len(self._finished) * 3 // 2
        holders: dict[str, list[Variable]] = defaultdict(list)
        for variable in variables(self._probe.sites.user_frames(), _SEARCH_DEPTH):
            if is_a(variable.value, Tensor) and grad_fn(variable.value) is not None:
                holders[_INDEX.split(variable.path)[0]].append(variable)
        for name, held in holders.items():
            count = self._steps_held(held)
            if count >= _PILE:
                chain = next((v for v in held if self._steps_held([v]) >= _PILE), None)
                site = self._storing_line(held[0]) if chain is None else self._link(chain.value)
                self._reports += 1
                self._probe.emit(Retention, site, graphs=count, holder=name, chained=bool(chain))

    def _steps_held(self, held: list[Variable]) -> int:
        stamps = map(self._probe.graph.stamp_of, live_nodes(grad_fn(v.value) for v in held))
        return len({s.generation for s in stamps if s is not None} & set(self._finished))

    def _link(self, tensor: Tensor) -> SiteId | None:
        """The line that joins one step's graph to the one before."""
        graph = self._probe.graph
        for live in live_nodes([grad_fn(tensor)]):
            stamp = graph.stamp_of(live)
            earlier = (graph.stamp_of(e) for e, _ in live.next_functions if e is not None)
            if stamp and any(s and s.generation is not stamp.generation for s in earlier):
                node = self._probe.record.nodes.get(stamp.node)
                return node.site if node is not None else None
        return None

    def _storing_line(self, item: Variable) -> SiteId | None:
        """The statement that puts items into this container. No torch call marks it."""
        container = _INDEX.split(item.path)[0].rpartition(".")[2]
        found = []
        for frame in (item.frame, *self._probe.sites.user_frames()):
            tree = executing.Source.for_frame(frame).tree
            for node in ast.walk(tree) if tree is not None else ():
                if isinstance(node, ast.Call | ast.Assign | ast.AugAssign):
                    box, stored = _stores(node)
                    if box is not None and _base_name(box) == container:
                        released = re.search(r"\.item\(|\.detach\(|float\(", ast.unparse(stored))
                        found.append(
                            (bool(released), abs(node.lineno - frame.f_lineno), frame, node)
                        )
        if found:
            *_, frame, node = min(found, key=lambda candidate: candidate[:2])
            return self._probe.sites.add_syntax(frame, node)
        stamp = self._probe.graph.stamp_of(grad_fn(item.value))
        made = self._probe.record.nodes.get(stamp.node) if stamp is not None else None
        return made.site if made is not None else None


def _stores(node: ast.AST) -> tuple[ast.expr | None, ast.AST]:
    match node:
        case ast.Call(func=ast.Attribute(value=box, attr=method), args=[*_, stored]):
            return (box if method in _STORING_METHODS else None), stored
        case ast.Assign(targets=[ast.Subscript(value=box)], value=stored):
            return box, stored
        case ast.AugAssign(target=box, value=stored):
            return box, stored
    return None, node


def _base_name(box: ast.expr) -> str | None:
    while isinstance(box, ast.Subscript):
        box = box.value
    return getattr(box, "attr", None) or getattr(box, "id", None)
