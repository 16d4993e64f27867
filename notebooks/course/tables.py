"""Traces and numbers as tables."""

import base64
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from course.output import Output
from gradlab import Trace

_MOMENTS = {1: "zero_grad", 2: "forward", 3: "backward", 4: "step"}
_FAINT = ("None", "no", "-", "unused")


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> Output:
    """Labels in the first column, values in the others."""
    cells = [[_text(value) for value in row] for row in rows]

    def html_row(tag: str, row: Sequence[str]) -> str:
        return "<tr>{}</tr>".format(
            "".join(
                f'<{tag} style="white-space:pre-line;text-align:{"right" if index else "left"};'
                f'opacity:{0.6 if text in _FAINT else 1}">{escape(text)}</{tag}>'
                for index, text in enumerate(row)
            )
        )

    html = (
        f'<p style="margin:0.4em 0">{escape(caption)}</p>'
        f'<table style="margin:0 0 0.6em;font-size:inherit">'
        f"<thead>{html_row('th', columns)}</thead>"
        f"<tbody>{''.join(html_row('td', row) for row in cells)}</tbody></table>"
    )
    lines = [" | ".join(row).replace("\n", " ") for row in (columns, *cells)]
    return Output("\n".join([caption, *lines]).strip(), html)


def checks(trace: Trace, step: int = 0) -> Output:
    """The sum of each gradient at Check1-4, and whether the step moved the weights."""
    columns: list[Mapping[str, Any]] = []
    moved: Mapping[str, bool] = {}
    for check in _MOMENTS:
        try:
            columns.append(trace.grads(check, step))
            moved = trace.moved(step) if check == 4 else moved
        except LookupError:
            if check < 3:
                raise
            columns += [{}] * (check - len(columns))  # the step ended before this check
    return table(
        ["parameter", *(f"Check{n}\n{call}" for n, call in _MOMENTS.items()), "moved"],
        (
            [name, *(_gradient(grads, name) for grads in columns), moved.get(name, False)]
            for name in columns[2] or columns[1]
        ),
        f"The sum of each .grad after each call, in step {step}",
    )


def compare(traces: Mapping[str, Trace], step: int = 0) -> Output:
    """Check3 of several runs, one to a row."""
    runs = {label: trace.grads(3, step) for label, trace in traces.items()}
    names = list(dict.fromkeys(name for grads in runs.values() for name in grads))
    return table(
        ["", *names],
        ([label, *(_gradient(grads, n) for n in names)] for label, grads in runs.items()),
        "The sum of each .grad at Check3",
    )


def routes(trace: Trace) -> Output:
    """Which loss reaches which module."""
    rows: dict[Any, dict[Any, str]] = {}
    for cell in trace.routes():
        place = f" at {Path(str(cell['file'])).name}:{cell['line']}" if cell["file"] else ""
        rows.setdefault(cell["module"], {})[cell["loss"]] = f"{cell['status']}{place}"
    losses = list(next(iter(rows.values()), {}))
    return table(
        ["module", *losses],
        ([module, *cells.values()] for module, cells in rows.items()),
        "Which loss sends gradient to which module",
    )


def findings(trace: Trace) -> Output:
    return Output("\n\n".join(map(str, trace.findings())) or "gradlab has no findings.")


def side_by_side(*parts: Any) -> Output:
    """Graphs and tables in a row. A tuple of them is stacked in one column."""
    columns = [part if isinstance(part, tuple) else (part,) for part in parts]
    html = "".join(
        # A graph shrinks to the room that the tables leave, and only then moves below them.
        f'<div style="flex:{"none" if isinstance(column[0], Output) else "1 1 300px"};'
        f'max-width:max-content">{"".join(map(_html, column))}</div>'
        for column in columns
    )
    texts = [part.text for column in columns for part in column if isinstance(part, Output)]
    return Output(
        "\n\n".join(texts), f'<div style="display:flex;flex-wrap:wrap;gap:1em 2em">{html}</div>'
    )


def _html(part: Any) -> str:
    if isinstance(part, Output):
        return part.html or f'<pre style="margin:0.6em 0">{escape(part.text)}</pre>'
    try:
        # As an image, which Jupyter shows even in a notebook that it does not trust.
        picture = base64.b64encode(part.pipe(format="svg")).decode()
    except ImportError as no_graphviz:
        return f"<p>{escape(str(no_graphviz))}</p>"
    source = f"data:image/svg+xml;base64,{picture}"
    return f'<img alt="autograd graph" style="max-width:100%" src="{source}">'


def _gradient(grads: Mapping[str, Any], name: str) -> object:
    if name not in grads:
        return "-"
    grad = grads[name]
    return None if grad is None else "all zero" if grad.zero else grad.sum


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
