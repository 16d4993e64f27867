"""The loss by module heat map, and the attribution over time."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradlab._trace.model import ParamId
from gradlab._trace.record import Record
from gradlab._trace.route_table import route_table
from gradlab._trace.shares import Shares, attributed_steps, reasons_declined
from gradlab._views.prose import printable
from gradlab._views.report.findings import code_at, place
from gradlab._views.report.sampling import rounded, spread

_PAIRS = 6  # of terms, whose cosines are shown
_STEPS, _POINTS = 100, 30_000  # over time; the second counts modules, series and steps
_WHOLE = "all parameters"


@dataclass(frozen=True)
class Cell:
    status: str
    place: str = ""
    code: str = ""
    norm: float | None = None
    share: float | None = None


@dataclass(frozen=True)
class Row:
    module: str
    cells: list[Cell]
    cosines: list[float | None]


@dataclass(frozen=True)
class HeatMap:
    losses: dict[str, float | None]  # each one's weight, if it is known and not 1
    pairs: list[tuple[str, str]]
    rows: list[Row]
    shares: Shares | None  # of the latest attributed step
    declined: list[str]
    caveats: list[str]


def heat_map(record: Record, base: Path) -> HeatMap:
    table = route_table(record)
    shares = next(reversed(attributed_steps(record)), None)
    losses = {
        loss.name: loss.weight if math.isfinite(loss.weight) and loss.weight != 1 else None
        for loss in table.losses
    }
    losses |= {term: None for term in (shares.terms if shares else ()) if term not in losses}
    pairs = _pairs([shares]) if shares else []
    rows = []
    for row in table.rows:
        routes = {loss.name: cell for loss, cell in zip(table.losses, row.cells, strict=True)}
        cells = []
        for name in losses:
            norm = shares.norm(name, row.params) if shares else None
            share = shares.share(name, row.params) if shares else None
            route = routes.get(name)
            status: str = route.status if route else "unused" if norm is None else "reached"
            if row.frozen:
                status = "frozen"
            site = route.site if route else None
            share = share if share is not None and math.isfinite(share) else None
            cells.append(
                Cell(status, place(record, site, base), code_at(record, site), norm, share)
            )
        cosines = [shares.cosine(*pair, row.params) for pair in pairs] if shares else []
        rows.append(Row(row.module, cells, cosines))
    return HeatMap(losses, pairs, rows, shares, reasons_declined(record), table.caveats)


def shares_over_time(record: Record) -> dict[str, Any] | None:
    steps = attributed_steps(record)
    if len(steps) < 2:
        return None
    modules: dict[str, tuple[ParamId, ...]] = {_WHOLE: tuple(record.params)}
    modules |= {row.module: row.params for row in route_table(record).rows}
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


def _pairs(steps: list[Shares]) -> list[tuple[str, str]]:
    """The first few pairs of terms that meet in some parameter."""
    meeting = (
        pair
        for shares in steps
        for pair in itertools.combinations(shares.terms, 2)
        if shares.reached_by_both(*pair)
    )
    return list(dict.fromkeys(meeting))[:_PAIRS]
