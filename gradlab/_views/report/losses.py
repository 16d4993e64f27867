"""The loss by module heat map, and the attribution over time."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gradlab._analysis.reach import RELAYED
from gradlab._analysis.route_table import AT_TIMES, Cell, RouteTable, Row, route_row
from gradlab._analysis.shares import Pair, RunShares, Shares, Spread
from gradlab._support.wording import counted, listing
from gradlab._trace.model import ParamId
from gradlab._trace.record import Record
from gradlab._views.attribution import (
    MAX_PAIRS,
    AttributionTable,
    attribution_table,
    cosine_text,
    share_text,
)
from gradlab._views.places import code_at, full_place, users_call
from gradlab._views.routes import weight_text

_OPENING_ROWS = 24
_CELLS, _SAMPLED_CELLS = 12_000, 600_000  # the second counts cells times attributed steps


@dataclass(frozen=True)
class HeatCell:
    """What one loss does to one module, or the cosine of two losses there."""

    status: str  # a route's, or "share", "agree" or "against" for a figure
    text: str
    notes: tuple[str, ...] = ()
    code: str = ""  # of the cut
    strength: float = 0.0


@dataclass(eq=False)
class HeatRow:
    """A row of the routes, with the rows that it opens into."""

    routes: Row
    depth: int = 0
    hidden: bool = False  # a row above it is closed
    open: bool = False
    inside: list["HeatRow"] = field(default_factory=list)
    cells: list[HeatCell] = field(default_factory=list)  # for each loss, and then for each pair


@dataclass(frozen=True)
class HeatMap:
    """The report's table of losses against modules, whose rows open down to single layers."""

    losses: dict[str, str]  # each one's weight
    pairs: list[Pair]
    rows: list[HeatRow]
    overall: list[HeatCell]  # each pair's cosine, wherever both push
    attribution: AttributionTable
    caveats: list[str]
    left_out: list[str]


def heat_map(record: Record, table: RouteTable, base: Path) -> HeatMap:
    attribution = attribution_table(record)
    run, ranked = attribution.run, [item.pair for item in attribution.pairs]
    losses = {loss.name: weight_text((loss,)) for loss in table.losses}
    losses |= {term: "unknown" for term in run.terms if term not in losses}
    pairs = ranked[:MAX_PAIRS]
    cells = min(_CELLS, _SAMPLED_CELLS // max(1, len(run.samples)))
    rows, shut = _rows(record, table, cells // max(1, len(losses) + len(pairs)), bool(pairs))
    for row in rows:
        params = row.routes.part.params
        known = {loss.name: cell for loss, cell in zip(table.losses, row.routes.cells, strict=True)}
        row.cells = [_cell(record, run, name, params, known.get(name), base) for name in losses]
        row.cells += [_cosine(run.cosine(pair.first, pair.second, params)) for pair in pairs]

    left_out = []
    if rest := [f"`{pair.first}` with `{pair.second}`" for pair in ranked[MAX_PAIRS:]]:
        left_out.append(f"{counted(len(rest), 'less opposed pair')}: {listing(rest, 10)}")
    if shut:
        left_out.append(f"the parts of {counted(shut, 'row')}, for lack of room")
    if broken := sum(not _is_finite(record, shares) for shares in run.samples):
        left_out.append(f"the NaN or Inf figures of {counted(broken, 'attributed step')}")
    overall = [_cosine(pair.cosine) for pair in pairs]
    return HeatMap(losses, pairs, rows, overall, attribution, table.caveats, left_out)


def _rows(record: Record, table: RouteTable, room: int, opened: bool) -> tuple[list[HeatRow], int]:
    """About `room` rows in their order, and how many of them have parts that did not fit.

    `opened` opens the outer modules, for figures that differ within a row whose routes do not.
    """
    top = [HeatRow(row) for row in table.rows]
    pending, count, visible, shut = deque(top), len(top), len(top), 0
    while pending:
        row = pending.popleft()
        parts = row.routes.part.split()
        is_layer = not row.routes.part.members and not any(part.children for part in parts)
        if is_layer and all(
            route_row(record, table.losses, part).cells == row.routes.cells for part in parts
        ):
            continue  # its weight and bias would only repeat its cells
        if count + len(parts) > room:
            shut += 1
            continue
        count += len(parts)
        is_block = row.routes.part.name.rpartition(".")[2].isdecimal()
        if opened and visible + len(parts) <= _OPENING_ROWS and not (row.hidden or is_block):
            row.open = True
            visible += len(parts)
        inner = [route_row(record, table.losses, part) for part in parts]
        row.inside = [HeatRow(routes, row.depth + 1, hidden=not row.open) for routes in inner]
        pending += row.inside
    return [*_in_order(top)], shut


def _in_order(level: list[HeatRow]) -> Iterator[HeatRow]:
    for row in level:
        yield row
        yield from _in_order(row.inside)


def _is_finite(record: Record, shares: Shares) -> bool:
    norms = (shares.norm(term, record.params) for term in shares.terms)
    return all(math.isfinite(norm or 0) for norm in norms)


def _cell(
    record: Record,
    run: RunShares,
    loss: str,
    params: tuple[ParamId, ...],
    route: Cell | None,
    base: Path,
) -> HeatCell:
    pushes = any(loss in run.reach.get(param, ()) for param in params)
    route = route or Cell("reached" if pushes else "unused")
    status, notes, code = str(route.status), [], code_at(record, route.site)
    if route.site is not None:
        lead = {"cut": "at", "reached": "at times cut at"}.get(status, "part cut at")
        places = dict.fromkeys([route.site, users_call(record, route.site)])
        notes.append(f"{lead} {', from '.join(full_place(record, key, base) for key in places)}")
    if status == "not reached" or route.reason == RELAYED:
        notes.append(route.reason)
    share, norm = run.share(loss, params), run.norm(loss, params)
    if share and norm:
        median, _, extent = share_text(share).partition(" ")
        notes = [extent, f"norm {norm.median:.3g}", "" if status == "reached" else status, *notes]
        return HeatCell("share", median, tuple(filter(None, notes)), code, share.median)
    if pushes:
        notes.append("NaN or Inf")
    elif run.samples and status in ("reached", "partly"):
        notes.append("but applied in no measured step")
    kind = "lapsed" if route.reason == AT_TIMES else status
    return HeatCell(kind, "partly reached" if status == "partly" else status, tuple(notes), code)


def _cosine(cosine: Spread | None) -> HeatCell:
    if cosine is None:
        return HeatCell("unused", "none")
    median, _, extent = cosine_text(cosine).partition(" ")
    status = "against" if cosine.median < 0 else "agree"
    return HeatCell(status, median, (extent,) if extent else (), strength=abs(cosine.median))
