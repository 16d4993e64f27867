"""Lays out a table of modules against losses within the terminal's width."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from gradlab._views.terminal import WIDTH

MAX_LOSSES = 12
_LABEL_WIDTH = 34
_COLUMN_WIDTH = 24


def grid(rows: Sequence[Sequence[Text]]) -> list[Text]:
    """Columns that do not fit go on in another block, under the same labels."""
    labels, *columns = (
        _fitted(column, _COLUMN_WIDTH if index else _LABEL_WIDTH)
        for index, column in enumerate(zip(*rows, strict=True))
    )
    blocks: list[list[Text]] = []
    for column in columns:
        if not blocks or blocks[-1][0].cell_len + 2 + column[0].cell_len > WIDTH:
            blocks.append([Text.assemble("  ", label) for label in labels])
        for line, cell in zip(blocks[-1], column, strict=True):
            line.append("  ").append_text(cell)
    lines = [line for block in blocks for line in (Text(), *block)][1:]
    for line in lines:
        line.rstrip()
    return lines


def _fitted(column: Sequence[Text], limit: int) -> list[Text]:
    """Cells of one width. A long name loses its middle, since its ends tell it from others."""
    width = min(limit, max(cell.cell_len for cell in column))
    cells = []
    for cell in column:
        text = cell.plain
        keep = min(len(text), width) // 2
        while cell_len(text) > width:
            keep -= 1
            text = f"{cell.plain[:keep]}..{cell.plain[-keep:]}"
        cells.append(Text.assemble((text, cell.style), " " * (width - cell_len(text))))
    return cells
