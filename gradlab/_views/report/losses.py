"""The loss by module heat map, and the attribution over time."""

import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gradlab._analysis.route_table import Part, RouteTable, split_modules
from gradlab._analysis.route_table import Row as RouteRow
from gradlab._analysis.shares import Shares, attributed_steps, reasons_declined
from gradlab._trace.model import ParamId, SiteId
from gradlab._trace.record import Record
from gradlab._views.places import full_place, users_call
from gradlab._views.report.findings import code_at
from gradlab._views.report.sampling import rounded, spread
from gradlab._wording import printable

_PAIRS = 6  # of terms, whose cosines are shown
_STEPS, _POINTS = 100, 30_000  # over time; the second counts modules, series and steps
_WHOLE = "all parameters"


@dataclass(frozen=True)
class Cell:
    """What one loss does to one module."""

    status: str
    place: str = ""
    code: str = ""
    norm: float | None = None
    share: float | None = None


@dataclass(frozen=True)
class Row:
    """One module's cells, and the cosine for each pair of losses."""

    module: str
    cells: list[Cell]
    cosines: list[float | None]


@dataclass(frozen=True)
class HeatMap:
    """The report's table of losses against modules."""

    losses: dict[str, float | None]  # each one's weight, if it is known and not 1
    pairs: list[tuple[str, str]]
    rows: list[Row]
    shares: Shares | None  # of the latest attributed step
    declined: list[str]
    caveats: list[str]


def heat_map(record: Record, table: RouteTable, base: Path) -> HeatMap:
    shares = next(reversed(attributed_steps(record)), None)
    losses = {
        loss.name: loss.weight if math.isfinite(loss.weight) and loss.weight != 1 else None
        for loss in table.losses
    }
    losses |= {term: None for term in (shares.terms if shares else ()) if term not in losses}
    pairs = _pairs([shares]) if shares else []
    rows = []
    for row in _finer(record, table) if shares else table.rows:
        routes = {loss.name: cell for loss, cell in zip(table.losses, row.cells, strict=True)}
        cells = []
        for name in losses:
            norm = shares.norm(name, row.params) if shares else None
            share = shares.share(name, row.params) if shares else None
            route = routes.get(name)
            status: str = route.status if route else "unused" if norm is None else "reached"
            site = route.site if route else None
            share = share if share is not None and math.isfinite(share) else None
            cells.append(
                Cell(status, _place(record, site, base), code_at(record, site), norm, share)
            )
        cosines = [shares.cosine(*pair, row.params) for pair in pairs] if shares else []
        rows.append(Row(row.module, cells, cosines))
    return HeatMap(losses, pairs, rows, shares, reasons_declined(record), table.caveats)


def _place(record: Record, site: SiteId | None, base: Path) -> str:
    if site is None:
        return ""
    call = users_call(record, site)
    beside = "" if call is None else f", from {full_place(record, call, base)}"
    return printable(full_place(record, site, base) + beside)


def shares_over_time(record: Record, table: RouteTable) -> dict[str, Any] | None:
    steps = attributed_steps(record)
    if len(steps) < 2:
        return None
    modules: dict[str, tuple[ParamId, ...]] = {_WHOLE: tuple(record.params)}
    modules |= {row.module: row.params for row in _finer(record, table)}
    terms = list(dict.fromkeys(term for shares in steps for term in shares.terms))
    pairs = _pairs(steps)
    room = _POINTS // (len(modules) * max(1, len(terms) + len(pairs)))
    steps = spread(steps, max(2, min(_STEPS, room)))
    return {
        "steps": [shares.step for shares in steps],
        "terms": [*map(printable, terms)],
        "pairs": [printable(f"{first} and {second}") for first, second in pairs],
        "modules": [
            {
                "name": printable(name),
                "norms": [[rounded(s.norm(term, params)) for s in steps] for term in terms],
                "cosines": [[rounded(s.cosine(*pair, params)) for s in steps] for pair in pairs],
            }
            for name, params in modules.items()
        ],
    }


def _finer(record: Record, table: RouteTable) -> list[RouteRow]:
    """Routes stop splitting a module that is reached throughout, but its shares differ within."""
    modules = {module.name for module in record.modules.values()}

    def wanted(params: object, parts: list[Part]) -> bool:
        in_block = parts[0][0].rpartition(".")[0].rpartition(".")[2].isdecimal()
        return not in_block and any(name in modules for name, _ in parts)

    parts = split_modules(record, wanted, lambda params: None)
    rows = []
    for row in table.rows:
        inside = [(name, held) for name, held in parts if set(held) <= set(row.params)]
        covered = sum(len(held) for _, held in inside) == len(row.params)
        trainable = all(any(record.params[p].trainable for p in held) for _, held in inside)
        if covered and trainable and all(c.status in ("reached", "unused") for c in row.cells):
            rows += [replace(row, module=name, params=held) for name, held in inside]
        else:
            rows.append(row)
    return rows


def _pairs(steps: list[Shares]) -> list[tuple[str, str]]:
    """The first few pairs of terms that meet in some parameter."""
    meeting = (
        pair
        for shares in steps
        for pair in itertools.combinations(shares.terms, 2)
        if shares.reached_by_both(*pair)
    )
    return list(dict.fromkeys(meeting))[:_PAIRS]
