"""The loss by module heat map, and the attribution over time."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradlab._analysis import route_table as routes
from gradlab._analysis.shares import Pair, RunShares, Shares, Spread, reasons_declined
from gradlab._support.wording import counted, listing, printable
from gradlab._trace.model import ParamId, SiteId
from gradlab._trace.record import Record
from gradlab._views.attribution import cosine_text, ranked_pairs, sampled_text, share_text
from gradlab._views.places import users_call
from gradlab._views.report.findings import code_at, place
from gradlab._views.report.rows import Branch, branches
from gradlab._views.report.sampling import rounded, spread
from gradlab._views.routes import weight_text

_PAIRS = 6  # of terms, whose cosines are shown
_CELLS, _SAMPLED_CELLS = 12_000, 600_000  # the second counts cells times attributed steps
_STEPS, _POINTS = 100, 30_000  # over time; the second counts modules, series and steps
_FEWEST_STEPS = 30  # over time, for which modules are left out instead
_WORDS = {"partly": "partly reached"}


@dataclass(frozen=True)
class Cell:
    """What one loss does to one module, or how two losses lie to each other there."""

    status: str  # a route's, or "share", "agree" or "against" for a figure
    text: str
    notes: tuple[str, ...] = ()
    code: str = ""  # of the cut
    strength: float = 0.0


@dataclass(frozen=True)
class Row:
    """One module's cell for each loss, and then for each pair of losses."""

    branch: Branch
    cells: list[Cell]


@dataclass(frozen=True)
class HeatMap:
    """The report's table of losses against modules."""

    losses: dict[str, str]  # each one's weight
    pairs: list[Pair]
    rows: list[Row]
    overall: list[Cell]  # each pair's cosine, wherever both push
    run: RunShares
    sampled: str  # which steps the figures stand for; empty if there are none
    declined: list[str]
    caveats: list[str]
    left_out: list[str]


def heat_map(record: Record, table: routes.RouteTable, base: Path) -> HeatMap:
    run = RunShares(record)
    losses = {loss.name: weight_text((loss,)) for loss in table.losses}
    losses |= {term: "unknown" for term in run.terms if term not in losses}
    ranked = [pair for _, _, pair in ranked_pairs(record, run)]
    pairs, rest = ranked[:_PAIRS], [f"`{p.first}` with `{p.second}`" for p in ranked[_PAIRS:]]
    cells = min(_CELLS, _SAMPLED_CELLS // max(1, len(run.samples)))
    tree, shut = branches(record, table, cells // max(1, len(losses) + len(pairs)), bool(pairs))
    rows = []
    for branch in tree:
        params = branch.row.params
        known = {loss.name: cell for loss, cell in zip(table.losses, branch.row.cells, strict=True)}
        own = [_cell(record, run, name, params, known.get(name), base) for name in losses]
        own += [_cosine(run.cosine(pair.first, pair.second, params)) for pair in pairs]
        rows.append(Row(branch, own))

    left_out = []
    if rest:
        left_out.append(f"{counted(len(rest), 'less opposed pair')}: {listing(rest, 10)}")
    if shut:
        left_out.append(f"the parts of {counted(shut, 'row')}, for lack of room")
    if broken := sum(not _is_finite(record, shares) for shares in run.samples):
        left_out.append(f"the NaN or Inf figures of {counted(broken, 'attributed step')}")
    overall = [_cosine(pair.cosine) for pair in pairs]
    sampled = sampled_text(record, run) if run.samples else ""
    declined = reasons_declined(record)
    return HeatMap(losses, pairs, rows, overall, run, sampled, declined, table.caveats, left_out)


def _is_finite(record: Record, shares: Shares) -> bool:
    norms = (shares.norm(term, record.params) for term in shares.terms)
    return all(math.isfinite(norm or 0) for norm in norms)


def _cell(
    record: Record,
    run: RunShares,
    loss: str,
    params: tuple[ParamId, ...],
    route: routes.Cell | None,
    base: Path,
) -> Cell:
    pushes = any(loss in run.reach.get(param, ()) for param in params)
    route = route or routes.Cell("reached" if pushes else "unused")
    status, notes, code = str(route.status), [], code_at(record, route.site)
    if route.site is not None:
        lead = {"cut": "at", "reached": "at times cut at"}.get(status, "part cut at")
        notes.append(f"{lead} {_place(record, route.site, base)}")
    if status == "not reached":
        notes.append(route.reason)
    share, norm = run.share(loss, params), run.norm(loss, params)
    if share and norm:
        median, _, extent = share_text(share).partition(" ")
        notes = [
            extent,
            f"norm {norm.median:.3g}",
            *([] if status == "reached" else [status]),
            *notes,
        ]
        return Cell("share", median, tuple(filter(None, notes)), code, share.median)
    if pushes:
        notes.append("NaN or Inf")
    elif run.samples and status in ("reached", "partly"):
        notes.append("but applied in no measured step")
    kind = "lapsed" if route.reason == routes.AT_TIMES else status
    return Cell(kind, _WORDS.get(status, status), tuple(notes), code)


def _cosine(cosine: Spread | None) -> Cell:
    if cosine is None:
        return Cell("unused", "none")
    median, _, extent = cosine_text(cosine).partition(" ")
    status = "against" if cosine.median < 0 else "agree"
    return Cell(status, median, (extent,) * bool(extent), strength=abs(cosine.median))


def _place(record: Record, site: SiteId, base: Path) -> str:
    call = users_call(record, site)
    return place(record, site, base) + (
        "" if call is None else f", from {place(record, call, base)}"
    )


def shares_over_time(record: Record, heat: HeatMap) -> dict[str, Any] | None:
    samples, terms, pairs = heat.run.samples, heat.run.terms, heat.pairs
    if len(samples) < 2 or not terms:
        return None
    room = _POINTS // (len(terms) + len(pairs))
    tree = [row.branch for row in heat.rows]
    most = max(1, room // min(len(samples), _FEWEST_STEPS))
    outermost = set(sorted(tree, key=lambda branch: branch.depth)[:most])
    modules = {"all parameters": tuple(record.params)}
    modules |= {branch.row.module: branch.row.params for branch in tree if branch in outermost}
    shown = spread(samples, max(2, min(_STEPS, room // len(modules))))
    left_out = [
        counted(count, noun)
        for count, noun in (
            (len(samples) - len(shown), "attributed step"),
            (len(tree) - len(outermost), "inner module"),
        )
        if count
    ]
    return {
        "steps": [shares.step for shares in shown],
        "left_out": listing(left_out),
        "terms": [*map(printable, terms)],
        "pairs": [printable(f"{pair.first} with {pair.second}") for pair in pairs],
        "modules": [
            {
                "name": printable(name),
                "norms": [[rounded(s.norm(term, params)) for s in shown] for term in terms],
                "cosines": [
                    [rounded(s.cosine(pair.first, pair.second, params)) for s in shown]
                    for pair in pairs
                ],
            }
            for name, params in modules.items()
        ],
    }
