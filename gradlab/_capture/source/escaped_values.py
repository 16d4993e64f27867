"""Follows a value that left torch (`.item()`, `.numpy()`) to where it comes back.

Python numbers and arrays cannot carry a mark without changing their type. So the run says which
lines ran and in what order, and their syntax says whether the first feeds the second.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradlab._capture.source.sites import Sites
from gradlab._trace.model import NodeId, SiteId
from gradlab._trace.record import Record

_MAX_ESCAPES = 16
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Module)
# The methods by which Python's containers take in values. Any other call may be a logger's.
_STORING = {"append", "appendleft", "extend", "insert", "add", "put", "update", "setdefault"}


class _Place(NamedTuple):
    """A variable or attribute as the source spells it, or its entry under one literal key."""

    name: str
    key: str | None = None

    def includes(self, other: "_Place") -> bool:
        return self.name == other.name and self.key in (None, other.key)


class _Store(NamedTuple):
    """The value of `expression` goes into `place`, instead of what was there or on top of it."""

    place: _Place
    expression: ast.AST
    replaces: bool


@dataclass
class _Escape:
    """What left torch at one site: the cuts behind it and, if it was one float, that object."""

    cuts: frozenset[NodeId]
    value: object


class EscapedValues:
    """Remembers the latest values that left torch, and tells which of them feed a later call."""

    def __init__(self, record: Record, sites: Sites) -> None:
        self._record = record
        self._sites = sites
        self._links: dict[tuple[SiteId, SiteId], bool] = {}
        self.latest: dict[SiteId, _Escape] = {}

    def leave(self, site: SiteId, cuts: frozenset[NodeId], value: object) -> None:
        earlier = self.latest.pop(site, None)
        if earlier is not None and len(earlier.cuts) < _MAX_ESCAPES:
            cuts |= earlier.cuts
        self.latest[site] = _Escape(cuts, value if isinstance(value, float) else None)
        if len(self.latest) > _MAX_ESCAPES:
            del self.latest[next(iter(self.latest))]

    def cuts_entering(self, site: SiteId, value: object) -> frozenset[NodeId]:
        """The cuts behind a number, array or unknown tensor that is used at this site."""
        cuts: frozenset[NodeId] = frozenset()
        for origin, escape in self.latest.items():
            if (origin, site) not in self._links:
                self._links[origin, site] = self._feeds(origin, site, escape.value is not None)
            if self._links[origin, site] or value is escape.value:
                cuts |= escape.cuts
        return cuts

    def _feeds(self, origin: SiteId, use: SiteId, is_float: bool) -> bool:
        """Whether the source code leads from one site to the other, where their stacks part."""
        origins, uses = self._record.stack(origin)[::-1], self._record.stack(use)[::-1]
        parted = next(((a, b) for a, b in zip(origins, uses, strict=False) if a != b), None)
        if parted is None:
            return True
        source, sink = (self._sites.syntax.get(site) for site in parted)
        if source is None or sink is None:
            return False
        if source in ast.walk(sink):
            return True
        last = _enclosing(sink, ast.stmt)
        scope = _enclosing(last.parent, _SCOPES)
        held = _follow(scope.body, set(), source, last)
        if is_float and parted == (origin, use):
            # Here the object's identity answers exactly, whichever branches ran.
            held -= _passes_unchanged(source, sink, scope)
        return _reads(sink, held)


def _enclosing(node: Any, kinds: Any) -> Any:
    while not isinstance(node, kinds):
        node = node.parent
    return node


def _follow(
    block: list[ast.stmt], held: set[_Place], source: ast.AST, last: ast.stmt
) -> set[_Place]:
    """The places that may hold the value of `source` after the block, or on reaching `last`.

    It is not known which branches ran, so a place is cleared only if all of them rebind it.
    """
    for statement in block:
        if (statement.lineno, statement.col_offset) >= (last.lineno, last.col_offset):
            break
        stores = list(_stores(statement))
        filled = {
            store.place
            for store in stores
            if source in ast.walk(store.expression) or _reads(store.expression, held)
        }
        if isinstance(statement, ast.Assign) and source in statement.targets:
            filled |= {store.place for store in stores}  # `array[i] = tensor` itself converts it
        rebound = [store.place for store in stores if store.replaces]
        held = filled | {place for place in held if not any(r.includes(place) for r in rebound)}
        paths = _paths(statement)
        paths = [path for path in paths if any(last in ast.walk(s) for s in path)] or paths
        held = set().union(*(_follow(path, held, source, last) for path in paths))
    return held


def _paths(statement: ast.stmt) -> list[list[ast.stmt]]:
    """The runs of inner statements that it may execute."""
    match statement:
        case ast.If() | ast.For() | ast.While():
            return [statement.body, statement.orelse]
        case ast.With(body=body):
            return [body]
        case ast.Try(body=body, handlers=handlers, orelse=orelse, finalbody=final):
            failures = [done + h.body + final for h in handlers for done in ([], body)]
            return [body + orelse + final, *failures]
        case ast.Match(cases=cases):
            return [[], *(case.body for case in cases)]
    return [[]]


def _stores(statement: ast.stmt) -> Iterator[_Store]:
    """What the statement itself stores, leaving out the statements inside it."""
    match statement:
        case ast.Assign(targets=targets, value=value):
            for target in targets:
                yield from _bind(target, value)
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            yield from _bind(target, value)
        case ast.For(target=target, iter=value):
            yield from _bind(target, value)
        case ast.AugAssign(target=target):
            yield _Store(_place(target), statement, replaces=False)
    own = (child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.expr))
    for node in (node for child in own for node in ast.walk(child)):
        match node:
            case ast.NamedExpr(target=target, value=value):
                yield from _bind(target, value)
            case ast.Call(func=ast.Attribute(value=box, attr=method)) if method in _STORING:
                place = _place(box)
                yield from (_Store(place, argument, replaces=False) for argument in node.args)
                for keyword in node.keywords:
                    keyed = method == "update" and place.key is None and keyword.arg is not None
                    yield _Store(
                        _Place(place.name, keyword.arg) if keyed else place, keyword, keyed
                    )


def _bind(target: ast.expr, value: ast.expr) -> Iterator[_Store]:
    if isinstance(target, ast.Tuple | ast.List):
        values = value.elts if isinstance(value, ast.Tuple | ast.List) else []
        for index, part in enumerate(target.elts):
            yield from _bind(part, values[index] if len(values) == len(target.elts) else value)
    elif isinstance(target, ast.Subscript):
        whole_entry = _key(target) is not None and not isinstance(target.value, ast.Subscript)
        yield _Store(_place(target), value, replaces=whole_entry)
    else:
        yield _Store(_place(target), value, replaces=True)


def _place(node: ast.expr) -> _Place:
    """Where a store into this expression ends up."""
    match node:
        case ast.Subscript(value=ast.Name() | ast.Attribute() as box):
            return _Place(ast.unparse(box), _key(node))
        case ast.Subscript(value=box) | ast.Starred(value=box):
            return _place(box)
        case ast.Call(func=ast.Attribute(value=box, attr="setdefault")):
            return _place(box)
    return _Place(ast.unparse(node))


def _key(node: ast.AST) -> str | None:
    match node:
        case ast.Subscript(slice=ast.Constant(value=str(key))):
            return key
    return None


def _reads(expression: ast.AST, held: set[_Place]) -> bool:
    """Whether the expression mentions any of these places."""
    named: Any = (n for n in ast.walk(expression) if isinstance(n, ast.Name | ast.Attribute))
    read = {_Place(ast.unparse(node), _key(node.parent)) for node in named} if held else set()
    return any(a.includes(b) or b.includes(a) for a in read for b in held)


def _passes_unchanged(source: Any, sink: ast.AST, scope: ast.AST) -> set[_Place]:
    """The `v` of `v = source`, if the sink takes it bare and nothing is computed back into it."""
    match source.parent:
        case ast.Assign(targets=[ast.Name(id=name)]):
            variable = {_Place(name)}
            nested = (n for n in ast.iter_child_nodes(sink) if not isinstance(n, ast.Name))
            stores = (s for n in ast.walk(scope) if isinstance(n, ast.stmt) for s in _stores(n))
            own = (store.expression for store in stores if store.place in variable)
            if not any(_reads(expression, variable) for expression in (*nested, *own)):
                return variable
    return set()
