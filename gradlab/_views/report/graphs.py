"""The folded graph as compact data, with the place of each finding in it."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from gradlab._diagnosis.merge import MergedFinding
from gradlab._trace.events import Backward
from gradlab._trace.model import SiteId
from gradlab._trace.record import Record
from gradlab._views.diagram import Diagram, build_step
from gradlab._views.folding import Fold, fold
from gradlab._views.report.findings import code_at, place
from gradlab._wording import printable

_GRAPHS = 3
_VERTICES = 60_000  # over all the graphs; one takes about 35 bytes


def graphs(record: Record, base: Path, findings: Sequence[MergedFinding]) -> dict[str, Any]:
    """The first traced step, and those in which the findings first showed."""
    passes = (event for event in record.events if isinstance(event, Backward))
    traced = sorted({event.step for event in passes if event.roots})
    later = [shared.finding.step for shared in findings if shared.finding.step in traced]
    drawn: list[dict[str, Any]] = []
    room, omitted = _VERTICES, 0
    for step in list(dict.fromkeys(traced[:1] + later))[:_GRAPHS]:
        picture = build_step(record, step)
        if len(picture.vertices) > room:
            omitted = len(picture.vertices)
            break
        room -= len(picture.vertices)
        places = [_place_of(shared, record, picture) for shared in findings]
        drawn.append({"step": step, "findings": places, **_encode(record, picture, base)})
    return {"steps": drawn, "omitted": omitted}


def _encode(record: Record, picture: Diagram, base: Path) -> dict[str, Any]:
    """Items are the vertices and then the folds. An unrolled graph repeats a few looks."""
    count = len(picture.vertices)
    parents = [-1] * count
    folds: list[tuple[str, str, str, bool]] = []
    pending = [(fold(record, picture), -1)]
    while pending:
        box, number = pending.pop()
        for item in box.items:
            if isinstance(item, Fold):
                pending.append((item, count + len(folds)))
                folds.append((item.kind, printable(item.title), printable(item.detail), item.open))
                parents.append(number)
            else:
                parents[item] = number

    looks: dict[tuple[Any, ...], int] = {}
    vertices = []
    for vertex in picture.vertices:
        kind = "loss" if vertex.is_loss else vertex.kind
        site = record.nodes[vertex.node].site
        look = kind, vertex.title, ", ".join(vertex.details), vertex.reached_by, site
        vertices.append([looks.setdefault(look, len(looks)), *vertex.inputs])
    return {
        "losses": [*map(printable, picture.losses)],
        "looks": [
            (
                kind,
                printable(title),
                printable(detail),
                by,
                place(record, s, base),
                code_at(record, s),
            )
            for kind, title, detail, by, s in looks
        ],
        "vertices": vertices,
        "folds": folds,
        "parents": parents,
    }


def _place_of(shared: MergedFinding, record: Record, picture: Diagram) -> dict[str, Any]:
    """Matched by position and name, not by id: the finding may be another rank's."""
    finding, own = shared.finding, shared.source.record
    wanted = _position(own, finding.site)
    positions = {key: _position(record, key) for key in record.sites}
    names = {own.params[param].name for param in finding.params}
    exact, on_line, params = [], [], []
    for index, vertex in enumerate(picture.vertices):
        node = record.nodes[vertex.node]
        if node.param is not None:
            if record.params[node.param].name in names:
                params.append(index)
        elif node.site is not None and positions[node.site][:2] == wanted[:2]:
            on_line.append(index)
            if positions[node.site] == wanted:
                exact.append(index)
    cuts = [index for index in exact or on_line if picture.vertices[index].kind == "cut"]
    at, fault = cuts or exact or on_line, finding.severity != "note"
    return {"step": finding.step, "fault": fault, "at": at, "params": params}


def _position(record: Record, key: SiteId | None) -> tuple[object, ...]:
    if key is None:
        return ()
    site = record.sites[key]
    return PureWindowsPath(site.file).name, site.line, site.column, site.end_column
