"""Renders DOT with the Graphviz that pygraphviz bundles, so that no `dot` is needed.

Where pygraphviz has no wheel, and so was not installed, the system's Graphviz stands in.
"""

import html
import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import graphviz

from gradlab._support.files import write_atomically
from gradlab._support.stderr import filtered_stderr

# Graphviz keeps global state, and so does the redirection of stderr.
_ONE_AT_A_TIME = threading.Lock()
# Graphviz 14.1 frees an uninitialised pointer for a label whose first line is empty, as torchviz
# writes for an unnamed tensor. A space there looks the same.
_EMPTY_FIRST_LINE = re.compile(r'(?<=label=")(?=\n|\\[nlr])')
_TEXT = re.compile(r'<text ([^>]*font-size="([\d.]+)"[^>]*)>([^<]*)</text>')


class NoGraphviz(ImportError):
    """Nothing here can lay a graph out. The message says what to install."""


def render(digraph: graphviz.Digraph, format: str) -> bytes:
    """The picture as "svg", "png", "pdf" or another Graphviz format."""
    return _lay_out(digraph.source, digraph.engine, format)


def literal(text: str) -> str:
    """A user's words, escaped so that a quoted DOT string shows them as they are."""
    visible = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return graphviz.escape(visible.replace("&", "&amp;"))


class Digraph(graphviz.Digraph):
    """A `graphviz.Digraph` whose `pipe`, `render` and notebook display need no `dot`."""

    def _repr_mimebundle_(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        try:
            return dict(super()._repr_mimebundle_(*args, **kwargs))
        except NoGraphviz as missing:
            return {"text/plain": str(missing)}

    # These three are where the graphviz package starts the `dot` program. Replacing them keeps
    # its handling of arguments, file names and viewers.

    def _pipe_lines(self, engine: str, format: str, lines: Any, **options: Any) -> bytes:
        return _lay_out("".join(lines), engine, _device(format, options))

    def _pipe_lines_string(self, engine: str, format: str, lines: Any, **options: Any) -> str:
        return self._pipe_lines(engine, format, lines, **options).decode(options["encoding"])

    def _render(self, engine: str, format: str, filepath: str, **options: Any) -> str:
        suffix = ".".join(reversed(_device(format, options).split(":")))
        outfile = Path(options.get("outfile") or f"{filepath}.{suffix}")
        if outfile.resolve() == Path(filepath).resolve() and not options.get("overwrite_filepath"):
            raise ValueError(
                f"{outfile} is the DOT source: pass overwrite_source=True to replace it"
            )
        if options.get("raise_if_result_exists") and outfile.exists():
            raise graphviz.FileExistsError(f"output file exists: {os.fspath(outfile)!r}")
        write_atomically(outfile, _lay_out(self.source, engine, _device(format, options)))
        return os.fspath(outfile)


def _device(format: str, options: dict[str, Any]) -> str:
    return ":".join(filter(None, (format, options.get("renderer"), options.get("formatter"))))


def _lay_out(source: str, engine: str, format: str) -> bytes:
    source = _EMPTY_FIRST_LINE.sub(" ", source)
    with _ONE_AT_A_TIME, filtered_stderr(_is_not_about_fonts), _drawing(source) as draw:
        try:
            picture = draw(format=format, prog=engine)
            if format != "svg":
                return picture
            # Widths do not depend on the layout, and this engine's costs next to nothing.
            with filtered_stderr(lambda line: False):  # it would repeat the first one's warnings
                return _pinned(picture, draw(format="json", prog="osage"))
        except ValueError as error:
            raise ValueError(f"Graphviz could not draw the graph as {format!r}: {error}") from None


@contextmanager
def _drawing(source: str) -> Iterator[Callable[..., bytes]]:
    """Gives a function that draws the source, in a `format` and with the engine `prog`."""
    try:
        import pygraphviz
    except ImportError:
        pygraphviz = None
    if pygraphviz is None:
        yield partial(_draw_by_program, source)
        return
    with closing(pygraphviz.AGraph(string=source)) as graph:
        yield graph.draw


def _draw_by_program(source: str, format: str, prog: str) -> bytes:
    kind, *variant = format.split(":")
    try:
        return graphviz.pipe(prog, kind, source.encode(), *variant)
    except graphviz.ExecutableNotFound:
        raise NoGraphviz(
            "drawing a graph needs Graphviz: `pip install pygraphviz`, or put its `dot` on PATH"
            " (https://graphviz.org/download)"
        ) from None
    except graphviz.CalledProcessError as error:
        raise ValueError(f"`dot` exited with status {error.returncode}") from None


def _pinned(svg: bytes, drawing: bytes) -> bytes:
    """Holds each text to the width that Graphviz left for it, whichever font the viewer has."""
    whole = json.loads(drawing, strict=False)
    widths = {}
    for part in (whole, *whole.get("objects", ())):
        size, bold = 0.0, False
        for op in part.get("_ldraw_", ()):
            size, bold = op.get("size", size), bool(op.get("fontchar", bold) & 1)
            if op["op"] == "T":
                widths[op["text"], size, bold] = op["width"]

    def pin(text: re.Match[str]) -> str:
        words = html.unescape(text[3]).replace("\xa0", " ")
        if not (width := widths.get((words, float(text[2]), '"bold"' in text[1]))):
            return text[0]
        length = f'textLength="{width:g}" lengthAdjust="spacingAndGlyphs"'
        return f"<text {text[1]} {length}>{text[3]}</text>"

    return _TEXT.sub(pin, svg.decode()).encode()


def _is_not_about_fonts(line: bytes) -> bool:
    """The bundled fontconfig is old, and complains from C about newer systems' settings."""
    return not line.startswith(b"Fontconfig warning")
