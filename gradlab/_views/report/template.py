"""Fills the templates in assets/, with the filters that keep the user's text as text."""

from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup

from gradlab._support.wording import printable
from gradlab._views.excerpt import Excerpt

_ASSETS = Path(__file__).with_name("assets")
_CONTEXT = 2  # lines on each side of a mark, where the trace has them


@dataclass(frozen=True)
class SourceLine:
    """One line of a source excerpt, split around its marked part."""

    number: int
    before: str
    marked: str = ""
    after: str = ""
    label: str = ""
    primary: bool = False


def filled(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(prose=_prose, printable=printable, dotted=_dotted, lines=_lines)
    return environment.get_template(template).render(style=asset("page.css"), **values)


def asset(name: str) -> Markup:
    return Markup((_ASSETS / name).read_text(encoding="utf-8"))


def _dotted(name: str) -> Markup:
    """A module's name, which may wrap after its dots."""
    return Markup(".<wbr>").join(printable(name).split("."))


def _prose(text: str) -> Markup:
    """A rule's text, with what it put in backticks as code."""
    parts = printable(text).split("`")
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part
        for index, part in enumerate(parts)
    )


def _lines(file: Excerpt) -> list[SourceLine]:
    marked = {mark.site.line for mark in file.marks}
    near = {n for line in marked for n in range(line - _CONTEXT, line + _CONTEXT + 1)}
    lines = []
    for number in sorted(marked | (near & file.source.keys())):
        text = file.source.get(number, "(source not available)").rstrip()
        if number not in marked:
            lines.append(SourceLine(number, printable(text)))
        for mark in file.marks:  # a line is repeated for each of its marks, as they may overlap
            if mark.site.line == number:
                start, end = mark.columns(text)
                before, inside, after = map(printable, (text[:start], text[start:end], text[end:]))
                lines.append(SourceLine(number, before, inside, after, mark.label, mark.primary))
    return lines
