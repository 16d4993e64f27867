"""How hard each loss pushes each module over a run, for the terminal and for JSON."""

import itertools
from collections.abc import Iterable
from typing import Any

from rich.text import Text

from gradlab._analysis.balance import Balance, balance
from gradlab._analysis.route_table import Part, split_modules
from gradlab._analysis.shares import Pair, RunShares, Shares, Spread, reasons_declined
from gradlab._rules import DescribedRun
from gradlab._support.wording import counted, listing, printable
from gradlab._trace.model import ParamId
from gradlab._trace.record import Record
from gradlab._views.grid import MAX_LOSSES, grid
from gradlab._views.prose import hanging, stacked

_MAX_PAIRS = 6


def attribution_text(record: Record) -> Text:
    lines, run = [], RunShares(record)
    if run.samples:
        parts = _attributed_parts(record, run)
        lines += _shares(record, run, parts) + _cosines(record, run)
        if found := balance(record, run):
            lines += _weights(record, found)
    for reason in reasons_declined(record):
        lead = " declined at times: " if run.samples else " declined: "
        lines.append(_heading("attribution", lead, reason))
    return stacked(lines)


def attribution_json(record: Record) -> dict[str, Any] | None:
    """The latest attributed step, and the run. None if attribution was not asked for."""
    run, declined = RunShares(record), reasons_declined(record)
    if not run.samples and not declined:
        return None
    latest = run.samples[-1] if run.samples else Shares(0, [])
    parts, found = _attributed_parts(record, run), balance(record, run)
    return {
        "step": latest.step if run.samples else None,
        "rank": record.rank if run.rank_local else None,
        "declined": declined,
        "samples": [shares.step for shares in run.samples],
        "norms": [
            {
                "loss": term,
                "module": name,
                "norm": latest.norm(term, params),
                "share": latest.share(term, params),
                "run_norm": _plain(run.norm(term, params)),
                "run_share": _plain(run.share(term, params)),
            }
            for name, params in parts
            for term in run.terms
        ],
        "cosines": [
            {
                "losses": [a, b],
                "module": name,
                "cosine": latest.cosine(a, b, params),
                "run_cosine": _plain(run.cosine(a, b, params)),
            }
            for name, params in parts
            for a, b in itertools.combinations(run.terms, 2)
        ],
        "weights": [
            {
                "loss": item.term,
                "run_share": _plain(item.share),
                "weight": item.weight,
                "factor": item.factor,
                "suggested": item.suggested,
            }
            for item in (found.suggestions if found else ())
        ],
    }


def _plain(spread: Spread | None) -> dict[str, float] | None:
    return spread._asdict() if spread else None


def _attributed_parts(record: Record, run: RunShares) -> list[Part]:
    """Each model's children, and below them wherever different terms arrive."""

    def pattern(params: Iterable[ParamId]) -> frozenset[frozenset[str]]:
        return frozenset(frozenset(run.reach[p]) for p in params if p in run.reach)

    def wanted(params: Iterable[ParamId], parts: list[Part]) -> bool:
        has_children = any(name in children for name, _ in parts)
        return has_children or len(pattern(params)) > 1

    modules = record.modules
    children = {
        m.name for m in modules.values() if m.parent is not None if modules[m.parent].parent is None
    }
    return split_modules(record, wanted, pattern) if run.terms else []


def _heading(word: str, lead: str, text: str) -> Text:
    return hanging(Text.assemble((word, "bold"), lead), text, indent=2)


def _aside(text: str) -> Text:
    return hanging("  ", text, "dim")


def _row(*cells: str, style: str = "") -> list[Text]:
    return [Text(printable(cell), "dim" if cell == "-" else style) for cell in cells]


def _quoted(names: Iterable[str]) -> str:
    return listing([f"`{name}`" for name in names], 4)


def _shares(record: Record, run: RunShares, parts: list[Part]) -> list[Text]:
    reaching = [{term for p in params for term in run.reach.get(p, ())} for _, params in parts]
    shared = [part for part, terms in zip(parts, reaching, strict=True) if len(terms) > 1]
    alone = [name for (name, _), terms in zip(parts, reaching, strict=True) if len(terms) == 1]
    if not shared:
        return [_heading("attribution", ": ", "no step applied two losses to one parameter")]
    title = f"each weighted loss's share of the gradient, as {sampled_text(record, run)}"
    meeting = [t for t in run.terms if any(t in terms and len(terms) > 1 for terms in reaching)]
    terms = meeting[:MAX_LOSSES]
    rows = [_row("", *terms, style="bold")]
    rows += [
        _row(name, *(share_text(run.share(t, params)) for t in terms)) for name, params in shared
    ]
    lines = [_heading("attribution", ": ", title), *grid(rows)]
    if hidden := meeting[MAX_LOSSES:]:
        lines.append(_aside(f"and {len(hidden)} more; `--json` has them all"))
    if alone:
        lines.append(_aside(f"left out, as one loss alone pushes each: {_quoted(alone)}"))
    return lines


def sampled_text(record: Record, run: RunShares) -> str:
    text = f"the median (and range) over {counted(run.steps, 'step')}"
    if len(run.samples) < run.steps:
        text += f", from {len(run.samples):,} of them"
    return text + f"; rank {record.rank}'s batch only" * run.rank_local


def cosine_text(spread: Spread) -> str:
    median, low, high = (f"{value:+.2f}" for value in spread[:3])
    return median + f" ({low} to {high})" * (low != high)


def share_text(spread: Spread | None) -> str:
    if spread is None:
        return "-"
    median, low, high = map(_percent, spread[:3])
    return f"{median}%" + f" ({low} to {high})" * (low != high)


def _percent(share: float) -> str:
    if 0.995 <= share < 1:
        return ">99"
    return "<1" if 0 < share < 0.005 else f"{100 * share:.0f}"


def ranked_pairs(record: Record, run: RunShares) -> list[tuple[float, str, Pair]]:
    """Each pair after its lowest median and that one's module. The most opposed comes first."""
    parts = _attributed_parts(record, run)

    def lowest(pair: Pair) -> tuple[float, str]:
        cosines = ((run.cosine(pair.first, pair.second, params), name) for name, params in parts)
        medians = [(cosine.median, name) for cosine, name in cosines if cosine]
        return min(medians) if len(medians) > 1 else (pair.cosine.median, "")

    ranked = [(*lowest(pair), pair) for pair in run.pairs()]
    return sorted(ranked, key=lambda item: min(item[0], item[2].cosine.median))


def _cosines(record: Record, run: RunShares) -> list[Text]:
    if not (ranked := ranked_pairs(record, run)):
        return []
    by_module = any(name for _, name, _ in ranked[:_MAX_PAIRS])
    rows = [_row("", "median (and range)", "lowest", "in", style="bold")]
    for median, name, (first, second, _, cosine) in ranked[:_MAX_PAIRS]:
        whole = cosine_text(cosine)
        rows.append(_row(f"{first} with {second}", whole, name and f"{median:+.2f}", name))
    title = "where both push, the most opposed first: +1 agree, -1 oppose"
    lines = [
        Text(),
        _heading("cosine", " ", title),
        *grid([row[: 4 if by_module else 2] for row in rows]),
    ]
    if rest := ranked[_MAX_PAIRS:]:
        floor = min(rest[0][0], rest[0][2].cosine.median)
        more = counted(len(rest), "more pair")
        lines.append(_aside(f"and {more}, with no median below {floor:+.2f}; see `--json`"))
    return lines


def _weights(record: Record, found: Balance) -> list[Text]:
    title = f"that would equalize their pull on {DescribedRun(record).names(found.params)}"
    rows = [_row("", "norm", "share", "weight now", "try", style="bold")]
    for item in found.suggestions[:MAX_LOSSES]:
        now, suggested = "-", f"{item.factor:.3g} times as much"
        if item.suggested is not None:
            now, suggested = f"{item.weight:.3g}", f"{item.suggested:.3g}"
        share = f"{_percent(item.share.median)}%"
        rows.append(_row(item.term, f"{item.norm.median:.3g}", share, now, suggested))
    lines = [Text(), _heading("weights", " ", title), *grid(rows)]
    if hidden := found.suggestions[MAX_LOSSES:]:
        lines.append(_aside(f"and {len(hidden)} more; `--json` has them all"))
    if found.left_out:
        lines.append(_aside(f"left out, with no pull there: {_quoted(found.left_out)}"))
    return [
        *lines,
        _aside("a starting point: equal is not always best, and new weights move the run"),
    ]
