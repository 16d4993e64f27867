"""How hard each loss pushes each module, for the terminal and for JSON."""

import itertools
from collections.abc import Iterable
from typing import Any

from rich.text import Text

from gradlab._analysis.route_table import Part, split_modules
from gradlab._analysis.shares import Shares, attributed_steps, reasons_declined
from gradlab._trace.model import ParamId
from gradlab._trace.record import Record
from gradlab._views.grid import MAX_LOSSES, grid
from gradlab._views.prose import hanging, stacked
from gradlab._wording import printable

_MAX_PAIRS = 6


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


def _attributed_parts(record: Record, shares: Shares) -> list[Part]:
    """Each model's children, and below them wherever different terms arrive."""

    def pattern(params: Iterable[ParamId]) -> frozenset[tuple[bool, ...]]:
        return frozenset(arriving[p] for p in params if any(arriving[p]))

    def wanted(params: Iterable[ParamId], parts: list[Part]) -> bool:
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
    terms = shares.terms[:MAX_LOSSES]
    rows = [[Text(""), *(Text(printable(term), "bold") for term in terms)]]
    for name, params in parts:
        rows.append([Text(printable(name))])
        for term in terms:
            norm, share = shares.norm(term, params), shares.share(term, params)
            if norm is None or share is None:
                rows[-1].append(Text("not reached", "dim"))
            else:
                rows[-1].append(Text(f"{norm:.3g} ({_percent(share)})"))
    lines = grid(rows)
    if hidden := len(shares.terms) - len(terms):
        lines.append(Text(f"  and {hidden} more; `--json` has them all", "dim"))
    return lines


def _percent(share: float) -> str:
    if 0.995 <= share < 1:
        return ">99%"
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def _cosines(shares: Shares, parts: list[Part]) -> list[Text]:
    known = {}
    for pair in itertools.combinations(shares.terms[:MAX_LOSSES], 2):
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
    return [Text(), hanging(Text.assemble(("cosine", "bold"), " "), title), *grid(rows)]
