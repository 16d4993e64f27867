"""Joins the like rows and columns of a routes table, as far as it takes to fit a screen."""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from gradlab._analysis.facts import grouped
from gradlab._analysis.reach import Reach
from gradlab._analysis.route_table import Cell, RouteTable
from gradlab._support.name_patterns import common_prefix, ranges, shared_start
from gradlab._trace.record import Record

_INDEX = re.compile(r"[_./#]?\d+|\[\d+\]")
_LISTED = 30  # the width of names that a shared row still spells out
_TITLE = 24  # and a shared column
_FAMILY = 4

Cells = frozenset[Cell]  # more than one where a column's losses differ


@dataclass(frozen=True)
class Column:
    """One loss, or several that share a column."""

    title: str
    losses: tuple[Reach, ...]
    cells: tuple[Cells, ...]  # one for each row of the whole table


@dataclass
class ShortRow:
    """One row, or several with the same cells."""

    names: tuple[str, ...]
    cells: tuple[Cells, ...]
    whole: bool = False  # the names are all the children of their parent
    partly_frozen: bool = False

    @property
    def label(self) -> str:
        """As in `h.*`, `layer[2-4]` or `net.{body,head}`."""
        if len(self.names) == 1:
            return self.names[0]
        prefix = common_prefix(self.names)
        rest = ["*"] if self.whole else ranges([name.removeprefix(prefix) for name in self.names])
        if len(rest) == 1:
            return prefix + rest[0]
        listed = ",".join(rest) if prefix else ", ".join(rest)
        if len(listed) > _LISTED:
            return f"{self.names[0]} and {len(self.names) - 1} more"
        return f"{prefix}{{{listed}}}" if prefix else listed


def all_columns(table: RouteTable) -> list[Column]:
    return [
        Column(loss.name, (loss,), tuple(frozenset({row.cells[i]}) for row in table.rows))
        for i, loss in enumerate(table.losses)
    ]


def by_family(columns: list[Column]) -> list[Column]:
    """Joins the losses whose names differ only in a number, like `loss_ce` and `loss_ce_0`.

    A few, such as two critics' losses, stay apart: what tells them apart is worth the room.
    """
    sizes = Counter(_INDEX.sub("", column.title) for column in columns)

    def family(column: Column) -> Hashable:
        name = _INDEX.sub("", column.title)
        return name if sizes[name] >= _FAMILY else id(column)

    def title(group: list[Column]) -> str:
        titles = [column.title for column in group]
        start = shared_start(titles).rstrip("0123456789[")
        end = shared_start([t.removeprefix(start)[::-1] for t in titles])[::-1]
        return f"{start}*{end.lstrip('0123456789]')}"

    return _joined_columns(columns, family, title)


def by_cells(columns: list[Column]) -> list[Column]:
    """Joins the losses that have the same cells."""

    def title(group: list[Column]) -> str:
        listed = ", ".join(column.title for column in group)
        first, others = group[0].losses[0].name, sum(len(column.losses) for column in group) - 1
        return listed if len(listed) <= _TITLE else f"{first} +{others}"

    return _joined_columns(columns, lambda column: column.cells, title)


def _joined_columns(
    columns: list[Column], key: Callable[[Column], Hashable], title: Callable[[list[Column]], str]
) -> list[Column]:
    return [
        Column(
            title(group) if group[1:] else group[0].title,
            tuple(loss for column in group for loss in column.losses),
            tuple(frozenset().union(*row) for row in zip(*(c.cells for c in group), strict=True)),
        )
        for group in grouped(columns, key).values()
    ]


def lines(record: Record, table: RouteTable, columns: list[Column], room: int) -> list[ShortRow]:
    """Where there are more rows than `room`, like siblings share one, and then any like rows."""
    lists = {m.name for m in record.modules.values() if m.collection and m.parent is not None}
    found = []
    for index, row in enumerate(table.rows):
        partly = not row.frozen and not all(record.params[p].trainable for p in row.part.params)
        name = f"{row.part.name}.*" if row.part.name in lists else row.part.name
        cells = tuple(column.cells[index] for column in columns)
        found.append(ShortRow(row.part.members or (name,), cells, partly_frozen=partly))
    for scope in (_parent, lambda name: name.partition(".")[0], lambda name: ""):
        if len(found) > room:
            found = _joined_rows(found, scope)
    children = Counter(prefix for line in found for prefix in _prefixes(line))
    for line in found:
        parents = {_parent(name) for name in line.names}
        line.whole = len(parents) == 1 and children[parents.pop()] == 1
    return found


def _joined_rows(found: list[ShortRow], scope: Callable[[str], str]) -> list[ShortRow]:
    """Rows in one `scope`, such as their parent, become one if they have the same cells."""
    joined: dict[Hashable, ShortRow] = {}
    for line in found:
        first = joined.setdefault((scope(line.names[0]), line.cells, line.partly_frozen), line)
        if first is not line:
            first.names += line.names
    return list(joined.values())


def _parent(name: str) -> str:
    return name.removesuffix(".*").rpartition(".")[0]


def _prefixes(line: ShortRow) -> set[str]:
    return {name[:i] for name in line.names for i, char in enumerate(name) if char == "."}
