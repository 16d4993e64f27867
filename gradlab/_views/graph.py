"""Writes a diagram of the autograd graph as DOT."""

import html
from collections import defaultdict

import graphviz

from gradlab._analysis.coverage import operations_by_step, traced_like
from gradlab._trace.model import NodeId
from gradlab._trace.record import Record
from gradlab._views import diagram
from gradlab._views.diagram import Diagram, Vertex
from gradlab._views.render import Digraph, literal

# The Okabe-Ito colour-blind-safe palette, lightened to carry black text.
COLOURS = ("#89CBF0", "#F2C14E", "#5CC1A5", "#DBA1C1", "#F5EE85", "#E58F52", "#5A9BD0")
UNREACHED = "#E4E4E4"
_CUT = "#B03A00"
_FAINT = "#8A8A8A"
_FONT = "Helvetica,Arial,sans-serif"


def draw(record: Record, losses: dict[str, NodeId]) -> graphviz.Digraph:
    """The graph behind the losses, coloured by the losses whose gradient reaches each node."""
    return to_dot(diagram.build(record, {name: [root] for name, root in losses.items()}))


def draw_step(record: Record, step: int = 0) -> graphviz.Digraph:
    """The graph of the losses that a step differentiated. Raises LookupError if it has none."""
    if (like := traced_like(record, step)) is None:
        return to_dot(diagram.build_step(record, step))
    remark = f"Step {step} was not traced. This is the graph of step {like}, with its shapes."
    counts = operations_by_step(record)
    if counts[like] != counts[step]:
        remark += f" It ran {counts[like]:,} operations, and step {step} ran {counts[step]:,}."
    return to_dot(diagram.build_step(record, like), remark)


def to_dot(picture: Diagram, remark: str | None = None) -> graphviz.Digraph:
    dot = Digraph("gradlab")
    # newrank ranks across clusters, which copes with a module that is called more than once.
    dot.attr(newrank="true", ranksep="0.22", nodesep="0.25", pad="0.15", fontname=_FONT)
    dot.attr("node", shape="box", fontname=_FONT, fontsize="11", height="0.3", margin="0.1,0.04")
    dot.attr("edge", color="#444444", arrowsize="0.7")

    members = defaultdict(list)
    for index, vertex in enumerate(picture.vertices):
        members[vertex.group].append(index)

    def fill(graph: graphviz.Digraph, group: int | None) -> None:
        for index in members[group]:
            graph.node(f"n{index}", **_look(picture, picture.vertices[index]))

    clusters = [_cluster(index, group) for index, group in enumerate(picture.groups)]
    children: dict[int | None, list[graphviz.Digraph]] = defaultdict(list)
    for index, group in reversed(list(enumerate(picture.groups))):
        fill(clusters[index], index)
        for child in reversed(children[index]):
            clusters[index].subgraph(child)
        children[group.parent].append(clusters[index])
    for cluster in reversed(children[None]):
        dot.subgraph(cluster)
    fill(dot, None)

    for index, vertex in enumerate(picture.vertices):
        sources = {source: picture.vertices[source] for source in vertex.inputs}
        # An input from outside a layer starts above the layer's weights, so that layers stack
        # in one column instead of stepping sideways.
        own = [s for s in sources.values() if s.group == vertex.group and vertex.group is not None]
        headroom = max((_weight_rows(picture, source) for source in own), default=0)
        for position, source in sources.items():
            line = _line(source, vertex)
            if headroom and source.group != vertex.group:
                line.update(minlen=str(headroom + 1), weight="4")
            dot.edge(f"n{position}", f"n{index}", **line)
    # Last, or the clusters would inherit it.
    dot.attr(label=_legend(picture, remark), labelloc="t", labeljust="l", fontsize="11")
    return dot


def _cluster(index: int, group: diagram.Group) -> graphviz.Digraph:
    cluster = graphviz.Digraph(f"cluster_{index}")
    label = f"<<B>{_text(group.name)}</B>  {_text(group.type)}>"
    cluster.attr(label=label, labeljust="l", fontsize="11", style="rounded", color=_FAINT)
    cluster.attr(tooltip=literal(group.name))
    return cluster


def _look(picture: Diagram, vertex: Vertex) -> dict[str, str]:
    title = _text(vertex.title)
    details = list(vertex.details)
    if len(picture.losses) > len(COLOURS) and vertex.reached_by:
        details.append(f"[{', '.join(str(loss + 1) for loss in vertex.reached_by)}]")
    if vertex.kind != "op" or vertex.is_loss:
        title = f"<B>{title}</B>"
    label = title + "".join(f'<BR/><FONT POINT-SIZE="9">{_text(d)}</FONT>' for d in details)
    names = ", ".join(picture.losses[loss] for loss in vertex.reached_by)
    look = {"label": f"<{label}>", "tooltip": literal(f"reached by {names or 'no loss'}")}

    if vertex.kind == "cut":
        look.update(shape="octagon", color=_CUT, fontcolor=_CUT, penwidth="2")
        return look
    colours = list(dict.fromkeys(_colour(loss) for loss in vertex.reached_by)) or [UNREACHED]
    look.update(fillcolor=":".join(colours), style="striped" if colours[1:] else "filled")
    # The outline's colour also divides the stripes, through the text, so it is kept faint.
    look["color"] = "#00000040"
    if vertex.is_loss:
        look.update(color="#222222", penwidth="2.5", fontsize="13")
    return look


def _weight_rows(picture: Diagram, vertex: Vertex) -> int:
    """How many rows a parameter takes: one, or two with its transpose. 0 for anything else."""
    if vertex.kind == "leaf":
        return 1
    return 2 if [picture.vertices[i].kind for i in vertex.inputs] == ["leaf"] else 0


def _line(source: Vertex, target: Vertex) -> dict[str, str]:
    if {source.kind, target.kind} & {"cut", "value"}:
        return {"style": "dashed", "color": _CUT, "penwidth": "1.5"}
    return {} if target.reached_by else {"color": _FAINT}


def _legend(picture: Diagram, remark: str | None) -> str:
    numbered = len(picture.losses) > len(COLOURS)
    reaching = {loss for vertex in picture.vertices for loss in vertex.reached_by}
    keys = [
        (_colour(index), (f"[{index + 1}] " if numbered else "") + f"gets gradient from {name}")
        for index, name in enumerate(picture.losses)
        if index in reaching
    ]
    if any(not vertex.reached_by and vertex.kind != "cut" for vertex in picture.vertices):
        keys.append((UNREACHED, "gets no gradient"))
    rows = [
        f'<TD BGCOLOR="{colour}" BORDER="1" WIDTH="22"></TD>'
        f'<TD ALIGN="LEFT" WIDTH="330">{_text(meaning)}</TD>'
        for colour, meaning in keys
    ]
    notes = ["Arrows follow the forward pass; gradient flows back along them."]
    if any(len(vertex.reached_by) > 1 for vertex in picture.vertices):
        notes.append("A striped node gets gradient from several losses.")
    if any(vertex.kind == "cut" for vertex in picture.vertices):
        notes.append(f'<FONT COLOR="{_CUT}">At a cut the value goes on; gradient stops.</FONT>')
    if remark:
        notes.append(remark)
    rows += [f'<TD COLSPAN="2" ALIGN="LEFT">{note}</TD>' for note in notes]
    table = "".join(f"<TR>{row}</TR>" for row in rows)
    return f'<<TABLE BORDER="0" CELLSPACING="3" CELLPADDING="1">{table}</TABLE>>'


def _colour(loss: int) -> str:
    return COLOURS[loss % len(COLOURS)]


def _text(text: str) -> str:
    """A user's words, made safe inside an HTML-like label."""
    # Graphviz rejects an empty element, and misreads a "]" that ends one.
    escaped = literal(text).replace("&amp;", "&")
    return html.escape(escaped).replace("]", "&#93;") or " "
