"""The folded graphs as compact data."""

from collections.abc import Sequence
from typing import Any

from gradlab._analysis.reach import OPAQUE
from gradlab._diagnosis.merge import MergedFinding
from gradlab._support.wording import listing, printable
from gradlab._trace.events import Backward
from gradlab._views.folding import Fold, fold
from gradlab._views.places import code_at, full_place
from gradlab._views.report.graph_choice import Drawn, GraphChoice
from gradlab._views.summary import Summary


def graphs(
    summary: Summary, findings: Sequence[MergedFinding], choice: GraphChoice
) -> dict[str, Any]:
    spots = [
        spot.graph
        and {
            "graph": choice.graphs.index(spot.graph),
            "vertices": spot.vertices,
            "fault": shared.finding.severity != "note",
        }
        for shared, spot in zip(findings, choice.spots, strict=True)
    ]
    drawn = [{"step": g.step, "label": _label(summary, g), **_encode(g)} for g in choice.graphs]
    return {"steps": drawn, "spots": spots, "left_out": choice.left_out}


def _label(summary: Summary, graph: Drawn) -> str:
    label = f"step {graph.step:,}"
    if len(summary.ranks) > 1:
        label = f"{summary.names([graph.source.rank])}, {label}"
    passes = (e for e in graph.source.record.events if isinstance(e, Backward))
    if any(backward.step == graph.step and not backward.roots for backward in passes):
        label += " (in part)"
    return printable(f"{label}: {listing([*graph.picture.losses], 3)}")


def _encode(graph: Drawn) -> dict[str, Any]:
    """Items are the vertices and then the folds. Vertices that look the same share one look."""
    record, picture, base = graph.source.record, graph.picture, graph.source.base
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

    operations = {record.nodes[vertex.node].op for vertex in picture.vertices}
    looks: dict[tuple[Any, ...], int] = {}
    vertices = []
    for vertex in picture.vertices:
        kind = "loss" if vertex.is_loss else vertex.kind
        node = record.nodes[vertex.node]
        aliases = () if node.param is None else record.params[node.param].aliases
        look = kind, vertex.title, ", ".join(vertex.details), vertex.reached_by, node.site, aliases
        vertices.append([looks.setdefault(look, len(looks)), *vertex.inputs])
    return {
        "losses": [*map(printable, picture.losses)],
        "hidden_by": listing([what for op, what in OPAQUE.items() if op in operations]),
        "looks": [
            (
                kind,
                printable(title),
                printable(detail),
                by,
                full_place(record, s, base),
                code_at(record, s),
                [*map(printable, aliases)],
            )
            for kind, title, detail, by, s, aliases in looks
        ],
        "vertices": vertices,
        "folds": folds,
        "parents": parents,
    }
