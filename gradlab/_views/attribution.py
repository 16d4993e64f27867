"""How hard each loss pushes each module over a run: one table, as terminal text and as JSON."""

import itertools
from functools import cached_property
from typing import Any, NamedTuple

from rich.text import Text

from gradlab._analysis.balance import Balance, balance
from gradlab._analysis.inputs import mere_inputs
from gradlab._analysis.memo import once
from gradlab._analysis.row_tree import Part, choose_rows, module_tree
from gradlab._analysis.shares import Pair, RunShares, Shares, Spread, reasons_declined
from gradlab._rules import DescribedRun
from gradlab._support.wording import counted, printable, quoted
from gradlab._trace.record import Record
from gradlab._views.terminal import MAX_LOSSES, grid, hanging, stacked

MAX_PAIRS = 6  # of terms, whose cosines are shown


class RankedPair(NamedTuple):
    """Two terms, and the row in which they are most opposed."""

    pair: Pair
    lowest: float  # the median cosine in that row
    module: str  # empty if they meet in one row only

    @property
    def rank(self) -> float:
        return min(self.lowest, self.pair.cosine.median)


class AttributionTable:
    """The rows and figures that the terminal, the JSON and the HTML report share."""

    def __init__(self, record: Record) -> None:
        self.record, self.run, self.declined = record, RunShares(record), reasons_declined(record)

    @cached_property
    def rows(self) -> list[Part]:
        """Each model's children, and below them wherever different terms arrive."""
        if not self.run.terms:
            return []
        reach, inputs = self.run.reach, mere_inputs(self.record)
        root = module_tree(self.record, (p for p in self.record.params if p not in inputs))
        children = {child for model in root.children for child in model.children if child.children}

        def likeness(part: Part) -> frozenset[frozenset[str]]:
            return frozenset(frozenset(reach[param]) for param in part.params if param in reach)

        def should_open(part: Part) -> bool:
            return not children.isdisjoint(part.split()) or len(likeness(part)) > 1

        return choose_rows(root, should_open, likeness)

    @cached_property
    def pairs(self) -> list[RankedPair]:
        """The most opposed comes first."""
        ranked = []
        for pair in self.run.pairs:
            cosines = [(self.run.cosine(*pair[:2], row.params), row.name) for row in self.rows]
            medians = [(cosine.median, name) for cosine, name in cosines if cosine]
            lowest, module = min(medians) if len(medians) > 1 else (pair.cosine.median, "")
            ranked.append(RankedPair(pair, lowest, module))
        return sorted(ranked, key=lambda item: item.rank)

    @cached_property
    def balance(self) -> Balance | None:
        return balance(self.record, self.run)

    @property
    def sampled(self) -> str:
        """Which steps the figures stand for."""
        text = f"the median (and range) over {counted(self.run.steps, 'step')}"
        if len(self.run.samples) < self.run.steps:
            text += f", from {len(self.run.samples):,} of them"
        if self.run.rank_local:
            text += f"; rank {self.record.rank}'s batch only"
        return text


@once
def attribution_table(record: Record) -> AttributionTable:
    return AttributionTable(record)


def attribution_text(record: Record) -> Text:
    lines, table = [], attribution_table(record)
    if table.run.samples:
        lines += _shares(table) + _cosines(table.pairs)
    if table.balance:
        lines += _weights(record, table.balance)
    for reason in table.declined:
        lead = " declined at times: " if table.run.samples else " declined: "
        lines.append(_heading("attribution", lead, reason))
    return stacked(lines)


def attribution_json(record: Record) -> dict[str, Any] | None:
    """The latest attributed step, and the run. None if attribution was not asked for."""
    table = attribution_table(record)
    run = table.run
    if not run.samples and not table.declined:
        return None
    latest = run.samples[-1] if run.samples else Shares(0, [])
    suggestions = table.balance.suggestions if table.balance else []
    return {
        "step": latest.step if run.samples else None,
        "rank": record.rank if run.rank_local else None,
        "declined": table.declined,
        "samples": [shares.step for shares in run.samples],
        "norms": [
            {
                "loss": term,
                "module": row.name,
                "norm": latest.norm(term, row.params),
                "share": latest.share(term, row.params),
                "run_norm": _plain(run.norm(term, row.params)),
                "run_share": _plain(run.share(term, row.params)),
            }
            for row in table.rows
            for term in run.terms
        ],
        "cosines": [
            {
                "losses": [a, b],
                "module": row.name,
                "cosine": latest.cosine(a, b, row.params),
                "run_cosine": _plain(run.cosine(a, b, row.params)),
            }
            for row in table.rows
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
            for item in suggestions
        ],
    }


def _plain(spread: Spread | None) -> dict[str, float] | None:
    return spread._asdict() if spread else None


def _heading(word: str, lead: str, text: str) -> Text:
    return hanging(Text.assemble((word, "bold"), lead), text, indent=2)


def _aside(text: str) -> Text:
    return hanging("  ", text, "dim")


def _row(*cells: str, style: str = "") -> list[Text]:
    return [Text(printable(cell), "dim" if cell == "-" else style) for cell in cells]


def _shares(table: AttributionTable) -> list[Text]:
    run = table.run
    reaching = {row: {t for p in row.params for t in run.reach.get(p, ())} for row in table.rows}
    shared = [row for row in table.rows if len(reaching[row]) > 1]
    if not shared:
        return [_heading("attribution", ": ", "no step applied two losses to one parameter")]
    meeting = [term for term in run.terms if any(term in reaching[row] for row in shared)]
    terms = meeting[:MAX_LOSSES]
    rows = [_row("", *terms, style="bold")]
    rows += [_row(r.name, *(share_text(run.share(t, r.params)) for t in terms)) for r in shared]
    title = f"each weighted loss's share of the gradient, as {table.sampled}"
    lines = [_heading("attribution", ": ", title), *grid(rows)]
    if hidden := meeting[MAX_LOSSES:]:
        lines.append(_aside(f"and {len(hidden)} more; `--json` has them all"))
    if alone := [row.name for row in table.rows if len(reaching[row]) == 1]:
        lines.append(_aside(f"left out, as one loss alone pushes each: {quoted(alone, 4)}"))
    return lines


def cosine_text(spread: Spread) -> str:
    median, low, high = (f"{value:+.2f}" for value in spread[:3])
    return median if low == high else f"{median} ({low} to {high})"


def share_text(spread: Spread | None) -> str:
    if spread is None:
        return "-"
    median, low, high = map(_percent, spread[:3])
    return f"{median}%" if low == high else f"{median}% ({low} to {high})"


def _percent(share: float) -> str:
    if 0.995 <= share < 1:
        return ">99"
    return "<1" if 0 < share < 0.005 else f"{100 * share:.0f}"


def _cosines(pairs: list[RankedPair]) -> list[Text]:
    if not pairs:
        return []
    rows = [_row("", "median (and range)", "lowest", "in", style="bold")]
    for (first, second, _, cosine), lowest, module in pairs[:MAX_PAIRS]:
        in_module = f"{lowest:+.2f}" if module else ""
        rows.append(_row(f"{first} with {second}", cosine_text(cosine), in_module, module))
    if not any(item.module for item in pairs[:MAX_PAIRS]):
        rows = [row[:2] for row in rows]
    title = "where both push, the most opposed first: +1 agree, -1 oppose"
    lines = [Text(), _heading("cosine", " ", title), *grid(rows)]
    if rest := pairs[MAX_PAIRS:]:
        more = counted(len(rest), "more pair")
        lines.append(_aside(f"and {more}, with no median below {rest[0].rank:+.2f}; see `--json`"))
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
        lines.append(_aside(f"left out, with no pull there: {quoted(found.left_out, 4)}"))
    lines.append(_aside("a starting point: equal is not always best, and new weights move the run"))
    return lines
