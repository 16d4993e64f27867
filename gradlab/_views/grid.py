"""Lays out a table of modules against losses within the terminal's width."""

import re
from collections.abc import Sequence

from rich.cells import cell_len, chop_cells
from rich.text import Text

from gradlab._views.terminal import WIDTH

MAX_LOSSES = 12
LABEL_WIDTH = 40
_COLUMN_WIDTH = 30
_PIECE = re.compile(r"[^._ ]*[._ ]+|.+")


def grid(rows: Sequence[Sequence[Text]]) -> list[Text]:
    """Columns that do not fit go on in another block, under the same labels."""
    lines = []
    for block in blocks(rows):
        lines += [Text(), *block_lines(rows, block)]
    return lines[1:]


def blocks(rows: Sequence[Sequence[Text]]) -> list[list[int]]:
    """The columns that fit side by side, after the labels of column 0."""
    label, *widths = _widths(rows)
    found: list[list[int]] = []
    used = 0
    for index, width in enumerate(widths, 1):
        if not found or used + 2 + width > WIDTH:
            found.append([])
            used = 2 + label
        found[-1].append(index)
        used += 2 + width
    return found


def block_lines(rows: Sequence[Sequence[Text]], columns: list[int]) -> list[Text]:
    """A name that is too long for its column goes on in the next line, so none is elided."""
    widths, lines = _widths(rows), []
    for row in rows:
        cells = [
            (row[i].style, _wrapped(row[i].plain, widths[i]), widths[i]) for i in (0, *columns)
        ]
        for level in range(max(len(texts) for _, texts, _ in cells)):
            line = Text()
            for style, texts, width in cells:
                text = "".join(texts[level : level + 1])
                line.append("  ").append(text, style).append(" " * (width - cell_len(text)))
            line.rstrip()
            lines.append(line)
    return lines


def _widths(rows: Sequence[Sequence[Text]]) -> list[int]:
    return [
        min(_COLUMN_WIDTH if index else LABEL_WIDTH, max(cell.cell_len for cell in column))
        for index, column in enumerate(zip(*rows, strict=True))
    ]


def _wrapped(text: str, width: int) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    lines = [""]
    for piece in (part for whole in _PIECE.findall(text) for part in chop_cells(whole, width - 2)):
        if cell_len(lines[-1] + piece) > width:
            lines.append("  ")
        lines[-1] += piece
    return lines
