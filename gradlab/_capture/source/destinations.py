"""Reads from the syntax where an expression's value goes: a variable, a dict, or the caller."""

import ast
import functools
import itertools
from collections.abc import Iterator
from typing import Any

_Items = ast.Tuple | ast.List
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def target_of(node: ast.AST | None) -> str | None:
    """The `x` of `x = node`."""
    target = node.target if isinstance(node, ast.AugAssign) else _assigned_to(node)
    return None if target is None or isinstance(target, _Items) else _name(target)


def targets_of(node: ast.AST) -> tuple[str | None, ...]:
    """The `a` and `b` of `a, b = node`, as far as a starred one. `_` is no name."""
    names: list[str | None] = []
    for target in getattr(_assigned_to(node), "elts", ()):
        if isinstance(target, ast.Starred):
            break
        is_name = not isinstance(target, _Items) and _name(target).strip("_")
        names.append(_name(target) if is_name else None)
    return tuple(names)


def is_assigned_to(node: ast.AST, path: str) -> bool:
    """Whether it is the value of `path = node`, where `path` is spelled in full."""
    return (target := _assigned_to(node)) is not None and ast.unparse(target) == path


def _assigned_to(node: Any) -> ast.expr | None:
    parent: Any = getattr(node, "parent", None)
    if isinstance(parent, ast.Assign) and parent.value is node:
        return parent.targets[0]
    if isinstance(parent, ast.AnnAssign | ast.NamedExpr) and parent.value is node:
        return parent.target
    if isinstance(parent, ast.IfExp) and parent.test is not node:
        return _assigned_to(parent)
    if isinstance(parent, ast.Tuple):  # `a, b = x, y`
        names = _assigned_to(parent)
        if isinstance(names, ast.Tuple) and len(names.elts) == len(parent.elts):
            return names.elts[parent.elts.index(node)]
    return None


def _name(target: ast.expr) -> str:
    return ast.unparse(target).removeprefix("self.")


def key_of(node: Any) -> str | None:
    """The "kl" of `{"kl": node}`, `dict(kl=node)` or `losses["kl"] = node`."""
    parent: Any = getattr(node, "parent", None)
    key = None
    if isinstance(parent, ast.Dict) and node in parent.values:
        key = parent.keys[parent.values.index(node)]
    elif isinstance(parent, ast.keyword):
        called = getattr(node.parent.parent, "func", None)
        return parent.arg if getattr(called, "id", None) in ("dict", "OrderedDict") else None
    elif isinstance(target := _assigned_to(node), ast.Subscript):
        key = target.slice
    return key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else None


def how_returned(node: Any) -> tuple[bool, int | None]:
    """Whether its function returns the value by itself, or else where in a tuple.

    A value in a variable counts if every `return` that can follow it treats that variable alike.
    """
    parent: Any = getattr(node, "parent", None)
    if isinstance(parent, ast.Return | ast.Lambda):
        return True, None
    if isinstance(parent, _Items) and isinstance(getattr(parent, "parent", None), ast.Return):
        return False, _position(parent, [item is node for item in parent.elts])
    if (name := target_of(node)) is None:
        return False, None
    ways = {_way_of(name, statement.value) for statement in _returns_after(node)}
    return ways.pop() if len(ways) == 1 else (False, None)


def _way_of(name: str, value: ast.expr | None) -> tuple[bool, int | None]:
    if isinstance(value, _Items):
        return False, _position(value, [getattr(item, "id", None) == name for item in value.elts])
    return getattr(value, "id", None) == name, None


def _position(items: _Items, matches: list[bool]) -> int | None:
    is_known = any(matches) and not any(isinstance(item, ast.Starred) for item in items.elts)
    return matches.index(True) if is_known else None


def _returns_after(node: Any) -> Iterator[ast.Return]:
    """Up to the first that is sure to be reached."""
    around = [node]
    while not isinstance(around[-1], _FUNCTIONS):
        if (parent := getattr(around[-1], "parent", None)) is None:
            return
        around.append(parent)
    for statement in _returns(around[-1]):
        if statement.lineno >= node.lineno:
            yield statement
            if any(statement in block for block in _blocks_that_hold(around)):
                return


def _blocks_that_hold(around: list[Any]) -> Iterator[list[ast.stmt]]:
    for inner, outer in itertools.pairwise(around):
        blocks = (value for _, value in ast.iter_fields(outer) if isinstance(value, list))
        yield from (block for block in blocks if inner in block)


@functools.lru_cache(maxsize=256)
def _returns(function: ast.AST) -> list[ast.Return]:
    """Its own, in order."""
    found, pending = [], [*ast.iter_child_nodes(function)]
    while pending:
        if isinstance(node := pending.pop(), ast.Return):
            found.append(node)
        elif not isinstance(node, (*_FUNCTIONS, ast.expr)):
            pending += ast.iter_child_nodes(node)
    return sorted(found, key=lambda statement: statement.lineno)
