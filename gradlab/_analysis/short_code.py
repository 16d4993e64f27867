"""Shortens an expression until it can head a column."""

import ast
import re

LIMIT = 28
_PREFIXES = re.compile(r"(?<![\w.])(?:(?:torch|nn|functional|F|self)\.)+")
_ARGUMENTS = re.compile(r"(?<=\w)\([^()]{4,}\)")
_LAST_METHOD = re.compile(r"(?<=\))\.\w+\([^()]*\)$")


def short_code(code: str) -> str:
    """Drops prefixes such as `torch.`, the innermost operands, then the last methods.

    A variable's name stays.
    """
    if len(code) <= LIMIT or not re.search(r"[ (]", code):
        return code
    code = _PREFIXES.sub("", code)
    try:
        tree = ast.parse(code, mode="eval").body
    except (SyntaxError, ValueError, RecursionError):  # it was cut short already
        return code if len(code) <= LIMIT else code[: LIMIT - 3] + "..."
    for depth in range(8, 0, -1):
        if len(code) <= LIMIT:
            break
        _prune(tree, depth)
        code = re.sub(r"\.\.\.(, (\w+=)?\.\.\.)+", "...", ast.unparse(tree))
    if len(code) > LIMIT:
        code = _ARGUMENTS.sub("(...)", code)
    while len(code) > LIMIT and (shorter := _LAST_METHOD.sub("", code)) != code:
        code = shorter
    return code if len(code) <= LIMIT else code[: LIMIT - 3] + "..."


def _prune(node: ast.AST, depth: int) -> None:
    """Put `...` for what is nested this deep. A chain of methods counts as one level."""

    def operand(child: ast.expr) -> ast.expr:
        if depth > 1:
            _prune(child, depth - 1)
        elif len(ast.unparse(child)) > 3 and not (isinstance(child, ast.Name) and not kept):
            return ast.Constant(...)
        kept.append(child)
        return child

    kept: list[ast.expr] = []
    if isinstance(node, ast.Call):
        _prune(node.func, depth)
        node.args = [operand(argument) for argument in node.args]
        for keyword in node.keywords:
            keyword.value = operand(keyword.value)
    elif isinstance(node, ast.BinOp):
        node.left, node.right = operand(node.left), operand(node.right)
    elif isinstance(node, ast.UnaryOp):
        _prune(node.operand, depth)
    elif isinstance(node, ast.Attribute):
        _prune(node.value, depth)
    elif isinstance(node, ast.Subscript):
        _prune(node.value, depth)
        node.slice = operand(node.slice)
