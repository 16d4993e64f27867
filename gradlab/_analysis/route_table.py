"""Every loss against every part of the model: reached, cut, frozen or unused."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from gradlab._analysis.inputs import mere_inputs
from gradlab._analysis.memo import once
from gradlab._analysis.reach import RELAYED, Reach, Route, Status
from gradlab._analysis.routes import few_names, routes_of
from gradlab._analysis.row_tree import Part, choose_rows, module_tree
from gradlab._trace.events import Backward, Edit
from gradlab._trace.model import ParamId, SiteId
from gradlab._trace.record import Record

AT_TIMES = "cut in some steps"  # the reason of a cell that is reached only in the others
_ORDER: tuple[Status, ...] = get_args(Status)  # a row shows the first that a parameter has


@dataclass(frozen=True)
class Cell:
    """Whether one term's gradient reaches one row's parameters."""

    status: Status | Literal["partly"]
    site: SiteId | None = None  # of the cut, also where it stops only a part of the row
    reason: str = ""  # for "cannot tell" and "not reached", or AT_TIMES or RELAYED


@dataclass(frozen=True)
class Row:
    """A part of the model, with a cell for each loss."""

    part: Part
    cells: list[Cell]
    frozen: bool = False  # none of its parameters was ever trainable


@dataclass(frozen=True)
class RouteTable:
    """Loss terms against parts of the model, over the whole run."""

    losses: list[Reach] = field(default_factory=list)  # one for each column
    rows: list[Row] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # why some cells cannot be trusted

    def records(self, record: Record) -> list[dict[str, Any]]:
        """One for each cell. `file` and `line` are the cut's."""
        return [
            {
                "loss": loss.name,
                "weight": loss.weight,
                "module": row.part.name,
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
    reaches, caveats = routes_of(record).terms, routes_of(record).caveats()
    if not reaches:
        return RouteTable(caveats=caveats)

    if assigned := _assigned(record, reaches):
        caveats.append(
            f"no row for {few_names(record, assigned)}, whose `.grad` your code sets by hand"
        )
    statuses = _statuses(record, reaches)

    def likeness(part: Part) -> frozenset[Hashable]:
        names = record.by_name(_trainable(record, part.params))
        if not names:  # a frozen model stays whole, even if some of its layers go unused
            return frozenset({("frozen", *(r.frozen.isdisjoint(part.params) for r in reaches))})
        return frozenset(statuses.get(name, ()) for name in names)

    def is_mixed(part: Part) -> bool:
        frozen = {not _trainable(record, inner.params) for inner in part.split()}
        return len(likeness(part)) > 1 or len(frozen) > 1

    hidden = mere_inputs(record) | assigned
    root = module_tree(record, (param for param in record.params if param not in hidden))
    rows = [route_row(record, reaches, part) for part in choose_rows(root, is_mixed, likeness)]
    caveats += dict.fromkeys(
        cell.reason for row in rows for cell in row.cells if cell.status == "cannot tell"
    )
    return RouteTable(reaches, rows, caveats)


def route_row(record: Record, reaches: list[Reach], part: Part) -> Row:
    places = {param: place for place, param in enumerate(part.params)}
    trainable = set(record.by_name(_trainable(record, part.params)))
    cells = []
    for reach in reaches:
        used = sorted(places.keys() & reach.params, key=places.__getitem__)
        cells.append(_cell(record, reach, used, trainable))
    return Row(part, cells, frozen=not trainable)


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
    """By parameter name, the status of each loss that uses it. Rebuilt models share names."""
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
    """`used` are the row's parameters that the loss uses, and `trainable` the row's, by name."""
    routes = {param: reach.route(param) for param in used}
    reached = record.by_name(p for p, route in routes.items() if route.status == "reached")
    if reached and reached.keys() >= trainable:
        cuts = (record.nodes[reach.lapses[param]] for param in used if param in reach.lapses)
        how = RELAYED if any(route.reason == RELAYED for route in routes.values()) else ""
        return next((Cell("reached", c.site, AT_TIMES) for c in cuts), Cell("reached", reason=how))
    rest = [route for p, route in routes.items() if record.params[p].name not in reached]
    status, cut, reason = min([*rest, Route("unused")], key=lambda r: _ORDER.index(r.status))
    site = None if cut is None else record.nodes[cut].site
    if reached and status != "cannot tell":
        return Cell("partly", site)
    return Cell(status, site, reason)
