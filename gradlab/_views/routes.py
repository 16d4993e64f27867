"""Which loss trains which module, as a table for the terminal."""

import math
from pathlib import Path

from rich.text import Text

from gradlab._analysis.route_table import Cell, Loss, Row, route_table
from gradlab._trace.record import Record
from gradlab._views.grid import MAX_LOSSES, grid
from gradlab._views.prose import hanging, short_path, stacked
from gradlab._wording import counted, printable

_STYLES = {"reached": "green", "partly": "cyan", "cut": "bold yellow", "unused": "dim"}
_MEANINGS = {
    "partly": "partly: it reaches only some of the module's parameters",
    "cut": "cut: the module shapes the loss's value, but gets no gradient from it",
}
_MAX_CUTS = 6


def routes_text(record: Record, base: Path) -> Text:
    table = route_table(record)
    if not table.rows:
        return stacked([hanging("routes: ", caveat, indent=2) for caveat in table.caveats])
    losses = table.losses[:MAX_LOSSES]
    cells = [cell for row in table.rows for cell in row.cells[:MAX_LOSSES]]
    cuts = [record.sites[cell.site] for cell in cells if cell.site is not None]
    header = [[Text(""), *(Text(printable(loss.name), "bold") for loss in losses)]]
    if any(_weight(loss) != "1" for loss in losses):
        header.append([Text("(weight)", "dim"), *(Text(_weight(loss), "dim") for loss in losses)])
    body = [
        [Text(printable(row.module)), *(_cell(record, row, c) for c in row.cells[:MAX_LOSSES])]
        for row in table.rows
    ]
    statuses = {cell.status for cell in cells} | ({"cut"} if cuts else set())
    notes = [meaning for status, meaning in _MEANINGS.items() if status in statuses]
    places = dict.fromkeys(f"  {short_path(s.file, base)}:{s.line}  {s.code}" for s in cuts)
    notes += list(places)[:_MAX_CUTS]
    if hidden := len(table.losses) - len(losses):
        notes.append(f"and {counted(hidden, 'more loss')}; `--json` has them all")
    return stacked(
        [
            Text.assemble(("routes", "bold"), ": which loss sends gradient to which module"),
            *grid([*header, *body]),
            *(hanging("  ", note, "dim", indent=4) for note in notes),
            *(hanging("  caution: ", caveat, indent=4) for caveat in table.caveats),
        ]
    )


def _weight(loss: Loss) -> str:
    if math.isnan(loss.weight):
        return "unknown"
    return f"{loss.weight:.3g}" + (" (varies)" if loss.varies else "")


def _cell(record: Record, row: Row, cell: Cell) -> Text:
    text = "frozen" if row.frozen else str(cell.status)
    if cell.site is not None:
        text += (
            f"{', cut' if cell.status == 'partly' else ''} at line {record.sites[cell.site].line}"
        )
    return Text(text, _STYLES[cell.status])
