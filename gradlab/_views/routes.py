"""Which loss trains which module, and how hard, for the terminal and for JSON."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.cells import cell_len
from rich.text import Text

from gradlab._trace.record import Record
from gradlab._trace.route_table import Cell, Loss, Part, Row, route_table, split_modules
from gradlab._trace.shares import Shares, attributed_steps, reasons_declined
from gradlab._trace.wording import counted
from gradlab._views.prose import hanging, printable, short_path, stacked
from gradlab._views.terminal import WIDTH

_STYLES = {"reached": "green", "partly": "cyan", "cut": "yellow", "unused": "dim"}
_MEANINGS = {
    "partly": "partly: it reaches only some of the module's parameters",
    "cut": "cut: the module shapes the loss's value, but gets no gradient from it",
}
_LABEL_WIDTH = 34
_COLUMN_WIDTH = 24
_MAX_LOSSES = 12
_MAX_PAIRS = 6
_MAX_CUTS = 6


def routes_text(record: Record, base: Path) -> Text:
    table = route_table(record)
    if not table.rows:
        return stacked([hanging("routes: ", caveat, indent=2) for caveat in table.caveats])
    losses = table.losses[:_MAX_LOSSES]
    cells = [cell for row in table.rows for cell in row.cells[:_MAX_LOSSES]]
    cuts = [record.sites[cell.site] for cell in cells if cell.site is not None]
    header = [[Text(""), *(Text(printable(loss.name), "bold") for loss in losses)]]
    if any(_weight(loss) != "1" for loss in losses):
        header.append([Text("(weight)", "dim"), *(Text(_weight(loss), "dim") for loss in losses)])
    body = [
        [Text(printable(row.module)), *(_cell(record, row, c) for c in row.cells[:_MAX_LOSSES])]
        for row in table.rows
    ]
    statuses = {cell.status for cell in cells} | ({"cut"} if cuts else set())
    notes = [meaning for status, meaning in _MEANINGS.items() if status in statuses]
    places = dict.fromkeys(f"  {short_path(s.file, base)}:{s.line}  {s.code}" for s in cuts)
    notes += list(places)[:_MAX_CUTS]
    if hidden := len(table.losses) - len(losses):
        notes.append(f"and {counted(hidden, 'more loss')}; `--json` has them all")
    return stacked(
        [
            Text.assemble(("routes", "bold"), ": which loss sends gradient to which module"),
            *_grid([*header, *body]),
            *(hanging("  ", note, "dim", indent=4) for note in notes),
            *(hanging("  caution: ", caveat, indent=4) for caveat in table.caveats),
        ]
    )


def attribution_text(record: Record) -> Text:
    lines = []
    if steps := attributed_steps(record):
        shares = steps[-1]
        parts = _attributed_parts(record, shares)
        whose = f"; rank {record.rank}'s batch only" if shares.rank_local else ""
        title = f"each weighted loss's gradient norm (share) at step {shares.step}{whose}"
        lines.append(hanging(Text.assemble(("attribution", "bold"), ": "), title, indent=2))
        lines += _norms(shares, parts) + _cosines(shares, parts)
    for reason in reasons_declined(record):
        lead = Text.assemble(("attribution", "bold"), " declined", " at times: " if steps else ": ")
        lines.append(hanging(lead, reason, indent=2))
    return stacked(lines)


def attribution_json(record: Record) -> dict[str, Any] | None:
    """The latest attributed step. None if attribution was not asked for."""
    steps, declined = attributed_steps(record), reasons_declined(record)
    if not steps and not declined:
        return None
    shares = steps[-1] if steps else Shares(0, [])
    parts = _attributed_parts(record, shares)
    return {
        "step": shares.step if steps else None,
        "rank": record.rank if shares.rank_local else None,
        "declined": declined,
        "norms": [
            {
                "loss": term,
                "module": name,
                "norm": shares.norm(term, params),
                "share": shares.share(term, params),
            }
            for name, params in parts
            for term in shares.terms
        ],
        "cosines": [
            {"losses": [a, b], "module": name, "cosine": shares.cosine(a, b, params)}
            for name, params in parts
            for a, b in itertools.combinations(shares.terms, 2)
        ],
    }


def _weight(loss: Loss) -> str:
    if math.isnan(loss.weight):
        return "unknown"
    return f"{loss.weight:.3g}" + (" (varies)" if loss.varies else "")


def _cell(record: Record, row: Row, cell: Cell) -> Text:
    text = "frozen" if row.frozen else str(cell.status)
    if cell.site is not None:
        text += (
            f"{', cut' if cell.status == 'partly' else ''} at line {record.sites[cell.site].line}"
        )
    return Text(text, _STYLES[cell.status])


def _attributed_parts(record: Record, shares: Shares) -> list[Part]:
    """Each model's children, and below them wherever different terms arrive."""

    def pattern(params: Any) -> frozenset[tuple[bool, ...]]:
        return frozenset(arriving[p] for p in params if any(arriving[p]))

    def wanted(params: Any, parts: list[Part]) -> bool:
        has_children = any(name in children for name, _ in parts)
        return has_children or len(pattern(params)) > 1

    arriving = {
        param: tuple(shares.norm(term, [param]) is not None for term in shares.terms)
        for param in record.params
    }
    modules = record.modules
    children = {
        m.name for m in modules.values() if m.parent is not None if modules[m.parent].parent is None
    }
    return split_modules(record, wanted, pattern) if shares.terms else []


def _norms(shares: Shares, parts: list[Part]) -> list[Text]:
    terms = shares.terms[:_MAX_LOSSES]
    rows = [[Text(""), *(Text(printable(term), "bold") for term in terms)]]
    for name, params in parts:
        rows.append([Text(printable(name))])
        for term in terms:
            norm, share = shares.norm(term, params), shares.share(term, params)
            if norm is None or share is None:
                rows[-1].append(Text("not reached", "dim"))
            else:
                rows[-1].append(Text(f"{norm:.3g} ({_percent(share)})"))
    lines = _grid(rows)
    if hidden := len(shares.terms) - len(terms):
        lines.append(Text(f"  and {hidden} more; `--json` has them all", "dim"))
    return lines


def _percent(share: float) -> str:
    if 0.995 <= share < 1:
        return ">99%"
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def _cosines(shares: Shares, parts: list[Part]) -> list[Text]:
    known = {}
    for pair in itertools.combinations(shares.terms[:_MAX_LOSSES], 2):
        cosines = {name: shares.cosine(*pair, params) for name, params in parts}
        if found := {name: cosine for name, cosine in cosines.items() if cosine is not None}:
            known[pair] = found
    pairs = sorted(known, key=lambda pair: min(known[pair].values()))[:_MAX_PAIRS]
    if not pairs:
        return []
    rows = [
        [Text(""), *(Text(printable(first), "bold") for first, _ in pairs)],
        [Text(""), *(Text(f"with {printable(second)}", "bold") for _, second in pairs)],
    ]
    for name, _ in parts:
        values = [known[pair].get(name) for pair in pairs]
        if any(value is not None for value in values):
            cells = [Text("-", "dim") if v is None else Text(f"{v:+.2f}") for v in values]
            rows.append([Text(printable(name)), *cells])
    most = f" (the {len(pairs)} lowest of {len(known)} pairs)" if len(known) > len(pairs) else ""
    title = f"between their gradients: +1 agree, -1 oppose{most}"
    return [Text(), hanging(Text.assemble(("cosine", "bold"), " "), title), *_grid(rows)]


def _grid(rows: Sequence[Sequence[Text]]) -> list[Text]:
    """Columns that do not fit go on in another block, under the same labels."""
    labels, *columns = (
        _fitted(column, _COLUMN_WIDTH if index else _LABEL_WIDTH)
        for index, column in enumerate(zip(*rows, strict=True))
    )
    blocks: list[list[Text]] = []
    for column in columns:
        if not blocks or blocks[-1][0].cell_len + 2 + column[0].cell_len > WIDTH:
            blocks.append([Text.assemble("  ", label) for label in labels])
        for line, cell in zip(blocks[-1], column, strict=True):
            line.append("  ").append_text(cell)
    lines = [line for block in blocks for line in (Text(), *block)][1:]
    for line in lines:
        line.rstrip()
    return lines


def _fitted(column: Sequence[Text], limit: int) -> list[Text]:
    """Cells of one width. A long name loses its middle, since its ends tell it from others."""
    width = min(limit, max(cell.cell_len for cell in column))
    cells = []
    for cell in column:
        text = cell.plain
        keep = min(len(text), width) // 2
        while cell_len(text) > width:
            keep -= 1
            text = f"{cell.plain[:keep]}..{cell.plain[-keep:]}"
        cells.append(Text.assemble((text, cell.style), " " * (width - cell_len(text))))
    return cells
