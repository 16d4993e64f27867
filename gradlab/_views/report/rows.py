"""The routes table as a tree, whose rows open down to single layers."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from gradlab._analysis.route_table import RouteTable, Row, inner_rows
from gradlab._trace.record import Record

_OPENING_ROWS = 24


@dataclass(eq=False)
class Branch:
    """A row of the table, with the rows that it opens into."""

    row: Row
    depth: int = 0
    inside: list["Branch"] = field(default_factory=list)
    open: bool = False
    hidden: bool = False  # a row above it is closed


def branches(
    record: Record, table: RouteTable, room: int, opened: bool
) -> tuple[list[Branch], int]:
    """About `room` rows in their order, and how many of them have parts that did not fit.

    `opened` opens the outer modules, for figures that differ within a row whose routes do not.
    """
    top = [Branch(row) for row in table.rows]
    pending, count, visible, shut = deque(top), len(top), len(top), 0
    while pending:
        branch = pending.popleft()
        rows = inner_rows(record, table, branch.row, room - count)
        if rows is None:
            shut += 1
            continue
        count += len(rows)
        is_block = branch.row.module.rpartition(".")[2].isdecimal()
        fits = visible + len(rows) <= _OPENING_ROWS
        branch.open = opened and bool(rows) and fits and not (branch.hidden or is_block)
        visible += len(rows) * branch.open
        branch.inside = [Branch(row, branch.depth + 1, hidden=not branch.open) for row in rows]
        pending += branch.inside
    return [*_in_order(top)], shut


def _in_order(level: list[Branch]) -> Iterator[Branch]:
    for branch in level:
        yield branch
        yield from _in_order(branch.inside)
