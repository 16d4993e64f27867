"""Every loss against every part of the model: reached, cut or unused."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from gradlab._analysis.routes import Reach, few_names, reach_of_run
from gradlab._trace.events import Backward, Edit
from gradlab._trace.model import ParamId, SiteId
from gradlab._trace.record import Record

Status = Literal["reached", "partly", "cut", "unused"]
Part = tuple[str, tuple[ParamId, ...]]

_MAX_ROWS = 24


@dataclass(frozen=True)
class Loss:
    """A column of the table: one loss term."""

    name: str
    weight: float  # the latest; NaN where it is not one known number
    varies: bool = False  # the weight changed during the run


@dataclass(frozen=True)
class Cell:
    """Whether one term's gradient reaches one row's parameters."""

    status: Status
    site: SiteId | None = None  # of the cut, also where it stops only a part of the row


@dataclass(frozen=True)
class Row:
    """A part of the model, with a cell for each loss."""

    module: str
    params: tuple[ParamId, ...]
    cells: list[Cell]
    frozen: bool = False


@dataclass(frozen=True)
class RouteTable:
    """Loss terms against parts of the model, over the whole run."""

    losses: list[Loss] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # why some cells cannot be trusted

    def records(self, record: Record) -> list[dict[str, Any]]:
        """One for each cell. `file` and `line` are the cut's."""
        return [
            {
                "loss": loss.name,
                "weight": loss.weight,
                "module": row.module,
                "status": cell.status,
                "frozen": row.frozen,
                "file": None if cell.site is None else record.sites[cell.site].file,
                "line": None if cell.site is None else record.sites[cell.site].line,
            }
            for row in self.rows
            for loss, cell in zip(self.losses, row.cells, strict=True)
        ]


def route_table(record: Record) -> RouteTable:
    reaches, caveats = reach_of_run(record)
    if not reaches:
        return RouteTable(caveats=caveats)

    if assigned := _assigned(record, reaches):
        caveats.append(
            f"no row for {few_names(record, assigned)}, whose `.grad` your code sets by hand"
        )
    # By name, so that the models which a loop builds one after another count as one.
    ends = [(record.by_name(reach.reached), record.by_name(reach.cut)) for reach in reaches]

    def pattern(params: Iterable[ParamId]) -> frozenset[Hashable]:
        return frozenset(
            tuple((name in reached, name in cut) for reached, cut in ends)
            for name in record.by_name(_trainable(record, params))
        )

    def mixed(params: tuple[ParamId, ...], parts: list[Part]) -> bool:
        return len(pattern(params)) > 1 or len({bool(pattern(p)) for _, p in parts}) > 1

    rows = []
    for name, params in split_modules(record, mixed, pattern, without=assigned):
        trainable = _trainable(record, params)
        cells = [_cell(record, reach, trainable) for reach in reaches]
        rows.append(Row(name, params, cells, frozen=not trainable))
    losses = [Loss(reach.name, reach.weight, reach.varies) for reach in reaches]
    return RouteTable(losses, rows, caveats)


def split_modules(
    record: Record,
    wanted: Callable[[tuple[ParamId, ...], list[Part]], bool],
    pattern: Callable[[Iterable[ParamId]], Hashable],
    without: Container[ParamId] = (),
) -> list[Part]:
    """The module tree, opened from the top wherever that is `wanted` and there is room.

    Where there is too little, the most siblings that share a `pattern` become one part.
    """
    shown = (key for key, info in record.params.items() if not (info.transient or key in without))
    paths = {key: _path(record, key) for key in shown}
    pending = deque([("", tuple(paths), 0)])
    done: list[Part] = []
    while pending:
        name, params, depth = pending.popleft()
        groups = defaultdict(list)
        for param in params:
            groups[paths[param][min(depth, len(paths[param]) - 1)]].append(param)
        parts = [(child, tuple(held)) for child, held in groups.items()]
        if depth and len(parts) == 1 and depth < len(paths[params[0]]) - 1:
            pending.appendleft((name, params, depth + 1))
            continue
        room = _MAX_ROWS - len(done) - len(pending)
        opens = not depth or (len(parts) > 1 and wanted(params, parts))
        folded: list[Part] = []
        if opens and len(parts) > room:
            parts, folded = _fold(parts, pattern, room)
        if opens and (not depth or 1 < len(parts) + len(folded) <= room):
            pending += [(child, held, depth + 1) for child, held in parts]
            done += folded
        else:
            done.append((name, params))
    return sorted(done, key=lambda part: part[1])


def _fold(
    parts: list[Part], pattern: Callable[[Iterable[ParamId]], Hashable], room: int
) -> tuple[list[Part], list[Part]]:
    """The parts that stay apart, and those that now stand for several."""
    patterns = {name: pattern(params) for name, params in parts}
    folded: list[Part] = []
    for common, count in Counter(patterns.values()).most_common():
        if count == 1 or len(parts) + len(folded) <= room:
            break
        alike = [part for part in parts if patterns[part[0]] == common]
        parts = [part for part in parts if patterns[part[0]] != common]
        params = tuple(param for _, held in alike for param in held)
        folded.append((f"{alike[0][0]} and {count - 1} more", params))
    return parts, folded


def _path(record: Record, param: ParamId) -> list[str]:
    """The names of its modules, outermost first, and then its own."""
    info = record.params[param]
    modules = (record.modules[key] for key in record.lineage(info.module))
    return [*(module.name or module.type for module in modules), info.name]


def _trainable(record: Record, params: Iterable[ParamId]) -> list[ParamId]:
    return [param for param in params if record.params[param].trainable]


def _assigned(record: Record, reaches: list[Reach]) -> set[ParamId]:
    """Parameters outside every loss's graph whose `.grad` the user sets, such as master weights."""
    edits = (e for e in record.events if isinstance(e, Edit) and e.replaced and e.site is not None)
    given = {
        param for edit in edits for param, grad in edit.grads.items() if grad and not grad.zero
    }
    in_graphs = (params for reach in reaches for params in (reach.reached, reach.cut))
    written = (event.reached for event in record.events if isinstance(event, Backward))
    return given.difference(*in_graphs, *written)


def _cell(record: Record, reach: Reach, params: list[ParamId]) -> Cell:
    reached = record.by_name(reach.reached.intersection(params))
    cut = next((record.nodes[reach.cut[p]] for p in params if p in reach.cut), None)
    site = None if cut is None else cut.site
    if reached:
        return Cell("reached" if len(reached) == len(record.by_name(params)) else "partly", site)
    return Cell("unused" if cut is None else "cut", site)
