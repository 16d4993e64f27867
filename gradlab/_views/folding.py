"""Folds a diagram into a tree of boxes, each with few enough items to read when it is opened."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from gradlab._support.wording import counted
from gradlab._trace.record import Record
from gradlab._views.diagram import Diagram, Vertex

OPENING_NODES = 24  # how many the first picture aims at
_WIDEST = 32  # items in one box
_TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(eq=False)
class Fold:
    """A run of vertices that the report shows as one until it is opened."""

    kind: Literal["module", "repeat", "line", "range"]
    title: str
    detail: str
    items: list["Fold | int"] = field(default_factory=list)  # an int indexes Diagram.vertices
    open: bool = False

    def vertices(self) -> Iterator[int]:
        pending: list[Fold | int] = [self]
        while pending:
            item = pending.pop()
            if isinstance(item, Fold):
                pending += item.items
            else:
                yield item


def fold(record: Record, picture: Diagram) -> Fold:
    """The root, with as much open as fits the first picture."""
    root = Fold("module", "", "", open=True)
    modules = [Fold("module", group.name, group.type) for group in picture.groups]

    dissolved = _dissolved(picture)
    boxed: dict[int | None, int | None] = {None: None}  # the nearest group that keeps its box
    for number, own in enumerate(picture.groups):
        boxed[number] = boxed[own.parent] if number in dissolved else number

    def home(group: int | None) -> Fold:
        return root if group is None else modules[group]

    # Node ids follow the forward pass, so folding neighbours makes no cycle.
    order = sorted(range(len(picture.vertices)), key=lambda i: picture.vertices[i].node)
    runs: dict[int, int] = {}
    operations = (i for i in order if picture.vertices[i].kind != "leaf")
    statements = itertools.groupby(operations, lambda i: _statement(record, picture.vertices[i]))
    for number, (_, run) in enumerate(statements):
        runs.update(dict.fromkeys(run, number))
    placed: set[int] = set()
    for index in order:
        vertex = picture.vertices[index]
        group = None if vertex.is_loss else boxed[vertex.group]  # a loss is never folded away
        home(group).items.append(index)
        while group is not None and group not in placed:
            placed.add(group)
            child, group = modules[group], boxed[picture.groups[group].parent]
            home(group).items.append(child)

    for box in (*reversed(modules), root):  # children first
        _fold_lines(record, picture, box, runs)
        _fold_repeats(picture, box)
        _fold_ranges(picture, box)
    _open_outermost(root)
    return root


def _dissolved(picture: Diagram) -> set[int]:
    """The modules that the flow leaves and enters again, while it passes each of their parts once.

    As one box, such a container would put what runs between its parts before or after them all.
    """
    lineage: dict[int | None, int] = {None: 0}  # sets of groups, as bits
    for number, group in enumerate(picture.groups):
        lineage[number] = lineage[group.parent] | 1 << number
    entered: list[int] = []
    left: list[int] = []
    again = 0
    for vertex in picture.vertices:
        here, before, gone = 0 if vertex.is_loss else lineage[vertex.group], 0, 0
        for source in vertex.inputs:
            before, gone = before | entered[source], gone | left[source]
        again |= gone & here
        entered.append(before | here)
        left.append(gone | before & ~here)
    containers = {group.parent for group in picture.groups}
    dissolved, reused = set(), set()
    for number, group in reversed([*enumerate(picture.groups)]):  # children first
        if again >> number & 1 and number in containers and number not in reused:
            dissolved.add(number)
        elif again >> number & 1:
            reused.add(group.parent)
    return dissolved


def _statement(record: Record, vertex: Vertex) -> object:
    key = record.nodes[vertex.node].site
    if key is None or vertex.kind != "op" or vertex.is_loss:
        return vertex.node
    site = record.sites[key]
    return vertex.group, site.file, site.lines[0] or site.line


def _fold_lines(record: Record, picture: Diagram, box: Fold, runs: dict[int, int]) -> None:
    """The operations of one statement become a box that shows its code."""
    members: dict[int, list[int]] = {}
    for item in box.items:
        if isinstance(item, int) and item in runs:
            members.setdefault(runs[item], []).append(item)
    if len(members) < 2 and not any(isinstance(item, Fold) for item in box.items):
        return
    items: list[Fold | int] = []
    for item in box.items:
        run = members[runs[item]] if isinstance(item, int) and item in runs else []
        if len(run) < 2:
            items.append(item)
        elif item == run[0]:
            items.append(_line(record, picture, run))
    box.items = items


def _line(record: Record, picture: Diagram, run: list[int]) -> Fold:
    nodes = [record.nodes[picture.vertices[index].node] for index in run]
    calls = (node.call or node.op.partition("Backward")[0].lower() for node in nodes)
    title = ", ".join(dict.fromkeys(call.strip("_") for call in calls))
    site = None if nodes[0].site is None else record.sites[nodes[0].site]
    # Inside a library's module, the user's line is only the call to the whole model.
    if site and (nodes[0].module is None or site.function == "forward"):
        title = record.sources.get(site.file, {}).get(site.line, "").strip() or title
    line = Fold("line", title, counted(len(run), "operation"), [*run])
    _fold_ranges(picture, line)
    return line


def _fold_repeats(picture: Diagram, box: Fold) -> None:
    """Numbered siblings that hold the same parameters, and that the same losses reach."""
    alike: dict[object, list[Fold]] = {}
    modules = [item for item in box.items if isinstance(item, Fold) and item.kind == "module"]
    previous, run = None, 0
    for module in modules:
        stem, _, number = module.title.rpartition(".")
        leaves = (v for i in module.vertices() if (v := picture.vertices[i]).kind == "leaf")
        weights = sorted((leaf.details, leaf.reached_by) for leaf in leaves)
        if number.isdecimal() and weights:
            likeness = stem, module.detail, weights
            if likeness != previous:
                run += 1
            previous = likeness
            alike.setdefault(run, []).append(module)
    for blocks in alike.values():
        if len(blocks) < 2:
            continue
        detail = f"{len(blocks)} {_TIMES} {blocks[0].detail}"
        if len(blocks) == len(box.items) and not box.open:
            box.kind, box.detail = "repeat", detail
            continue
        # What runs between the blocks, such as their activations, goes with them.
        start, end = box.items.index(blocks[0]), box.items.index(blocks[-1]) + 1
        span = box.items[start:end]
        losses = [i for i in span if isinstance(i, int) and picture.vertices[i].is_loss]
        title = f"{blocks[0].title} to {blocks[-1].title.rpartition('.')[2]}"
        outside = set(losses)
        repeat = Fold("repeat", title, detail, [item for item in span if item not in outside])
        _fold_ranges(picture, repeat)
        box.items[start:end] = [repeat, *losses]


def _fold_ranges(picture: Diagram, box: Fold) -> None:
    """Too many items, as in an unrolled loop, become ranges of them, and ranges of ranges."""
    if len(box.items) <= _WIDEST:
        return

    def is_weights(item: Fold | int) -> bool:
        if isinstance(item, Fold):
            return item.kind in ("module", "repeat")
        return picture.vertices[item].kind == "leaf"

    weights = [item for item in box.items if is_weights(item)]
    losses = [i for i in box.items if isinstance(i, int) and picture.vertices[i].is_loss]
    choices: list[list[Fold | int]] = [[*dict.fromkeys(weights + losses)], weights, [*losses], []]
    kept = next(choice for choice in choices if len(choice) <= _WIDEST // 2)
    level = [item for item in box.items if item not in kept]
    counts = [1 if isinstance(item, int) else sum(1 for _ in item.vertices()) for item in level]
    while len(level) > _WIDEST // 2:
        size = min(_WIDEST // 2, math.ceil(math.sqrt(len(level))))
        spans = [slice(start, start + size) for start in range(0, len(level), size)]
        parts, counts = [level[span] for span in spans], [sum(counts[span]) for span in spans]
        level, done = [], 0
        for items, count in zip(parts, counts, strict=True):
            title = f"nodes {done + 1:,} to {done + count:,}"
            level.append(Fold("range", title, "in running order", items))
            done += count
    box.items = [*kept, *level]


def _open_outermost(root: Fold) -> None:
    shown = len(root.items)
    pending = deque(root.items)
    while pending:
        box = pending.popleft()
        if not isinstance(box, Fold) or box.kind != "module":
            continue
        has_layers = any(isinstance(i, Fold) and i.kind in ("module", "repeat") for i in box.items)
        if has_layers and shown + len(box.items) - 1 <= OPENING_NODES:
            box.open = True
            shown += len(box.items) - 1
            pending += box.items
