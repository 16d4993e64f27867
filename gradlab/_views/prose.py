"""Text that holds the user's names and code, made safe and wrapped to a terminal's width."""

import re
from pathlib import Path

from rich.cells import cell_len, chop_cells
from rich.text import Text

from gradlab._support.wording import printable
from gradlab._views.terminal import WIDTH

_WORD = re.compile(r"(?:`[^`]*`|\S)+")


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


def short_path(file: str, base: Path) -> str:
    path = Path(file)
    return str(path.relative_to(base)) if path.is_relative_to(base) else file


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
