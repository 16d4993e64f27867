"""The look that terminal views share. The user's names and code are made safe, and wrapped."""

import io
import itertools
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

from gradlab._support.name_patterns import common_prefix
from gradlab._support.wording import printable

WIDTH = 80
_WORD = re.compile(r"(?:`[^`]*`|\S)+")
MAX_LOSSES = 12
LABEL_WIDTH = 40
LONG_LABEL = 24  # beyond which rows go under their common prefix
_COLUMN_WIDTH = 30
_NARROW = 16
_PART = re.compile(r"[^ ./_]*.")  # one word of a name
_NAME = re.compile(r"[^ {(]*")  # the start of a label, before a choice or a remark
_INDENT = "  "  # of a name's later lines
# Where a name may go on in the next line, best first. A number keeps its decimal point.
_BREAKS = (r"(?<= )", r"(?<=[./\\,(])(?!\d+(?![\w.]))", r"(?<=[_-])", r"(?<=[a-z])(?=[A-Z])")

Rows = Sequence[Sequence[Text]]  # of a table: the titles first, and each row's label first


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
        words += _pieces(f"{word} ", room)
    return _filled(words, first_room, room)


def _pieces(text: str, room: int, breaks: Sequence[str] = _BREAKS) -> list[str]:
    """Parts that each fit. Only a single word that is longer than a line is chopped."""
    if cell_len(text.rstrip()) <= room:
        return [text]
    if not breaks:
        return chop_cells(text, room)
    parts = re.split(breaks[0], text)
    return [piece for part in parts if part for piece in _pieces(part, room, breaks[1:])]


def _filled(pieces: list[str], first_room: int, room: int) -> list[str]:
    lines = [""]
    for piece in pieces:
        if cell_len((lines[-1] + piece).rstrip()) > (room if lines[1:] else first_room):
            lines.append("")
        lines[-1] += piece
    return [line.rstrip() for line in lines]


def grid(rows: Rows) -> list[Text]:
    """Columns that do not fit go on in another block, under the same labels."""
    lines, rows = [], prefix_once(rows)
    for block in blocks(rows):
        lines += [Text(), *block_lines(rows, block)]
    return lines[1:]


def prefix_once(rows: Rows) -> Rows:
    """Puts long labels under the prefix that they share with their neighbours.

    Where a label is still too long for its column, it is done again below that prefix.
    """
    labels = _outline([row[0].plain for row in rows[1:]], LONG_LABEL)
    found, own = [rows[0]], iter(rows[1:])
    for label, is_heading in labels:
        row = [Text("", "dim")] * len(rows[0]) if is_heading else next(own)
        found.append([Text(label, row[0].style), *row[1:]])
    return found


def _outline(labels: list[str], room: int) -> list[tuple[str, bool]]:
    """The lines for the labels, and whether each is a heading."""
    lines = []
    for _, neighbours in itertools.groupby(labels, lambda label: label.partition(".")[0]):
        group = [*neighbours]
        prefix = common_prefix([_NAME.findall(label)[0] for label in group])
        if prefix and group[1:] and max(map(cell_len, group)) > room:
            rest = [label.removeprefix(prefix) for label in group]
            inner = _outline(rest, max(room, LABEL_WIDTH) - len(_INDENT))
            lines += [(prefix, True), *((_INDENT + text, heads) for text, heads in inner)]
        else:
            lines += [(label, False) for label in group]
    return lines


def blocks(rows: Rows) -> list[list[int]]:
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


def block_lines(rows: Rows, columns: list[int]) -> list[Text]:
    """A name that is too long for its column goes on in the next line, so none is elided."""
    widths, lines = _widths(rows), []
    for row in rows:
        if _is_heading(row):
            parts = _wrapped(row[0].plain, WIDTH - 2, indent="")
            lines += [Text(f"  {part}", row[0].style) for part in parts]
            continue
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


def _is_heading(row: Sequence[Text]) -> bool:
    """A label with no cells has the whole line."""
    return not any(cell.plain for cell in row[1:])


def _widths(rows: Rows) -> list[int]:
    """Where all columns fit with room to spare, those that would wrap get it, the labels first."""
    columns = [*zip(*(row for row in rows if not _is_heading(row)), strict=True)]
    wanted = [max(cell.cell_len for cell in column) for column in columns]
    widths = [min(LABEL_WIDTH, wanted[0]), *map(_least_width, columns[1:])]
    for index, width in enumerate(wanted):
        spare = WIDTH - sum(widths) - 2 * len(widths)
        widths[index] = min(width, widths[index] + max(0, spare))
    return widths


def _least_width(column: Sequence[Text]) -> int:
    """A title that has to wrap anyway wraps narrowly, so that more columns fit."""
    title, *cells = (cell.cell_len for cell in column)
    if title > _COLUMN_WIDTH:
        title = max(_NARROW, *(cell_len(_INDENT + word) for word in _PART.findall(column[0].plain)))
    return min(_COLUMN_WIDTH, max([title, *cells]))


def _wrapped(text: str, width: int, indent: str = _INDENT) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    margin = text.removesuffix(name := text.lstrip())
    room = width - len(margin + indent)
    first, *later = _filled(_pieces(name, room), room + len(indent), room)
    return [margin + first, *(margin + indent + line for line in later)]
