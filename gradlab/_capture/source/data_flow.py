"""Reads from source code where a Python value can go: to variables, callers and callees."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_GIVING = (ast.Return, ast.Yield, ast.YieldFrom)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.Module)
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
    part: int | None = None  # only this item of the value, which is being unpacked


@dataclass
class ValueFlow:
    """Where one value is within one function: in an expression's result, or in some places."""

    source: ast.AST | None = None
    parts: set[int] | None = None  # its positions in that result, if that is a tuple
    held: set[_Place] = field(default_factory=set)  # as the function begins
    barred: Collection[str] = ()  # variables that are known to hold something else

    def returned_to(self, call: ast.AST) -> "ValueFlow | None":
        """The flow in the caller, if the function returns or yields the value."""
        scope, parts = _scope(self.source), set[int | None]()
        for result in _results(scope):
            held = self._before(result)
            if isinstance(result, ast.Tuple):
                parts |= {i for i, item in enumerate(result.elts) if self._is_in(item, held)}
            elif self._is_in(result, held):
                parts |= {None} if result is not self.source else self.parts or {None}
        positions = None if None in parts else {part for part in parts if part is not None}
        return ValueFlow(call, positions) if parts else None

    def passed_to(self, call: ast.AST, inside: ast.AST) -> "ValueFlow":
        """The flow in the function that `call` led to, and that holds the expression `inside`."""
        held, callee = self._before(call), _scope(inside)
        if not isinstance(callee, _FUNCTIONS):
            return ValueFlow()
        declared = [a.arg for a in ast.walk(callee.args) if isinstance(a, ast.arg)]
        names = [a.arg for a in (*callee.args.posonlyargs, *callee.args.args)]
        entered = set()
        if _scope(callee) is _scope(call):  # it can read the caller's variables
            entered = {place for place in held if place.name.partition(".")[0] not in declared}
        if not isinstance(call, ast.Call):
            given = names if self._is_in(call, held) else ()
            return ValueFlow(held=entered | set(map(_Place, given)))
        if _takes_self(callee):
            own, *names = names
            owner = ast.unparse(call.func).removesuffix(f".{getattr(callee, 'name', '')}")
            inner = (place for place in held if f"{place.name}.".startswith(f"{owner}."))
            entered |= {_Place(own + place.name[len(owner) :], place.key) for place in inner}
        in_order = not any(isinstance(argument, ast.Starred) for argument in call.args)
        rest = [a.arg for a in (callee.args.vararg, callee.args.kwarg) if a is not None]
        for position, argument in enumerate(call.args):
            if self._is_in(argument, held):
                known = names[position : position + 1] or rest
                entered.update(map(_Place, known if in_order else (*names, *rest)))
        for keyword in call.keywords:
            if self._is_in(keyword, held):
                known = [keyword.arg] if keyword.arg in declared else rest
                entered.update(map(_Place, known if keyword.arg else (*names, *rest)))
        return ValueFlow(held=entered)

    def reaches(self, expression: ast.AST) -> bool:
        return self._is_in(expression, self._before(expression))

    def reaches_changed(self, expression: ast.AST) -> bool:
        """Whether it can arrive as anything but the very object that the source gave."""
        bare = _passes_unchanged(self.source, expression, _scope(expression))
        return self._is_in(expression, self._before(expression) - bare)

    def _is_in(self, expression: ast.AST, held: set[_Place]) -> bool:
        inside = any(node is self.source for node in _walk_values(expression))
        return inside or _reads(expression, held)

    def _before(self, expression: ast.AST) -> set[_Place]:
        """The places that may hold the value as the expression is evaluated."""
        scope, last = _scope(expression), _enclosing(expression, ast.stmt)
        held = {place for place in self.held if place.name not in self.barred}
        if not isinstance(scope, ast.Lambda):
            held = self._follow(scope.body, held, last)
        for node in ast.walk(last):
            for loop in getattr(node, "generators", ()):  # of a comprehension
                if expression in ast.walk(node):
                    held = self._stored([*_bind(loop.target, loop.iter)], held)
        return held

    def _follow(self, block: list[ast.stmt], held: set[_Place], last: ast.stmt) -> set[_Place]:
        """The places that may hold the value after the block, or on reaching `last`.

        It is not known which branches ran, so a place is cleared only if all of them rebind it.
        """
        for statement in block:
            if (statement.lineno, statement.col_offset) >= (last.lineno, last.col_offset):
                break
            stores = list(_stores(statement))
            held = self._stored(stores, held)
            if isinstance(statement, ast.Assign) and self.source in statement.targets:
                held |= {store.place for store in stores}  # `array[i] = tensor` itself converts it
            paths = _paths(statement)
            paths = [path for path in paths if any(last in ast.walk(s) for s in path)] or paths
            held = set().union(*(self._follow(path, held, last) for path in paths))
        return held

    def _stored(self, stores: list[_Store], held: set[_Place]) -> set[_Place]:
        def takes_it(store: _Store) -> bool:
            if store.expression is self.source and self.parts and store.part is not None:
                return store.part in self.parts
            return self._is_in(store.expression, held)

        rebound = [store.place for store in stores if store.replaces]
        kept = {place for place in held if not any(r.includes(place) for r in rebound)}
        return kept | {s.place for s in stores if s.place.name not in self.barred and takes_it(s)}


def evaluated(node: ast.AST) -> ast.AST:
    """What runs when a statement itself does: a loop's header, and not its body."""
    match node:
        case ast.For(iter=header) | ast.AsyncFor(iter=header):
            return header
        case ast.If(test=header) | ast.While(test=header) | ast.Match(subject=header):
            return header
        case ast.With(items=items) | ast.AsyncWith(items=items):
            return items[-1].context_expr
    return node


def share_a_function(first: ast.AST, second: ast.AST) -> bool:
    return _scope(first) is _scope(second)


def _enclosing(node: Any, kinds: Any) -> Any:
    while not isinstance(node, kinds):
        node = node.parent
    return node


def _scope(node: Any) -> Any:
    return _enclosing(node.parent, _SCOPES)


def _takes_self(method: Any) -> bool:
    if isinstance(method, ast.Lambda) or not isinstance(method.parent, ast.ClassDef):
        return False
    static = "staticmethod" in map(ast.unparse, method.decorator_list)
    return not static and bool(method.args.posonlyargs or method.args.args)


def _results(scope: ast.AST) -> Iterator[ast.expr]:
    """The expressions that the function returns or yields."""
    if isinstance(scope, ast.Lambda):
        yield scope.body
    for node in ast.walk(scope):
        if isinstance(node, _GIVING) and node.value is not None and _scope(node) is scope:
            yield node.value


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
        in_order = not any(isinstance(part, ast.Starred) for part in target.elts)
        for index, part in enumerate(target.elts):
            if len(values) == len(target.elts):
                yield from _bind(part, values[index])
            else:
                stores = _bind(part, value)
                yield from (store._replace(part=index if in_order else None) for store in stores)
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
    named: Any = (n for n in _walk_values(expression) if isinstance(n, ast.Name | ast.Attribute))
    read = {_Place(ast.unparse(node), _key(node.parent)) for node in named} if held else set()
    return any(a.includes(b) or b.includes(a) for a in read for b in held)


def _walk_values(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, without the parts that pass on only a size, or choose a branch."""
    match node:
        case ast.Call(func=ast.Name(id="len")) | ast.Attribute(attr="shape" | "ndim" | "dtype"):
            return
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.IfExp) and child is node.test):
            yield from _walk_values(child)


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
