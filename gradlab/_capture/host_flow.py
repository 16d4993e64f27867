"""Follows a value that left torch (`.item()`, `.numpy()`) to where it comes back.

Python numbers and arrays cannot carry a mark without changing their type. So the run says which
lines ran and in what order, and their syntax says whether the first feeds the second.
"""

import ast
from dataclasses import dataclass
from typing import Any

from gradlab._capture.sites import Sites
from gradlab._trace.model import NodeId, SiteId
from gradlab._trace.record import Record

_MAX_ESCAPES = 16
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)


@dataclass
class _Escape:
    cuts: frozenset[NodeId]
    value: object


class HostFlow:
    def __init__(self, record: Record, sites: Sites) -> None:
        self._record = record
        self._sites = sites
        self._links: dict[tuple[SiteId, SiteId], bool] = {}
        self.escapes: dict[SiteId, _Escape] = {}

    def leave(self, site: SiteId, cuts: frozenset[NodeId], value: object) -> None:
        earlier = self.escapes.pop(site, None)
        if earlier is not None and len(earlier.cuts) < _MAX_ESCAPES:
            cuts |= earlier.cuts
        self.escapes[site] = _Escape(cuts, value if isinstance(value, float) else None)
        if len(self.escapes) > _MAX_ESCAPES:
            del self.escapes[next(iter(self.escapes))]

    def cuts_entering(self, site: SiteId, value: object) -> frozenset[NodeId]:
        """The cuts behind a number, array or unknown tensor that is used at this site."""
        cuts: frozenset[NodeId] = frozenset()
        for origin, escape in self.escapes.items():
            if (origin, site) not in self._links:
                self._links[origin, site] = self._feeds(origin, site)
            if self._links[origin, site] or value is escape.value:
                cuts |= escape.cuts
        return cuts

    def _feeds(self, origin: SiteId, use: SiteId) -> bool:
        # Compare the two stacks in the function where they part.
        origins, uses = self._record.stack(origin)[::-1], self._record.stack(use)[::-1]
        parted = next(((a, b) for a, b in zip(origins, uses, strict=False) if a != b), None)
        if parted is None:
            return True
        source, sink = (self._sites.syntax.get(site) for site in parted)
        if source is None or sink is None:
            return False
        if source in ast.walk(sink):
            return True
        first, last = _enclosing(source, ast.stmt), _enclosing(sink, ast.stmt)
        scope = _enclosing(first.parent, _SCOPES)
        if scope is not _enclosing(last.parent, _SCOPES) or first.lineno >= last.lineno:
            return False
        names = _assigned(first)
        between = [
            node
            for node in ast.walk(scope)
            if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.For)
            and first.lineno < node.lineno < last.lineno
        ]
        for statement in sorted(between, key=lambda node: node.lineno):
            read = statement.iter if isinstance(statement, ast.For) else statement.value
            if read is not None and names & _mentioned(read):
                names |= _assigned(statement)
        return bool(names & _mentioned(sink))


def _enclosing(node: Any, kinds: Any) -> Any:
    while not isinstance(node, kinds):
        node = node.parent
    return node


def _mentioned(node: ast.AST) -> set[str]:
    return {ast.unparse(n) for n in ast.walk(node) if isinstance(n, ast.Name | ast.Attribute)}


def _assigned(statement: ast.AST) -> set[str]:
    match statement:
        case ast.Assign(targets=targets):
            pending = list(targets)
        case ast.AugAssign(target=target) | ast.AnnAssign(target=target) | ast.For(target=target):
            pending = [target]
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=box, attr="append" | "extend"))):
            pending = [box]
        case _:
            pending = []
    names = set()
    while pending:
        target = pending.pop()
        if isinstance(target, ast.Tuple | ast.List):
            pending += target.elts
        elif isinstance(target, ast.Subscript | ast.Starred):
            pending.append(target.value)
        else:
            names.add(ast.unparse(target))
    return names
