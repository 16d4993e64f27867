"""Every loss against every part of the model: reached, cut, frozen or unused."""

from collections import defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from gradlab._analysis.inputs import mere_inputs
from gradlab._analysis.memo import once
from gradlab._analysis.reach import Reach, Route, Status
from gradlab._analysis.routes import few_names, reach_of_run
from gradlab._trace.events import Backward, Edit
from gradlab._trace.model import ParamId, SiteId
from gradlab._trace.record import Record

Part = tuple[str, tuple[ParamId, ...]]

AT_TIMES = "cut in some steps"  # the reason of a cell that is reached only in the others
_MAX_ROWS = 24
_ORDER: tuple[Status, ...] = get_args(Status)  # of several parameters, the first speaks for all


@dataclass(frozen=True)
class Loss:
    """A column of the table: one loss term."""

    name: str
    weight: float  # the latest; NaN where it is not one known number
    varies: bool = False  # the weight changed during the run


@dataclass(frozen=True)
class Cell:
    """Whether one term's gradient reaches one row's parameters."""

    status: Status | Literal["partly"]
    site: SiteId | None = None  # of the cut, also where it stops only a part of the row
    reason: str = ""  # for "cannot tell" and "not reached", or AT_TIMES


@dataclass(frozen=True)
class Row:
    """A part of the model, with a cell for each loss."""

    module: str
    params: tuple[ParamId, ...]
    cells: list[Cell]
    frozen: bool = False  # none of its parameters was ever trainable
    members: tuple[str, ...] = ()  # the like siblings, if it stands for several


@dataclass(frozen=True)
class RouteTable:
    """Loss terms against parts of the model, over the whole run."""

    losses: list[Loss] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # why some cells cannot be trusted
    reaches: list[Reach] = field(default_factory=list)  # what the cells come from

    def records(self, record: Record) -> list[dict[str, Any]]:
        """One for each cell. `file` and `line` are the cut's."""
        return [
            {
                "loss": loss.name,
                "weight": loss.weight,
                "module": row.module,
                "status": cell.status,
                "frozen": row.frozen or cell.status == "frozen",
                "reason": cell.reason or None,
                "file": None if cell.site is None else record.sites[cell.site].file,
                "line": None if cell.site is None else record.sites[cell.site].line,
            }
            for row in self.rows
            for loss, cell in zip(self.losses, row.cells, strict=True)
        ]


@once
def route_table(record: Record) -> RouteTable:
    reaches, caveats = reach_of_run(record)
    if not reaches:
        return RouteTable(caveats=caveats)

    if assigned := _assigned(record, reaches):
        caveats.append(
            f"no row for {few_names(record, assigned)}, whose `.grad` your code sets by hand"
        )
    statuses = _statuses(record, reaches)

    def pattern(params: Iterable[ParamId]) -> frozenset[Hashable]:
        params = list(params)
        names = record.by_name(_trainable(record, params))
        if not names:  # a frozen model stays whole, even if some of its layers go unused
            return frozenset({("frozen", *(reach.frozen.isdisjoint(params) for reach in reaches))})
        return frozenset(statuses.get(name, ()) for name in names)

    def mixed(params: tuple[ParamId, ...], parts: list[Part]) -> bool:
        frozen = {not _trainable(record, held) for _, held in parts}
        return len(pattern(params)) > 1 or len(frozen) > 1

    parts = split_modules(record, mixed, pattern, without=assigned)
    rows = [_row(record, reaches, name, params) for name, params in parts]
    caveats += dict.fromkeys(
        cell.reason for row in rows for cell in row.cells if cell.status == "cannot tell"
    )
    losses = [Loss(reach.name, reach.weight, reach.varies) for reach in reaches]
    return RouteTable(losses, rows, caveats, reaches)


def inner_rows(record: Record, table: RouteTable, row: Row, room: int) -> list[Row] | None:
    """The row's parts, or None if they exceed `room`. A layer that fares alike has no parts."""
    paths = {param: _path(record, param) for param in row.params}
    levels = enumerate(zip(*paths.values(), strict=False))
    depth = next((depth for depth, names in levels if len(set(names)) > 1), -1)
    parts = defaultdict(list)
    for param, path in paths.items():
        parts[path[depth]].append(param)
    layer = not row.members and all(len(path) == depth + 1 for path in paths.values())
    if not layer and len(parts) > max(1, room):  # before a cell is made for each part and loss
        return None
    rows = [_row(record, table.reaches, name, tuple(held)) for name, held in parts.items()]
    alike = all(part.cells == row.cells for part in rows)
    if len(rows) < 2 or (layer and alike):
        return []
    return rows if len(rows) <= room else None


def _row(record: Record, reaches: list[Reach], name: str, params: tuple[ParamId, ...]) -> Row:
    places = {param: place for place, param in enumerate(params)}
    trainable = set(record.by_name(_trainable(record, params)))
    cells = []
    for reach in reaches:
        used = sorted(places.keys() & reach.params, key=places.__getitem__)
        cells.append(_cell(record, reach, used, trainable))
    paths = [_path(record, param) for param in params]
    members: tuple[str, ...] = ()
    if name not in paths[0]:
        depth = next(i for i, level in enumerate(zip(*paths, strict=False)) if len(set(level)) > 1)
        members = tuple(dict.fromkeys(path[depth] for path in paths))
    return Row(name, params, cells, not _trainable(record, params), members)


def split_modules(
    record: Record,
    wanted: Callable[[tuple[ParamId, ...], list[Part]], bool],
    pattern: Callable[[Iterable[ParamId]], Hashable],
    without: Container[ParamId] = (),
) -> list[Part]:
    """The module tree, opened from the top wherever that is `wanted` and there is room.

    Where there is too little, the most siblings that share a `pattern` become one part.
    """
    inputs = mere_inputs(record)
    shown = (key for key in record.params if not (key in inputs or key in without))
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
    groups = defaultdict(list)
    for part in parts:
        groups[pattern(part[1])].append(part)
    apart = dict(parts)
    folded: list[Part] = []
    for alike in sorted(groups.values(), key=len, reverse=True):
        if len(alike) == 1 or len(apart) + len(folded) <= room:
            break
        params = tuple(param for name, _ in alike for param in apart.pop(name))
        folded.append((f"{alike[0][0]} and {len(alike) - 1} more", params))
    return [*apart.items()], folded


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


def _statuses(record: Record, reaches: list[Reach]) -> dict[str, Hashable]:
    """What the losses that use it do to each name: models built one after another count as one."""
    found: dict[str, dict[int, Status]] = defaultdict(dict)
    lapses = defaultdict(list)
    for column, reach in enumerate(reaches):
        for param in reach.params:
            own, status = found[record.params[param].name], reach.route(param).status
            own[column] = min(status, own.get(column, status), key=_ORDER.index)
        for name in record.by_name(reach.lapses):
            lapses[name].append(column)
    return {name: (*own.items(), *lapses[name]) for name, own in found.items()}


def _cell(record: Record, reach: Reach, used: list[ParamId], trainable: set[str]) -> Cell:
    """`used` leaves out the row's unused parameters."""
    routes = {param: reach.route(param) for param in used}
    reached = record.by_name(p for p, route in routes.items() if route.status == "reached")
    if reached and reached.keys() >= trainable:
        cuts = (record.nodes[reach.lapses[param]] for param in used if param in reach.lapses)
        return next((Cell("reached", cut.site, AT_TIMES) for cut in cuts), Cell("reached"))
    rest = [route for p, route in routes.items() if record.params[p].name not in reached]
    status, cut, reason = min([*rest, Route("unused")], key=lambda r: _ORDER.index(r.status))
    site = None if cut is None else record.nodes[cut].site
    if reached and status != "cannot tell":
        return Cell("partly", site)
    return Cell(status, site, reason)
