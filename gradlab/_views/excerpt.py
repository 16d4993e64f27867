"""Lines of one source file, with expressions underlined and labelled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text

from gradlab._support.wording import printable
from gradlab._trace.model import Site
from gradlab._views.prose import hanging
from gradlab._views.terminal import WIDTH

FRAME = "bold blue"
_WHOLE_STATEMENT = 4  # lines; of a longer statement, only the marked line is shown
_CUT = "..."


@dataclass(frozen=True)
class Mark:
    """An underline in a source excerpt, with its label."""

    site: Site
    label: str
    symbol: str
    style: str


def excerpt(source: Mapping[int, str], marks: Sequence[Mark], gutter: int) -> list[Text]:
    numbers = sorted({n for mark in marks for n in _lines(mark.site, source)})
    texts = {n: printable(source.get(n, "")).rstrip() for n in numbers}
    margin = min((len(t) - len(t.lstrip(" ")) for t in texts.values() if t), default=0)
    margin = max(0, margin - 4)  # keep one level, which shows that the code is in a block
    room = WIDTH - gutter - 3
    rows = []
    for index, number in enumerate(numbers):
        if index and number > numbers[index - 1] + 1:
            rows.append(Text(_CUT, FRAME))
        here = [mark for mark in marks if mark.site.line == number]
        spans = [_span(source.get(number, ""), mark.site, margin) for mark in here]
        text = texts[number][margin:] or ("(source not available)" if here else "")
        shown = None
        for mark, (start, end) in zip(here, spans, strict=True) if here else ():
            window, start, end = _window(text, start, end, room)
            if window != shown:  # a long line is shown again for a mark in another part of it
                rows.append(_row(number, gutter, shown := window))
            rows += _underline(mark, start, end, gutter)
        if shown is None:
            rows.append(_row(number, gutter, _window(text, 0, 0, room)[0]))
    return rows


def bar(gutter: int) -> Text:
    return Text.assemble((f"{'':{gutter}} |", FRAME))


def _row(number: int, gutter: int, text: str) -> Text:
    return Text.assemble((f"{number:>{gutter}} |", FRAME), f" {text}".rstrip())


def _lines(site: Site, source: Mapping[int, str]) -> list[int]:
    first, last = site.lines
    statement = range(first, last + 1) if last - first < _WHOLE_STATEMENT else ()
    return [site.line, *(n for n in statement if n in source)]


def _span(line: str, site: Site, margin: int) -> tuple[int, int]:
    """The site's characters in the line as it is shown. With no columns, the whole line."""
    start = max(site.column, len(line) - len(line.lstrip()))
    end = site.end_column if site.end_column > start else len(line.rstrip())
    return max(0, len(printable(line[:start])) - margin), len(printable(line[:end])) - margin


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
        text = text[:room]
        while cell_len(text) > room - len(_CUT):
            text = text[:-1]
        text += _CUT
    return text, cell_len(text[:start]), cell_len(text[:end])


def _underline(mark: Mark, start: int, end: int, gutter: int) -> list[Text]:
    row = bar(gutter).append(" " * (start + 1))
    row.append(mark.symbol * max(1, end - start), mark.style)
    label = printable(mark.label)
    if not label:
        return [row]
    if row.cell_len + 1 + cell_len(label) <= WIDTH:
        return [row.append(f" {label}", mark.style)]
    offset = max(0, min(start, WIDTH - gutter - 3 - cell_len(label)))
    below = hanging(" " * (gutter + 3 + offset), label, mark.style).split("\n")
    return [row, *(bar(gutter) + line[gutter + 2 :] for line in below)]
