"""Decides which terms are repeats of one loss, and what each loss is called."""

import ast
import re
from collections.abc import Container, Hashable, Iterable, Sequence
from pathlib import PurePath

from gradlab._analysis.facts import grouped
from gradlab._analysis.reach import Reach
from gradlab._analysis.terms import stem
from gradlab._trace.model import SiteId
from gradlab._trace.record import Record

_LONGEST = 28  # characters
_SHORT_LIST = 12  # entries
_PREFIXES = re.compile(r"(?<![\w.])(?:(?:torch|nn|functional|F|self)\.)+")
_ARGUMENTS = re.compile(r"(?<=\w)\([^()]{4,}\)")
_LAST_METHOD = re.compile(r"(?<=\))\.\w+\([^()]*\)$")


def columns(record: Record, reaches: list[Reach]) -> list[Reach]:
    """Joins the calls of one line, and gives each result a short name of its own."""
    joined = _same_line(record, reaches)
    for reach in joined:
        reach.name = short_code(reach.name)
    _name_apart(record, joined)
    return joined


def join_repeats(
    record: Record, reaches: Iterable[Reach], sequences: Container[SiteId | None]
) -> list[Reach]:
    """Joins time steps, of which the early ones may not use all that the late ones do.

    A loop over different heads gives losses that each have parameters of their own: those stay.
    `sequences` are the expressions that some passes repeat more often than others.
    """
    reaches, absorbed = list(reaches), set()
    apart = _lists_of_terms(reaches, sequences)
    for (name, site), group in grouped(reaches, _expression).items():
        if name in apart:
            continue
        linked = [_linked(record, reach) for reach in group]
        shared = frozenset.intersection(*linked)  # left out, to keep the comparisons short
        firsts: list[tuple[Reach, set[str]]] = []
        for reach, own in zip(group, (names - shared for names in linked), strict=True):
            for first, theirs in firsts:
                if site in sequences or own <= theirs or theirs <= own:
                    first.absorb(reach)
                    first.name = name
                    theirs.update(own)
                    absorbed.add(id(reach))
                    break
            else:
                firsts.append((reach, set(own)))
    return [reach for reach in reaches if id(reach) not in absorbed]


def _lists_of_terms(reaches: list[Reach], sequences: Container[SiteId | None]) -> set[str]:
    """Short lists that several lines fill alike in each pass, as with an equation's conditions."""
    entries = (reach for reach in reaches if stem(reach.name) != reach.name)
    found = set()
    for name, group in grouped(entries, lambda reach: stem(reach.name)).items():
        sites = {_expression(reach)[1] for reach in group}
        is_fixed = len({reach.name for reach in group}) == len(group) <= _SHORT_LIST
        if is_fixed and len(sites) > 1 and not any(site in sequences for site in sites):
            found.add(name)
    return found


def _expression(reach: Reach) -> tuple[str, SiteId | None]:
    name, site, _ = reach.keys[0]
    return stem(name), site


def _linked(record: Record, reach: Reach) -> frozenset[str]:
    """Names, and not ids: a model that is built anew has other parameters of the same names."""
    return frozenset(record.by_name([*reach.reached, *reach.hidden]))


def _same_line(record: Record, reaches: list[Reach]) -> list[Reach]:
    """Joins the calls of one expression from different places, if their routes are the same."""
    merged: dict[Hashable, Reach] = {}
    for reach in reaches:
        place = [(record.sites[s].file, record.sites[s].line) for s in reach.stack[:1]]
        cut = frozenset(record.by_name(reach.cut.keys() - reach.reached))
        frozen = frozenset(record.by_name(reach.frozen - reach.reached))
        key = (reach.name, tuple(place), _linked(record, reach), cut, frozen)
        if (first := merged.setdefault(key, reach)) is not reach:
            first.absorb(reach)
    return list(merged.values())


def _name_apart(record: Record, reaches: list[Reach]) -> None:
    for name, group in grouped(reaches, lambda reach: reach.name).items():
        if len(group) == 1:
            continue
        marks = telling_marks(record, [reach.stack for reach in group])
        for reach, mark in zip(group, marks, strict=True):
            reach.name = name + mark


def telling_marks(record: Record, stacks: Sequence[Sequence[SiteId]]) -> list[str]:
    """What tells namesakes apart: their `telling_lines`, or else numbers."""
    if lines := telling_lines(record, stacks):
        return [f" ({line})" for line in lines]
    return [f"#{number}" for number in range(1, len(stacks) + 1)]


def telling_lines(record: Record, stacks: Sequence[Sequence[SiteId]]) -> list[str] | None:
    """The innermost lines in which all the stacks differ."""
    for level in zip(*stacks, strict=False):
        if len(set(lines := line_names(record, level))) == len(stacks):
            return lines
    return None


def line_names(record: Record, keys: Sequence[SiteId]) -> list[str]:
    """`line 7` where all are in the script itself, and otherwise `net.py:7`."""
    sites = [record.sites[key] for key in keys]
    if len({site.file for site in sites}) == 1 and _is_in_script(record, keys[0]):
        return [f"line {site.line}" for site in sites]
    return [f"{PurePath(site.file).name}:{site.line}" for site in sites]


def _is_in_script(record: Record, site: SiteId) -> bool:
    """Whether it is in the outermost file, where a bare line number would be looked for."""
    files = [record.sites[key].file for key in record.stack(site)]
    return files[0] == next((file for file in reversed(files) if file[:1] != "<"), files[0])


def short_code(code: str) -> str:
    """Shorten an expression until it can head a column. A variable's name stays.

    It drops prefixes such as `torch.`, the innermost operands, then the last methods.
    """
    if len(code) <= _LONGEST or not re.search(r"[ (]", code):
        return code
    code = _PREFIXES.sub("", code)
    try:
        tree = ast.parse(code, mode="eval").body
    except (SyntaxError, ValueError, RecursionError):  # it was cut short already
        return code if len(code) <= _LONGEST else code[: _LONGEST - 3] + "..."
    for depth in range(8, 0, -1):
        if len(code) <= _LONGEST:
            break
        _prune(tree, depth)
        code = re.sub(r"\.\.\.(, (\w+=)?\.\.\.)+", "...", ast.unparse(tree))
    if len(code) > _LONGEST:
        code = _ARGUMENTS.sub("(...)", code)
    while len(code) > _LONGEST and (shorter := _LAST_METHOD.sub("", code)) != code:
        code = shorter
    return code if len(code) <= _LONGEST else code[: _LONGEST - 3] + "..."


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
