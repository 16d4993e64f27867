"""The look that terminal views share."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

WIDTH = 80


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
