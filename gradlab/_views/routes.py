"""Which loss trains which module, as a table for the terminal."""

import math
import re
from pathlib import Path

from rich.cells import cell_len
from rich.text import Text

from gradlab._analysis.facts import grouped
from gradlab._analysis.reach import RELAYED, Reach
from gradlab._analysis.route_table import AT_TIMES, Cell, RouteTable, route_table
from gradlab._support.name_patterns import shared_start
from gradlab._support.wording import counted, listing, printable
from gradlab._trace.model import SiteId
from gradlab._trace.record import Record
from gradlab._views import short_table
from gradlab._views.places import brief_places, full_place, users_call
from gradlab._views.short_table import Cells, Column, ShortRow
from gradlab._views.terminal import (
    LONG_LABEL,
    Rows,
    block_lines,
    blocks,
    hanging,
    prefix_once,
    stacked,
)

_STYLES = {"reached": "green", "partly": "cyan", "cut": "bold yellow", "cannot tell": "magenta"}
_MEANINGS = {
    "partly": "partly: it reaches only some of the module's parameters",
    "cut": "cut: the module shapes the loss's value, but gets no gradient from it",
}
_TITLE_PREFIX = re.compile(r"(?:\w+[./])*")
_MAX_NOTES = 4
_ROWS = 10  # beyond which like rows are joined
_BLOCKS = 3  # of columns, beyond which columns are joined
_ROWS_IN_BLOCKS = 8
_HEIGHT = 22  # beyond which no further block of columns is begun


def routes_text(record: Record, base: Path, table: RouteTable | None = None) -> Text:
    table = table or route_table(record)
    if not table.rows:
        return stacked([hanging("routes: ", caveat, indent=2) for caveat in table.caveats])
    columns, lines, rows = _fitted(record, table)
    fitting = blocks(rows)[: _most_blocks(lines)]
    drawn = [line for block in fitting for line in (Text(), *block_lines(rows, block))]
    count = sum(map(len, fitting))
    shown = [cells for line in lines for cells in line.cells[:count]]
    notes = [*_legend(record, shown, base), *_column_notes(columns[:count], shown)]
    if left_out := [loss.name for column in columns[count:] for loss in column.losses]:
        cuts = _cuts([cells for line in lines for cells in line.cells[count:]])
        among = f", with {counted(len(cuts), 'cut')}" if cuts else ""
        notes.append(f"not shown: {counted(len(left_out), 'more loss')}{among}")
    if len(columns) < len(table.losses) or left_out or any(" and " in x.label for x in lines):
        notes.append("`--json` and `--html` have every loss and row")
    return stacked(
        [
            Text.assemble(("routes", "bold"), ": which loss sends gradient to which module"),
            *drawn[1:],
            *(_note(note) for note in notes),
            *(hanging("  caution: ", caveat, indent=4) for caveat in table.caveats),
        ]
    )


def _note(note: str) -> Text:
    """It keeps its own indentation when it is wrapped."""
    margin = "  " + note.removesuffix(text := note.lstrip())
    return hanging(margin, text, "dim", indent=len(margin) + 2)


def _fitted(record: Record, table: RouteTable) -> tuple[list[Column], list[ShortRow], Rows]:
    """The fullest form that fits a screen, or else the shortest."""
    apart = short_table.all_columns(table)
    families = short_table.by_family(apart)
    for columns in (apart, families, short_table.by_cells(families)):
        for room in (_ROWS, _ROWS_IN_BLOCKS):  # each block repeats the rows
            lines = short_table.lines(record, table, columns, room)
            rows = _texts(record, columns, lines)
            if (count := len(blocks(rows))) == 1:
                return columns, lines, rows
        if count <= min(_BLOCKS, _most_blocks(lines)):
            break
    return columns, lines, rows


def _most_blocks(lines: list[ShortRow]) -> int:
    """Long names take more lines, which is no reason to leave a loss out."""
    return max(1, _HEIGHT // (len(lines) + 2))


def _texts(record: Record, columns: list[Column], lines: list[ShortRow]) -> Rows:
    rows = [_titles([printable(column.title) for column in columns])]
    weights = [weight_text(column.losses) for column in columns]
    if set(weights) != {"1"}:
        rows.append([Text("(weight)", "dim"), *(Text(weight, "dim") for weight in weights)])
    places = brief_places(record, _cuts([cells for line in lines for cells in line.cells]))
    models = grouped(lines, lambda line: line.names[0].partition(".")[0])
    if any(cell_len(line.label) > LONG_LABEL for line in lines):  # each model's rows go together
        lines = [line for own in models.values() for line in own]
    for line in lines:
        label = line.label + " (part frozen)" * line.partly_frozen
        rows.append([Text(printable(label)), *(_cell(cells, places) for cells in line.cells)])
    return prefix_once(rows)


def _titles(titles: list[str]) -> list[Text]:
    """The prefix of long titles, such as `train/`, stands once before them."""
    shared = _TITLE_PREFIX.findall(shared_start(titles))[0]
    prefix = shared if titles[1:] and max(map(cell_len, titles)) > LONG_LABEL else ""
    rest = (Text(title.removeprefix(prefix), "bold") for title in titles)
    return [Text(prefix and f"{prefix}*", "bold"), *rest]


def weight_text(losses: tuple[Reach, ...]) -> str:
    if any(math.isnan(loss.weight) for loss in losses):
        return "unknown"
    low, high = (f"{end(loss.weight for loss in losses):.3g}" for end in (min, max))
    span = low if low == high else f"{low} to {high}"
    return f"{span} (varies)" if any(loss.varies for loss in losses) else span


def _cell(cells: Cells, places: dict[SiteId, str]) -> Text:
    """Where a column's losses differ, it gives each status that they have."""
    statuses = _ordered(cells)
    cuts = list(dict.fromkeys(places[site] for site in _cuts([cells])))
    text = "/".join(statuses)
    if statuses == ["reached"] and any(cell.reason == AT_TIMES for cell in cells):
        text += ", at times cut" + (f" at {cuts[0]}" if len(cuts) == 1 else "")
        return Text(printable(text), _STYLES["cut"])
    if statuses == ["reached"] and all(cell.reason == RELAYED for cell in cells):
        text += f", {RELAYED}"
    if len(cuts) == 1 and statuses in (["cut"], ["partly"]):
        text = f"cut at {cuts[0]}" if text == "cut" else f"partly, cut at {cuts[0]}"
    return Text(printable(text), _STYLES.get(statuses[0], "dim"))


def _ordered(cells: Cells) -> list[str]:
    order = [*_STYLES, "frozen", "not reached", "unused"]
    return sorted({str(cell.status) for cell in cells}, key=order.index)


def _cuts(shown: list[Cells]) -> list[SiteId]:
    sites = (sorted(c.site for c in cells if c.site is not None) for cells in shown)
    return list(dict.fromkeys(site for listed in sites for site in listed))


def _legend(record: Record, shown: list[Cells], base: Path) -> list[str]:
    cells: set[Cell] = set().union(*shown)
    statuses = {cell.status for cell in cells} | {"cut" for c in cells if c.site is not None}
    notes = [meaning for status, meaning in _MEANINGS.items() if status in statuses]
    places: dict[str, SiteId] = {}
    for key in _cuts(shown):
        places.setdefault(f"  {full_place(record, key, base)}  {record.sites[key].code}", key)
    for place, key in list(places.items())[:_MAX_NOTES]:
        notes.append(place)
        if (call := users_call(record, key)) != key:
            notes.append(f"    from {full_place(record, call, base)}  {record.sites[call].code}")
    if len(places) > _MAX_NOTES:
        notes.append(f"  and {counted(len(places) - _MAX_NOTES, 'more line')}")
    reasons = {cell.reason for cell in cells if cell.status == "not reached"}
    return notes + [f"not reached: {reason}" for reason in sorted(reasons)]


def _column_notes(columns: list[Column], shown: list[Cells]) -> list[str]:
    """Says what each shared column stands for."""
    notes = [
        f"{column.title}: {listing([loss.name for loss in column.losses], 2)}"
        for column in columns
        if column.title.split(", ") != [loss.name for loss in column.losses] and column.losses[1:]
    ]
    if len(notes) > _MAX_NOTES:
        notes = ["a column with * or + stands for several losses"]
    if any(len(_ordered(cells)) > 1 for cells in shown):
        notes.append("a/b: some of the column's losses have the one, and some the other")
    return notes
