"""Source lines with marked expressions, and the terminal's layout of a message around them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from gradlab._analysis.facts import grouped
from gradlab._support.wording import printable
from gradlab._trace.model import Site
from gradlab._trace.record import Record
from gradlab._views.places import short_path
from gradlab._views.terminal import WIDTH, hanging, stacked

_FRAME = "bold blue"
_WHOLE_STATEMENT = 4  # lines; of a longer statement, only the marked line is shown
_CUT = "..."


@dataclass(frozen=True)
class Mark:
    """An expression to underline, with its label."""

    site: Site
    label: str
    primary: bool = True  # the place to change, as opposed to one that takes part

    def columns(self, line: str) -> tuple[int, int]:
        """Its start and end in its line. A site with no columns stands for the whole line."""
        start = max(self.site.column, len(line) - len(line.lstrip()))
        return start, self.site.end_column if self.site.end_column > start else len(line.rstrip())


@dataclass(frozen=True)
class Excerpt:
    """The marks in one file."""

    file: str  # as it is shown
    source: Mapping[int, str]  # the lines that the trace has
    marks: list[Mark]
    suffix: str = ""  # follows the file and line, as in " in B"


def excerpts(record: Record, marks: Iterable[Mark], base: Path, suffix: str = "") -> list[Excerpt]:
    return [
        Excerpt(short_path(file, base), record.sources.get(file, {}), own, suffix)
        for file, own in grouped(marks, lambda mark: mark.site.file).items()
    ]


def diagnostic_text(
    kind: str, style: str, message: str, files: list[Excerpt], paragraphs: Sequence[tuple[str, str]]
) -> Text:
    """`kind: message`, the marked lines, and each paragraph that has text after its heading."""
    sites = [mark.site for file in files for mark in file.marks]
    gutter = len(str(max((max(site.line, site.lines[1]) for site in sites), default=0)))
    rows = [hanging(Text.assemble((kind, style), ": "), message, "bold", indent=gutter + 3)]
    for index, file in enumerate(files):
        # Never wrapped, so that terminals and editors can follow it.
        place = f"{file.file}:{file.marks[0].site.line}:{file.marks[0].site.column + 1}"
        arrow = f"{'':{gutter}}{':::' if index else '-->'} "
        rows.append(Text.assemble((arrow, _FRAME), printable(place), file.suffix))
        rows += [_bar(gutter), *_marked_lines(file, style, gutter), _bar(gutter)]
    for heading, text in paragraphs:
        if text:
            lead = Text.assemble((f"{'':{gutter}} = ", _FRAME), (heading, "bold"), " ")
            rows.append(hanging(lead, text))
    return stacked(rows)


def _marked_lines(file: Excerpt, style: str, gutter: int) -> list[Text]:
    source = file.source
    numbers = sorted({n for mark in file.marks for n in _statement(mark.site, source)})
    texts = {n: printable(source.get(n, "")).rstrip() for n in numbers}
    margin = min((len(t) - len(t.lstrip(" ")) for t in texts.values() if t), default=0)
    margin = max(0, margin - 4)  # keep one level, which shows that the code is in a block
    room = WIDTH - gutter - 3
    rows = []
    for index, number in enumerate(numbers):
        if index and number > numbers[index - 1] + 1:
            rows.append(Text(_CUT, _FRAME))
        line, text = source.get(number, ""), texts[number][margin:]
        here = [mark for mark in file.marks if mark.site.line == number]
        if not here:
            rows.append(_row(number, gutter, _window(text, 0, 0, room)[0]))
        shown = None
        for mark in here:
            start, end = (max(0, len(printable(line[:i])) - margin) for i in mark.columns(line))
            window, start, end = _window(text or "(source not available)", start, end, room)
            if window != shown:  # a long line is shown again for a mark in another part of it
                rows.append(_row(number, gutter, shown := window))
            rows += _underline(mark, style, start, end, gutter)
    return rows


def _bar(gutter: int) -> Text:
    return Text.assemble((f"{'':{gutter}} |", _FRAME))


def _row(number: int, gutter: int, text: str) -> Text:
    return Text.assemble((f"{number:>{gutter}} |", _FRAME), f" {text}".rstrip())


def _statement(site: Site, source: Mapping[int, str]) -> list[int]:
    first, last = site.lines
    statement = range(first, last + 1) if last - first < _WHOLE_STATEMENT else ()
    return [site.line, *(n for n in statement if n in source)]


def _window(text: str, start: int, end: int, room: int) -> tuple[str, int, int]:
    """The part of the line that fits and shows the span, and the span's cells in it."""
    if cell_len(text) > room and cell_len(text[:end]) > room - len(_CUT):
        skip = 0
        while skip < start and cell_len(text[skip:end]) > room - 2 * len(_CUT):
            skip += max(1, min(start, end - room) - skip)
        if skip > len(_CUT):
            shift = skip - len(_CUT)
            text, start, end = _CUT + text[skip:], start - shift, end - shift
    if cell_len(text) > room:
        text = set_cell_size(text, room - len(_CUT)) + _CUT
    return text, cell_len(text[:start]), cell_len(text[:end])


def _underline(mark: Mark, style: str, start: int, end: int, gutter: int) -> list[Text]:
    symbol, style = ("^", style) if mark.primary else ("-", _FRAME)
    row = _bar(gutter).append(" " * (start + 1)).append(symbol * max(1, end - start), style)
    label = printable(mark.label)
    if not label:
        return [row]
    if row.cell_len + 1 + cell_len(label) <= WIDTH:
        return [row.append(f" {label}", style)]
    offset = max(0, min(start, WIDTH - gutter - 3 - cell_len(label)))
    below = hanging(" " * (gutter + 3 + offset), label, style).split("\n")
    return [row, *(_bar(gutter) + line[gutter + 2 :] for line in below)]
