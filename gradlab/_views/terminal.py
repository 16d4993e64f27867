"""The look that terminal views share. The user's names and code are made safe, and wrapped."""

import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from rich import box
from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gradlab._support.wording import printable

WIDTH = 80
_WORD = re.compile(r"(?:`[^`]*`|\S)+")
MAX_LOSSES = 12
LABEL_WIDTH = 40
_COLUMN_WIDTH = 30
_PIECE = re.compile(r"[^._ ]*[._ ]+|.+")


def console() -> Console:
    """A console on stdout. Markup is off, so a name such as `layers[b]` stays text."""
    result = Console(markup=False, highlight=False, emoji=False)
    result.width = min(result.width, WIDTH)
    return result


def rendered(text: Text, colour: bool) -> str:
    """Text that has been wrapped already, with ANSI colours or none."""
    buffer = io.StringIO()
    console = Console(file=buffer, color_system="standard" if colour else None, force_jupyter=False)
    console.print(text, end="", soft_wrap=True)
    return buffer.getvalue()


def captured(show: Callable[[Console], None]) -> str:
    """What `show` prints on a console of full width, as plain text."""
    buffer, plain = io.StringIO(), {"markup": False, "highlight": False, "emoji": False}
    show(Console(file=buffer, width=WIDTH, color_system=None, force_jupyter=False, **plain))  # type: ignore[arg-type]
    return buffer.getvalue().strip("\n")


def takes_colour(stream: TextIO | None) -> bool:
    """Whether ANSI codes may be written straight to it. An old Windows console would show them."""
    try:
        probe = Console(file=stream)
        return bool(stream and probe.color_system) and not probe.legacy_windows
    except (AttributeError, ValueError):  # closed, or no stream at all
        return False


def section(console: Console, title: str, text: str = "") -> None:
    console.print()
    console.print(Text(title, "bold cyan"))
    if text:
        console.print(Text(text))


def quote(console: Console, text: str) -> None:
    console.print(Padding(Text(text, "red"), (0, 0, 0, 2), expand=False))


def table(console: Console, columns: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """Labels on the left, values on the right. A narrow terminal wraps a cell, never cuts it."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for index, title in enumerate(columns):
        grid.add_column(Text(title), justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    console.print(grid)


def show_files(console: Console, files: Mapping[str, Sequence[Path]]) -> None:
    section(console, "Files written")
    width = max(map(len, files))
    for label, paths in files.items():
        for index, path in enumerate(paths):
            # Unwrapped, so that a long path can still be clicked or copied.
            console.print(Text(f"{'' if index else label:{width}}  {path}"), soft_wrap=True)


def hanging(lead: str | Text, text: str, style: str = "", indent: int | None = None) -> Text:
    """`lead`, then the text, whose later lines are indented to match unless `indent` is given."""
    result = Text.assemble(lead)
    start = result.cell_len
    indent = start if indent is None else indent
    lines: list[str] = []
    for paragraph in text.split("\n"):
        lines += _wrap(printable(paragraph), WIDTH - (indent if lines else start), WIDTH - indent)
    return result.append(("\n" + " " * indent).join(lines), style)


def stacked(lines: list[Text]) -> Text:
    return Text("\n").join(lines)


def _wrap(text: str, first_room: int, room: int) -> list[str]:
    """Code in backticks stays on one line where it can, so that it can be copied."""
    if cell_len(text) <= first_room:
        return [text]
    words = []
    for word in _WORD.findall(text):
        if cell_len(word) <= room:
            words.append(word)
        else:
            words += [piece for part in word.split() for piece in chop_cells(part, room)]
    lines = [""]
    for word in words:
        longer = f"{lines[-1]} {word}".lstrip()
        if cell_len(longer) <= (room if lines[1:] else first_room):
            lines[-1] = longer
        else:
            lines.append(word)
    return lines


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
